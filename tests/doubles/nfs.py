"""The Linux NFS client's cache of names, as nfs(5) describes it under "Directory entry caching".

This process is the client, and a local folder is the server, to which other processes write directly. A name
that was missing stays so until the client sees that its folder has changed. It asks when the folder is opened
or when it changes the folder itself. The minute after which it would ask anyway never passes.
"""

import contextlib
import errno
import os


class NfsClient:
    def __init__(self, share):
        self.share = str(share)
        self.missing = {}
        """By folder, the names that it was found not to hold."""
        self.folders_opened = 0
        self._stat, self._open = os.stat, os.open

    def plug_in(self, set_attribute):
        set_attribute(os, "open", self.open)
        for name in ("stat", "lstat", "utime"):
            set_attribute(os, name, self._looking_up(getattr(os, name)))
        for name in ("listdir", "scandir"):
            set_attribute(os, name, self._listing(getattr(os, name)))
        set_attribute(os, "mkdir", self._creating(os.mkdir, 0))
        set_attribute(os, "replace", self._creating(os.replace, 1))
        return self

    def _is_shared(self, path):
        return str(path).startswith(f"{self.share}/")

    def _look_up(self, path):
        """One name at a time, from the share down."""
        folder = self.share
        for name in str(path)[len(self.share) + 1 :].split("/") if self._is_shared(path) else ():
            missing = self.missing.setdefault(folder, set())
            folder = f"{folder}/{name}"
            try:
                self._stat(folder)
            except FileNotFoundError:
                missing.add(name)
            if name in missing:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    def _open_folder(self, path):
        self._look_up(path)
        self.folders_opened += self._is_shared(path)
        self.missing.pop(str(path), None)

    def _create(self, path):
        folder = os.path.dirname(path)
        self._look_up(folder)
        self.missing.pop(folder, None)

    def _looking_up(self, function):
        def call(path, *arguments, **options):
            self._look_up(path)
            return function(path, *arguments, **options)

        return call

    def _listing(self, function):
        def call(path="."):
            self._open_folder(path)
            return function(path)

        return call

    def _creating(self, function, position):
        def call(*arguments, **options):
            self._create(arguments[position])
            return function(*arguments, **options)

        return call

    def open(self, path, flags, *arguments, **options):
        if flags & os.O_CREAT:
            self._create(path)
        elif flags & os.O_DIRECTORY:
            self._open_folder(path)
        else:
            self._look_up(path)
        return self._open(path, flags, *arguments, **options)

    @contextlib.contextmanager
    def on_another_machine(self):
        """What this process does in the block, this client neither hinders nor learns of."""
        missing, self.missing = self.missing, {}
        try:
            yield
        finally:
            self.missing = missing
