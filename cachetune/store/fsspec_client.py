"""Entries in an object store, or anywhere else that fsspec reaches."""

import contextlib
import posixpath
import threading
from collections.abc import Iterator
from typing import Any

import fsspec
import fsspec.asyn

from cachetune.core import process
from cachetune.store.clients import Denied, Trouble

_S3_SCHEMES = ("s3", "s3a")
_ONE_CONNECTION = ("sftp", "ssh", "ftp")
"""These drivers have one connection, which threads cannot share."""
_S3_FAULTS = {
    "NoSuchBucket": "its bucket does not exist",
    "InvalidAccessKeyId": "the credentials' access key is unknown",
    "SignatureDoesNotMatch": "the credentials' secret key is wrong",
    "InvalidToken": "the credentials' token is invalid",
    "ExpiredToken": "the credentials have expired",
    "RequestTimeTooSkewed": "this machine's clock is too far off",
}

_event_loop = process.Part(lambda: fsspec.asyn, at_fork=lambda module: module.reset_lock())
"""Older releases of fsspec leave a forked child with the parent's loop, whose thread it does not have."""


@contextlib.contextmanager
def _naming_s3_faults() -> Iterator[None]:
    """s3fs has one error for a missing key and a missing bucket, and one for every refusal."""
    try:
        yield
    except OSError as error:
        response = getattr(error.__cause__, "response", None)
        code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
        if code == "AccessDenied":
            raise Denied("access is denied") from None
        if code in _S3_FAULTS:
            raise Trouble(_S3_FAULTS[code]) from None
        raise


def _make_folder(filesystem: Any, folder: str) -> None:
    """Over SFTP and FTP this fails at each level that another machine makes at the same moment."""
    for _ in range(folder.count("/")):
        with contextlib.suppress(Exception):
            filesystem.makedirs(folder, exist_ok=True)
            return
    filesystem.makedirs(folder, exist_ok=True)


class FsspecClient:
    def __init__(self, url: str, scheme: str) -> None:
        # A driver can take seconds to import, which is no fault of the remote.
        fsspec.get_filesystem_class(scheme)
        _event_loop()
        self._url, self._is_s3 = url, scheme in _S3_SCHEMES
        if self._is_s3 and not url.partition("://")[2].partition("/")[0]:
            raise Trouble("it names no bucket")  # s3fs would take the next part of the path for one.
        self._location: tuple[Any, str] | None = None
        self._turn = threading.Lock()
        self._takes_turns = scheme in _ONE_CONNECTION
        self._has_bucket = False

    def _locate(self) -> tuple[Any, str]:
        # Drivers hand the options that they do not know to their own libraries, which refuse them.
        filesystem, root = fsspec.core.url_to_fs(self._url, skip_instance_cache=True)
        filesystem.dircache.use_listings_cache = False
        if self._is_s3:
            filesystem.max_concurrency = 1  # With more, s3fs asks for an object's size before every read.
        return filesystem, root.rstrip("/")

    @contextlib.contextmanager
    def _request(self, name: str) -> Iterator[tuple[Any, str]]:
        """Gives the file system and the entry's path.

        Some drivers connect as they are made, so that waits for the first request and its deadline.
        """
        with self._turn:
            self._location = self._location or self._locate()
        filesystem, root = self._location
        with self._turn if self._takes_turns else contextlib.nullcontext():
            yield filesystem, f"{root}/{name}"

    def get(self, name: str) -> bytes | None:
        with self._request(name) as (filesystem, path):
            try:
                with _naming_s3_faults():
                    data = filesystem.cat_file(path)
            except FileNotFoundError:
                data = None
        self._has_bucket = True
        return data

    def put(self, name: str, data: bytes) -> None:
        if self._is_s3 and not self._has_bucket:
            # Some servers make a missing bucket when it is written to. A read raises instead.
            with contextlib.suppress(Denied):
                self.get(name)
            self._has_bucket = True
        with self._request(name) as (filesystem, path), _naming_s3_faults():
            # The asynchronous ones are object stores: they have no folders, and makedirs would make a bucket.
            if not filesystem.async_impl:
                _make_folder(filesystem, posixpath.dirname(path))
            filesystem.pipe_file(path, data)

    def lease(self, name: str) -> None:
        return None
