"""The lock on Triton's language.

The interpreter patches `triton.language` for the whole process, so it takes turns with the front
end. Fingerprints take turns too, because some CPython releases cannot parse in two threads at once.
"""

import os
import threading

lock = threading.RLock()


def _renew() -> None:
    global lock
    lock = threading.RLock()


os.register_at_fork(after_in_child=_renew)
