"""The lock on Triton's language.

The interpreter patches `triton.language` for the whole process, so it takes turns with the front
end. Fingerprints take turns too, because some CPython releases cannot parse in two threads at once.
"""

import threading

from cachetune.core import process

lock = process.Part(threading.RLock)
