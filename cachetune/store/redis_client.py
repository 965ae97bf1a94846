"""Entries and leases in Redis or Valkey."""

import contextlib
import os
import re
from typing import Any

import redis

from cachetune.store import locks

PREFIX = "cachetune:"

# A lease holds its holder's token and expires unless renewed. A token that starts with "cachetune:" is
# also a channel on which the holder listens: a killed holder's connection closes, which frees it at once.
_TAKE = """
local holder = redis.call('GET', KEYS[1])
if holder and string.find(holder, ARGV[3], 1, true) == 1 then
    if redis.pcall('PUBSUB', 'NUMSUB', holder)[2] == 0 then holder = false end
end
if holder then return 0 end
redis.call('SET', KEYS[1], ARGV[1], 'PX', ARGV[2])
return 1
"""
_RENEW = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('PEXPIRE', KEYS[1], ARGV[2]) end"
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

    def _listen(self) -> None:
        self._listener = self._server.pubsub()
        with contextlib.suppress(redis.ResponseError):  # Without the right to listen, expiry alone frees it.
            self._listener.subscribe(PREFIX + self._token)
            self._listener.get_message(timeout=None)
            self._token = PREFIX + self._token

    def _run(self, script: str) -> Any:
        milliseconds = int(locks.SILENCE_SECONDS * 1000)
        return self._server.eval(script, 1, self._name, self._token, milliseconds, PREFIX)

    def take(self) -> bool:
        if self._listener is None:
            self._listen()
        return bool(self._run(_TAKE))

    def renew(self) -> None:
        self._run(_RENEW)

    def release(self) -> None:
        if self._listener is not None:
            with contextlib.closing(self._listener):
                self._run(_RELEASE)
