"""Runs the benchmarks, each in a process of its own, and keeps their figures as JSON."""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

NAMES = [
    "launch",
    "launch_kinds",
    "first_call",
    "timing_cost",
    "state_pool",
    "fla_step",
    "cold_start",
    "sealed",
    "moe_sweep",
    "table_check",
    "table_scale",
    "inductor_kernels",
    "torch_compile",
    "conv",
    "search_space",
    "precompile_scale",
    "generated_kernels",
    "leaks",
    "new_keys",
    "stress",
]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(NAMES)}")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]!r}")
    options.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in options.names or NAMES:
        print(f"== {name}", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}", "--json", options.out / f"{name}.json"]
        if subprocess.run(command).returncode:
            failed.append(name)
    print(f"failed: {', '.join(failed)}" if failed else f"the figures are in {options.out}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
