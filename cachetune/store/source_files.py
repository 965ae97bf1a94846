"""Keeps the texts that `load_source` has imported, so that errors, profilers and manifests can name a file.

They are no entries: they are never listed, verified or exported, and a process runs only the text that it
was given.
"""

import contextlib

from cachetune.store.folder import Folder

SOURCES = "sources"


def put(folder: Folder, module: str, text: str) -> str:
    """Gives the file's path, also where the store cannot be written."""
    name, data = f"{SOURCES}/{module}.py", text.encode()
    with contextlib.suppress(OSError):
        if folder.read(name) == data:
            folder.touch(name)
        else:
            folder.write(name, data, module)
    return folder.path(name)
