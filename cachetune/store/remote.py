"""A shared store behind a URL. Every request has a deadline, and a failure ends its use in this process."""

import contextlib
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from typing import Any

from cachetune.core import log
from cachetune.store import entries
from cachetune.store.clients import Client, Denied, Trouble
from cachetune.store.locks import Lease

REDIS_SCHEMES = ("redis", "rediss", "unix", "valkey", "valkeys")
_READ, _WRITE, _LEASE = "read", "write", "lease"
_PROBE = f"{entries.LAYOUT}/probe"
_BRISK = 0.1
"""The share of the timeout that reads may take on average."""


def _scheme(url: str) -> str:
    match = re.match(r"([A-Za-z][A-Za-z0-9+.-]*)(://|::)", url)
    return match[1].lower() if match else ""


def redact(url: str) -> str:
    """The URL without user, password, query and fragment, even where these were not escaped."""
    if not (scheme := _scheme(url)):
        return "(not a URL)"
    credentials, _, rest = url.partition("://")[2].rpartition("@")
    if re.search("[?#,&;]", credentials):  # The @ may be inside a secret that follows the host.
        return f"{scheme}://..."
    host, slash, path = re.split(r"[?#;,&\s]", rest)[0].partition("/")
    if not re.fullmatch(r"(\[.*\]|[^:]*)(:\d{1,5})?", host):  # A user and a password, with no host.
        return f"{scheme}://..."
    return log.printable(f"{scheme}://{host}{slash}{path}")


class _NoAnswer(Trouble):
    pass


def _describe(error: Exception) -> str:
    if isinstance(error, Trouble):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return type(error).__name__


def _make_client(url: str, timeout: float) -> Client:
    if not (scheme := _scheme(url)):
        raise Trouble("it needs a scheme, such as redis:// or s3://")
    try:
        if scheme in REDIS_SCHEMES:
            from cachetune.store.redis_client import RedisClient

            return RedisClient(url, timeout)
        from cachetune.store.fsspec_client import FsspecClient

        return FsspecClient(url, scheme)
    except ImportError:
        extra = "[redis]" if scheme in REDIS_SCHEMES else f"[fsspec] and its {scheme} driver"
        raise Trouble(f"it needs cachetune{extra}") from None
    except ValueError:
        raise Trouble("its scheme is unknown or its URL is malformed") from None


def _within(seconds: float, request: Callable[[], Any]) -> Any:
    """Libraries' own timeouts leave out name look-ups, retries and answers that trickle in."""
    outcomes: queue.SimpleQueue[tuple[Any, Exception | None]] = queue.SimpleQueue()

    def work() -> None:
        try:
            outcomes.put((request(), None))
        except Exception as error:
            outcomes.put((None, error))

    threading.Thread(target=work, name="cachetune-remote", daemon=True).start()
    try:
        answer, error = outcomes.get(timeout=min(seconds, threading.TIMEOUT_MAX))
    except queue.Empty:
        raise _NoAnswer(f"no answer in {seconds:g} s") from None
    if error is not None:
        raise error
    return answer


