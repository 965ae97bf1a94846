"""What a remote asks of the library behind its URL."""

from typing import Protocol

from cachetune.store.locks import Lease


class Client(Protocol):
    """Making one imports its library and sends nothing. Its methods may raise anything, or hang."""

    def get(self, name: str) -> bytes | None: ...
    def put(self, name: str, data: bytes) -> None: ...
    def lease(self, name: str) -> Lease | None: ...


class Trouble(Exception):
    """Has a message that is free of secrets, which a library's may not be."""


class Denied(Trouble):
    """S3's answer to valid credentials that lack a right. Without `s3:ListBucket`, also for a missing key."""
