"""Records to store, and ways to look at a store from outside."""

import subprocess
import sys
from pathlib import Path

from cachetune.core.keys import Key
from cachetune.core.records import Access, Binary, Failure, FailureKind, Incidents, Trial, Tuning, pack_stages
from cachetune.core.settings import Settings
from cachetune.store import Store, entries

ROOT = Path(__file__).parents[2]
STAGES = {"ttir": "module {}", "ptx": ".version 8.0"}


def make_store(folder, **settings):
    return Store(Settings(dir=Path(folder), **settings))


def winner_key(n=1024, **parts):
    common = {"kernel": "add", "source": "s1", "toolchain": "t1", "environment": ""}
    return Key({**common, "gpu": "H100", "dtypes": "fp32", "options": "", "key.n": str(n), **parts})


def binary_key(block=64, **parts):
    common = {"kernel": "add", "source": "s1", "toolchain": "t1", "environment": "", "target": "sm_90"}
    return Key({**common, "signature": "*fp32,i32", "constants": f"BLOCK={block}", **parts})


def tuning(n=1024, winner="BLOCK=64", created=1000.0, **parts):
    trials = (
        Trial("BLOCK=64", {"BLOCK": 64}, 0.5, 0.4, 0.6, 40, binary=binary_key(64, **parts).digest),
        Trial("BLOCK=128", {"BLOCK": 128}, failure=Failure(FailureKind.RESOURCES, "too much shared memory")),
    )
    return Tuning(winner_key(n, **parts), winner, trials, {"list": winner}, created)


def binary(block=64, size=100, **parts):
    code = (b"\x7fELF\n\0" * size)[:size]
    access = Access(("x",), ("out",))
    return Binary(
        binary_key(block, **parts), f"BLOCK={block}", {"name": "add", "shared": 0}, code, access, 12.5
    )


def incidents():
    return Incidents(winner_key(), {"BLOCK=256": Failure(FailureKind.CRASH, "illegal address")}, "BLOCK=64")


def fill(store):
    store.put_tuning(tuning())
    store.put_binary(binary(), pack_stages(STAGES))
    return store


def path_of(store, record):
    return Path(store.local.path(entries.name_of(record)))


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def as_newer(record):
    """The entry that a later release might write for this record."""
    rest = f"{entries.kind_of(entries.name_of(record))} 2\nanything at all".encode()
    return entries._checksum_line(rest) + rest


def python(code, *arguments):
    """Start a process that has these samples imported, with pipes to talk through."""
    command = [sys.executable, "-c", f"import os, sys, time\nfrom tests.store.samples import *\n{code}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([*command, *map(str, arguments)], cwd=ROOT, text=True, **pipes)