class Remote:
    """No method raises."""

    def __init__(self, url: str, timeout: float, read_only: bool) -> None:
        self.label = redact(url)
        self.read_only = read_only
        self._url, self._timeout = url, timeout
        self._abilities = {_READ} if read_only else {_READ, _WRITE, _LEASE}
        self._clients: dict[int, Client] = {}  # By process: connections do not survive a fork.
        self._newer: set[str] = set()
        self._delay = 0.0
        self._failure: str | None = None
        self.doubt: str | None = None
        """What `probe` could not find out."""
        self._has_denied = self._has_served = self._tells_misses = False

    @property
    def writable(self) -> bool:
        return _WRITE in self._abilities

    def trouble(self) -> str | None:
        if self._failure is None and self._has_denied and not self._has_served:
            return f"the remote {self.label} denied the read, as S3 also does for a missing entry"
        return self._failure

    def _give_up(self, failure: str) -> None:
        self._abilities, self._failure = set(), failure
        log.once(("remote", self._url), f"{failure}; going on without it")

    def _note_read(self, seconds: float) -> None:
        """A search reads once for each config, so slow answers add up although none times out."""
        self._delay = max(0.0, self._delay + seconds - _BRISK * self._timeout)
        if self._delay > self._timeout:
            self._give_up(f"the remote {self.label} is too slow for remote_timeout={self._timeout:g}")

    def _client(self) -> Client:
        pid = os.getpid()
        return self._clients.get(pid) or self._clients.setdefault(pid, _make_client(self._url, self._timeout))

    def _ask(self, ability: str, request: Callable[[Client], Any]) -> Any:
        """The answer, or None where there is none."""
        if ability not in self._abilities:
            return None
        try:
            client = self._client()
            started = time.monotonic()
            answer = _within(self._timeout, lambda: request(client))
        except Exception as error:
            failure = f"a {ability} failed on the remote {self.label} ({_describe(error)})"
            if ability == _READ or isinstance(error, _NoAnswer):
                self._give_up(failure)
            else:  # One that only refuses writes or leases, as with read-only credentials, is worth reading.
                self._abilities = self._abilities - {ability}
                log.once(("remote", self._url), f"{failure}; going on without {ability}s")
            return None
        if ability == _READ:
            self._note_read(time.monotonic() - started)
        return answer

    def _get(self, client: Client, name: str) -> bytes | None:
        """A denial is a miss, unless this remote has shown that it has another answer for those."""
        try:
            data = client.get(f"{entries.LAYOUT}/{name}")
        except Denied:
            if self._tells_misses:
                raise
            self._has_denied = True
            return None
        self._has_served |= data is not None
        self._tells_misses |= data is None
        return data

    def read(self, name: str) -> bytes | None:
        data = self._ask(_READ, lambda client: self._get(client, name))
        if data is not None and entries.is_newer(data):
            self._newer.add(name)
        return data

    def write(self, name: str, data: bytes) -> None:
        if name not in self._newer:
            self._ask(_WRITE, lambda client: client.put(f"{entries.LAYOUT}/{name}", data))

    def lease(self, digest: str) -> Lease | None:
        """None where this remote offers no leases."""
        lease = self._ask(_LEASE, lambda client: client.lease(f"{entries.LAYOUT}/leases/{digest}"))
        return None if lease is None else _BoundedLease(self, lease)

    def _may_write_probe(self, client: Client) -> bool:
        if self.read_only:
            return False
        try:
            _within(self._timeout, lambda: client.put(_PROBE, b""))
        except Denied:
            return False
        return True

    def _probe(self, client: Client) -> None:
        """Only a key that exists can show whether credentials that may not list may read."""
        with contextlib.suppress(Denied):
            _within(self._timeout, lambda: client.get(_PROBE))
            return
        if self._may_write_probe(client):
            _within(self._timeout, lambda: client.get(_PROBE))
            return
        doubt = "cannot tell whether the credentials lack s3:GetObject or only s3:ListBucket"
        self.doubt = f"{doubt}; run doctor once with credentials that may write"

    def probe(self) -> str | None:
        """Try a read, and return what went wrong, if anything did."""
        self.doubt = None
        try:
            self._probe(self._client())
        except Denied:
            return "the credentials may write but not read"
        except Exception as error:
            return _describe(error)
        return None


class _BoundedLease:
    """Counts as taken where the remote fails, so that work goes on."""

    def __init__(self, remote: Remote, lease: Lease) -> None:
        self._remote, self._lease = remote, lease

    def take(self) -> bool:
        return self._remote._ask(_LEASE, lambda _: self._lease.take()) is not False

    def renew(self) -> None:
        self._remote._ask(_LEASE, lambda _: self._lease.renew())

    def release(self) -> None:
        self._remote._ask(_LEASE, lambda _: self._lease.release())
