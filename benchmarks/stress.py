"""Many processes and threads on one store: first undisturbed, then under random kills and damage.

python -m benchmarks.stress --json stress.json

Every call's result is checked. It fails on a wrong result, an error or a hang, and, when undisturbed,
unless each key is searched exactly once and all processes agree on its winner.
"""

import argparse
import collections
import contextlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import triton
import triton.language as tl

import cachetune
from cachetune.core import events

FIRST_SIZE = 17
DAMAGE = (
    lambda data: b"",
    lambda data: data[: len(data) // 2],
    lambda data: data * 2,
    lambda data: random.randbytes(len(data)),
    lambda data: data[:-1] + bytes([sum(data[-1:]) ^ 1]),
    None,  # deleted
)


@cachetune.autotune([triton.Config({"BLOCK": size}) for size in (256, 512)], key=["n"])
@triton.jit
def shift(x, amount, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + amount, at < n)


class Log:
    """Lines that many processes append to one file, and that outlive a kill."""

    def __init__(self, path):
        self.path = path
        self.descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)

    def add(self, kind, *details):
        os.write(self.descriptor, json.dumps([kind, *details]).encode() + b"\n")

    def read(self):
        found = collections.defaultdict(list)
        for kind, *details in map(json.loads, self.path.read_text().splitlines()):
            found[kind].append(details)
        return found


def call(n, device, log):
    before, amount = torch.randint(1000, (n,), dtype=torch.int32), random.randrange(2, 16)
    try:
        x = before.to(device, copy=True)
        shift[lambda values: (triton.cdiv(n, values["BLOCK"]),)](x, amount, n)
        log.add("right" if torch.equal(x.cpu(), before + amount) else "wrong", n)
    except Exception:
        log.add("error", traceback.format_exc())


def work(options, log):
    """One process. Its threads share out the keys, and each takes a random third besides."""

    def note_search(event):
        if isinstance(event, events.SearchFinished):
            log.add("search", event.started.key_values["n"])

    random.seed()
    torch.manual_seed(os.getpid())
    events.subscribe(note_search)
    sizes = random.sample(range(FIRST_SIZE, FIRST_SIZE + options.keys), options.keys)
    shares = [
        {*sizes[i :: options.threads], *random.sample(sizes, len(sizes) // 3)} for i in range(options.threads)
    ]
    device = "cuda" if options.backend == "gpu" else "cpu"
    with ThreadPoolExecutor(options.threads) as threads:
        for share in shares:
            threads.submit(
                lambda share: [call(n, device, log) for n in random.sample([*share], len(share))], share
            )
    log.add("winners", {str(key[0]): config.kwargs["BLOCK"] for key, config in shift.cache.items()})


def damage_a_file(store):
    paths = [Path(folder, name) for folder, _, names in os.walk(store) for name in names]
    with contextlib.suppress(OSError, IndexError):  # it has just gone, or there is none yet
        path, damage = random.choice(paths), random.choice(DAMAGE)
        path.unlink() if damage is None else path.write_bytes(damage(path.read_bytes()))
        return True
    return False


def supervise(options, store, log, faults):
    """Run the processes to their end. Each one that is killed starts again."""

    def start():
        process = multiprocessing.get_context("fork").Process(target=work, args=(options, log))
        process.start()
        return process

    processes, deadline = [start() for _ in range(options.processes)], time.monotonic() + options.timeout
    kills = damaged = 0
    while (alive := [process for process in processes if process.is_alive()]) and time.monotonic() < deadline:
        time.sleep(0.05)
        damaged += faults and damage_a_file(store)
        if faults and kills < options.kills and random.random() < 0.25:
            (victim := random.choice(alive)).kill()
            victim.join()
            processes[processes.index(victim)] = start()
            kills += 1
    for process in alive:
        process.kill()
    died = sum(process.exitcode != 0 for process in processes if process not in alive)
    return {"kills": kills, "files_damaged": damaged, "hung": len(alive), "died": died}


def run(options, faults):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        store, log, started = Path(folder, "store"), Log(Path(folder, "log")), time.monotonic()
        with cachetune.configure(dir=store, backend=options.backend, log="error", jobs=1):
            result = supervise(options, store, log, faults)
        found = log.read()
    for [text] in found["error"][:3]:
        print(text, file=sys.stderr)
    searches = collections.Counter(n for [n] in found["search"])
    choices = collections.Counter(
        n for n, _ in {pair for [winners] in found["winners"] for pair in winners.items()}
    )
    result |= {
        "calls": len(found["right"]) + len(found["wrong"]),
        "wrong": len(found["wrong"]),
        "errors": len(found["error"]),
        "searches": searches.total(),
        "keys_searched_once": sum(count == 1 for count in searches.values()),
        "keys_agreed": sum(count == 1 for count in choices.values()),
        "seconds": round(time.monotonic() - started, 1),
    }
    orderly = faults or result["keys_searched_once"] == result["keys_agreed"] == options.keys
    return result | {
        "passed": orderly and not any(result[name] for name in ("wrong", "errors", "hung", "died"))
    }


def import_everything():
    """Launch another tuner in the interpreter, so that the forks share the modules that this loads."""
    other = cachetune.autotune([triton.Config({"BLOCK": size}) for size in (16, 32)], key=[])(shift.fn)
    with (
        tempfile.TemporaryDirectory() as store,
        cachetune.configure(dir=store, backend="interpreter", log="error"),
    ):
        other[(1,)](torch.zeros(16), 2, 16)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=32)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("--keys", type=int, default=200)
    parser.add_argument("--kills", type=int, default=32)
    parser.add_argument("--backend", choices=("interpreter", "gpu"), default="interpreter")
    parser.add_argument("--timeout", type=float, default=300, help="seconds after which a run counts as hung")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    torch.set_num_threads(1)
    import_everything()
    results = {}
    for name, faults in (("undisturbed", False), ("kills and damage", True)):
        results[name] = run(options, faults)
        print(f"{name}: {results[name]}", flush=True)
    if options.json:
        setup = {name: value for name, value in vars(options).items() if name != "json"}
        options.json.write_text(json.dumps({**setup, **results}, indent=2))
    return not all(result["passed"] for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
