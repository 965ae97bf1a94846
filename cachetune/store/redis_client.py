"""Entries and leases in Redis or Valkey."""

import contextlib
import os
import re
import threading
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from cachetune.store import locks

PREFIX = "cachetune:"
_OVERDUE_HEARTBEATS = 1.5

# A lease holds its holder's token and expires unless renewed. A token that starts with "cachetune:" is
# also a channel on which the holder listens. A killed holder's connection closes, but so does a living
# one's that a proxy finds idle. So a lease ends early once nobody listens and a renewal is overdue.
_TAKE = """
local holder = redis.call('GET', KEYS[1])
if holder and string.find(holder, ARGV[3], 1, true) == 1 then
    local overdue = ARGV[2] - redis.call('PTTL', KEYS[1]) > tonumber(ARGV[4])
    if overdue and redis.pcall('PUBSUB', 'NUMSUB', holder)[2] == 0 then holder = false end
end
if holder and holder ~= ARGV[1] then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""
# Gives the number of the holder's listeners, where it may know that.
_RENEW = """
if redis.call('GET', KEYS[1]) ~= ARGV[1] then return end
redis.call('PEXPIRE', KEYS[1], ARGV[2])
return redis.pcall('PUBSUB', 'NUMSUB', ARGV[1])[2]
"""
_RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"


class RedisClient:
    def __init__(self, url: str, timeout: float) -> None:
        scheme, _, rest = url.partition(":")
        self._server: Any = redis.Redis.from_url(
            f"{re.sub('^valkey', 'redis', scheme.lower())}:{rest}",
            protocol=2,
            # Later than the caller's deadline: these only end the threads that it has given up on.
            socket_timeout=2 * timeout,
            socket_connect_timeout=2 * timeout,
            # That a proxy has dropped an idle connection may show only when it is next used.
            retry=Retry(NoBackoff(), 1),
            retry_on_error=[redis.ConnectionError],
        )

    def get(self, name: str) -> bytes | None:
        return self._server.get(PREFIX + name)

    def put(self, name: str, data: bytes) -> None:
        self._server.set(PREFIX + name, data)

    def lease(self, name: str) -> "_Lease":
        return _Lease(self._server, PREFIX + name)


class _Lease:
    def __init__(self, server: Any, name: str) -> None:
        self._server, self._name = server, name
        self._token = os.urandom(16).hex()
        self._listener: Any = None
        self._turn = threading.Lock()  # The heartbeat's thread may renew while the holder releases.

    def _listen(self, channel: str) -> None:
        self._listener = self._server.pubsub()
        self._listener.subscribe(channel)
        self._listener.get_message(timeout=None)

    def _run(self, script: str) -> Any:
        lasts_ms = int(locks.SILENCE_SECONDS * 1000)
        overdue_ms = int(_OVERDUE_HEARTBEATS * locks.HEARTBEAT_SECONDS * 1000)
        return self._server.eval(script, 1, self._name, self._token, lasts_ms, PREFIX, overdue_ms)

    def take(self) -> bool:
        if self._listener is None:
            # Without the right to listen, expiry alone frees it.
            with contextlib.suppress(redis.ResponseError):
                self._listen(PREFIX + self._token)
                self._token = PREFIX + self._token
        return bool(self._run(_TAKE))

    def renew(self) -> None:
        with self._turn:
            listeners = self._run(_RENEW)
            if listeners == 0 and self._token.startswith(PREFIX):
                self._listener.close()
                with contextlib.suppress(redis.RedisError):  # The next renewal tries again.
                    self._listen(self._token)

    def release(self) -> None:
        if self._listener is not None:
            with self._turn, contextlib.closing(self._listener):
                self._run(_RELEASE)
