"""`python -m cachetune`."""

import sys

from cachetune.tools.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
