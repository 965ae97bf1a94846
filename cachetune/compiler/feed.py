"""The `prepare` setting: a child process runs a manifest's front ends, and this process compiles the results.

The child imports the kernels and puts their recorded globals in place, so the program's own are left alone.
"""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Hashable

from cachetune.compiler.compiles import ForSearch, Portable, compiles
from cachetune.compiler.schedule import Priority
from cachetune.core import ConfigFailure, Settings, children, digest_of, events, log, process
from cachetune.store import open_store

CHILD = "cachetune.tools.manifest.ahead"
SILENCE_SECONDS = 300.0
"""The child is stopped if it sends nothing for this long."""

_MOST_DECIDED = 2**16


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The child sends these, a `SearchExpected` for each search, warnings as text, and last `None`."""

    portable: Portable
    claim: ForSearch
    priority: Priority
    rank: int


class _Feeds:
    def __init__(self) -> None:
        self.threads: dict[Hashable, threading.Thread] = {}
        self.winners: dict[str, str] = {}
        """By its digest, each key that was decided while a child may still send its compiles."""


_feeds = process.Part(_Feeds, inherited=True)  # a forked child has no need to start them again


def _warn(settings: Settings, message: str) -> None:
    log.once(("prepare", message), log.printable(f"preparing from {settings.prepare}: {message}"))


def _compile(wanted: Wanted, settings: Settings) -> None:
    key, claim = wanted.portable.recipe.key, wanted.claim
    if open_store(settings).has_binary(key):
        return
    with compiles().lock, contextlib.suppress(ConfigFailure):
        if _feeds().winners.get(claim.digest, claim.config) == claim.config:
            compiles().want(wanted.portable, settings, claim, wanted.priority, wanted.rank)


def _listen(child: children.Child, settings: Settings) -> None:
    child.connection.send(settings)
    while True:
        message = child.receive(time.monotonic() + SILENCE_SECONDS)
        if message is None:
            return
        if isinstance(message, Wanted):
            _compile(message, settings)
        elif isinstance(message, str):
            _warn(settings, message)
        elif message.digest not in _feeds().winners:
            events.emit(message)


def _run_child(settings: Settings) -> None:
    # Whatever the kernels' modules do on import, the child must not compile, search, record or profile.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CACHETUNE_")}
    child = children.Child(CHILD, quiet=True, env={**environment, "CACHETUNE_MODE": "sealed"})
    try:
        _listen(child, settings)
    except (OSError, EOFError) as error:
        last_line = child.take_output(2000).strip().rpartition("\n")[2]
        _warn(settings, f"its process ended early: {last_line or repr(error)}")
    finally:
        child.stop()


def _feed(settings: Settings) -> None:
    """Of a program's processes only one does this, and the others find its binaries in the store."""
    turn = open_store(settings).local.lock(
        digest_of(["prepare", str(settings.prepare)]), 0, None, beats=False
    )
    try:
        with turn as held:
            if held:
                _run_child(settings)
    except OSError as error:
        _warn(settings, f"its process could not start: {error}")


def start(settings: Settings) -> None:
    """Begin with the manifest that the settings name, once. It returns at once."""
    slot = (settings.prepare, settings.dir)
    if settings.prepare is None or settings.strict or slot in _feeds().threads:
        return
    thread = threading.Thread(target=_feed, args=[settings], name="cachetune-prepare", daemon=True)
    if _feeds().threads.setdefault(slot, thread) is not thread:
        return
    if not os.path.isfile(settings.prepare):
        _warn(settings, "there is no such file")
        return
    with contextlib.suppress(RuntimeError):  # the process may have no more threads
        thread.start()


def _running() -> list[threading.Thread]:
    return [thread for thread in list(_feeds().threads.values()) if thread.is_alive()]


def withdraw(digest: str, winner: str) -> None:
    """The key with this digest has a winner, so its other configs need not be compiled ahead any more."""
    with compiles().lock:
        if _running() and len(_feeds().winners) < _MOST_DECIDED:
            _feeds().winners[digest] = winner
        compiles().withdraw(digest, winner)


def wait(timeout: float | None) -> bool:
    """Whether every manifest's compiles were queued within `timeout` seconds."""
    started = time.monotonic()
    for thread in _running():
        thread.join(None if timeout is None else started + timeout - time.monotonic())
    return not _running()
