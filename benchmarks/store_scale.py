"""Shows how the store's look-ups, writes and memory change with its number of entries.

Run it as `python -m benchmarks.store_scale`. It needs no GPU, and about 1 GiB of temporary disk space.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cachetune.core.keys import Key
from cachetune.core.records import Access, Binary, Trial, Tuning
from cachetune.core.settings import Settings
from cachetune.store import open_store

KERNELS = 10
SAMPLES = 1000
ROUNDS = 5
CODE_BYTES = 64 * 1024
TRIALS = tuple(Trial(f"BLOCK={n}", {"BLOCK": n, "num_warps": 4}, 0.5, 0.4, 0.6, 40) for n in range(12))


def winner_key(n):
    return Key({"kernel": f"kernel_{n % KERNELS}", "source": "0" * 64, "gpu": "H100", "key.n": str(n)})


def binary_key(n):
    return Key({"kernel": f"kernel_{n % KERNELS}", "source": "0" * 64, "signature": f"*fp32,{n}"})


def tuning(n):
    return Tuning(winner_key(n), TRIALS[0].config, TRIALS, {}, 0.0)


def binary(n):
    """The first ones, which are read back, have a realistic size. The rest only add to the count."""
    code = random.Random(n).randbytes(CODE_BYTES if n < SAMPLES else 64)
    return Binary(binary_key(n), "BLOCK=0", {"name": "kernel"}, code, Access(), 1.0)


def fill(folder, entries):
    store = open_store(Settings(dir=folder))
    for n in range(entries // 2):
        store.put_tuning(tuning(n))
        store.put_binary(binary(n), b"")


def median_us(operation, arguments, expect=lambda result: True):
    times = []
    for argument in arguments:
        start = time.perf_counter()
        result = operation(argument)
        times.append(time.perf_counter() - start)
        assert expect(result)
    return statistics.median(times) * 1e6


def measure(folder, entries):
    store = open_store(Settings(dir=folder))
    stored = random.Random(0).choices(range(entries // 2), k=SAMPLES)
    absent = range(entries, entries + SAMPLES)

    def nearest(key):
        return next(store.nearby_tunings(key))

    figures = {
        "Winner hit (us)": median_us(store.get_tuning, map(winner_key, stored), bool),
        "Binary hit (us)": median_us(store.get_binary, map(binary_key, range(SAMPLES)), bool),
        "Miss (us)": median_us(store.get_tuning, map(winner_key, absent), lambda found: found is None),
        "First nearest winner (us)": median_us(nearest, map(winner_key, absent[:KERNELS]), bool),
        "Nearest winner (us)": median_us(nearest, map(winner_key, absent), bool),
    }
    new = (binary(SAMPLES + entries + random.getrandbits(60)) for _ in range(20))
    figures["Binary write (us)"] = median_us(lambda each: store.put_binary(each, b""), new)
    peak_kib = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return {**figures, "Peak memory (MiB)": int(peak_kib) / 1024}


def measure_in_new_process(folder, entries):
    command = [sys.executable, "-m", "benchmarks.store_scale", "--measure", folder, str(entries)]
    return json.loads(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.entries) < 2 * SAMPLES:
        parser.error(f"a store needs at least {2 * SAMPLES} entries")
    if options.measure:
        print(json.dumps(measure(options.measure, options.entries[0])))
        return
    with tempfile.TemporaryDirectory() as root:
        folders = {entries: Path(root, str(entries)) for entries in options.entries}
        for entries, folder in folders.items():
            fill(folder, entries)
        runs = {entries: [] for entries in folders}
        for _ in range(ROUNDS):  # In turns, so that a busy spell of the machine reaches every size.
            for entries, folder in folders.items():
                runs[entries].append(measure_in_new_process(folder, entries))
    print("| Entries |", " | ".join(f"{entries:,}" for entries in runs), "|")
    print("|---" * (len(runs) + 1) + "|")
    for name in runs[options.entries[0]][0]:
        medians = (statistics.median(run[name] for run in rounds) for rounds in runs.values())
        print(f"| {name} |", " | ".join(f"{median:,.0f}" for median in medians), "|")


if __name__ == "__main__":
    main()
