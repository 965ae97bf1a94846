"""A million warm launches: does host memory or any reference count grow?

python -m benchmarks.leaks --json leaks.json
"""

import argparse
import gc
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl

import cachetune

STYLES = {"fixed grid": 1.0, "grid function": 0.25, "cached_autotune": 0.25, "hooked": 0.02}
"""Each way to launch, with its share of `--launches`."""

SIZE = 1024
WARM_UP = 2000
ALLOWED_BLOCKS = 100
ALLOWED_BYTES = 2**20


@triton.jit
def count(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, tl.load(x + at, at < n) + 1, at < n)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def launcher(style, x):
    """A function that launches once, and the objects whose references it might leak."""
    hook = (lambda values: None) if style == "hooked" else None
    configs = [triton.Config({"BLOCK": size}, pre_hook=hook) for size in (128, 256)]
    grid = (SIZE // 128,) if style == "fixed grid" else lambda values: (SIZE // values["BLOCK"],)
    if style == "cached_autotune":
        tuner = cachetune.cached_autotune(configs)(count)
        return lambda: tuner.run(x, SIZE, grid=grid), [tuner, grid, *configs]
    tuner = cachetune.autotune(configs, key=["n"])(count)
    return lambda: tuner[grid](x, n=SIZE), [tuner, grid, *configs]


def measure(style, device, launches):
    """What `launches` warm launches add, and whether each of them counted."""
    first = torch.randint(1000, (SIZE,), dtype=torch.int32)
    x = first.to(device, copy=True)
    launch, watched = launcher(style, x)
    watched += [x, launch(), SIZE]

    def after(number):
        for _ in range(number):
            launch()
        x.cpu()  # waits for the device
        gc.collect()
        return sum(map(sys.getrefcount, watched)), sys.getallocatedblocks(), resident_bytes()

    before = after(WARM_UP)
    grown = [late - early for early, late in zip(before, after(launches), strict=True)]
    return {
        "launches": launches,
        **dict(zip(("references", "python_blocks", "resident_bytes"), grown, strict=True)),
        "correct": torch.equal(x.cpu(), first + 1 + WARM_UP + launches),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=1_000_000)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU; tests/runtime/dispatch does the same on a stand-in driver")
    results = {}
    with tempfile.TemporaryDirectory() as store, cachetune.configure(dir=store):
        for style, share in STYLES.items():
            results[style] = measure(style, "cuda", int(options.launches * share))
            print(f"{style}: {results[style]}", flush=True)
    if options.json:
        options.json.write_text(json.dumps({"gpu": torch.cuda.get_device_name(), **results}, indent=2))
    return not all(
        found["correct"]
        and not found["references"]
        and found["python_blocks"] < ALLOWED_BLOCKS
        and found["resident_bytes"] < ALLOWED_BYTES
        for found in results.values()
    )


if __name__ == "__main__":
    sys.exit(main())
