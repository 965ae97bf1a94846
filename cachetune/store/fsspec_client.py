"""Entries in an object store, or anywhere else that fsspec reaches."""

import posixpath
from typing import Any

import fsspec

_OPTIONS = {"s3": {"max_concurrency": 1}}
"""With more, s3fs asks for an object's size before every read."""


class FsspecClient:
    def __init__(self, url: str, scheme: str) -> None:
        # A driver can take seconds to import, which is no fault of the remote.
        fsspec.get_filesystem_class(scheme)
        self._url, self._options = url, _OPTIONS.get(scheme, {})
        self._location: tuple[Any, str] | None = None

    def _locate(self) -> tuple[Any, str]:
        """Some drivers connect as they are made, so this waits for the first request and its deadline."""
        if self._location is None:
            filesystem, root = fsspec.core.url_to_fs(self._url, use_listings_cache=False, **self._options)
            self._location = filesystem, root.rstrip("/")
        return self._location

    def get(self, name: str) -> bytes | None:
        filesystem, root = self._locate()
        try:
            return filesystem.cat_file(f"{root}/{name}")
        except FileNotFoundError:
            return None

    def put(self, name: str, data: bytes) -> None:
        filesystem, root = self._locate()
        path = f"{root}/{name}"
        # The asynchronous ones are object stores: they have no folders, and makedirs would make a bucket.
        if not filesystem.async_impl:
            filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        filesystem.pipe_file(path, data)

    def lease(self, name: str) -> None:
        return None
