"""Runs the sides of a comparison in processes of their own, with the caches that each is meant to have."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

_MARK = "result: "


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--json", type=Path, help="write the figures here too")
    return made


def cache_variables(folder: Path) -> dict[str, str]:
    names = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CACHETUNE_DIR")
    return {name: str(folder / name.lower()) for name in names}


def in_child(module: str, arguments: list[str], caches: Path, **variables: str) -> dict[str, Any]:
    """What the child passed to `answer`."""
    environment = {**os.environ, **cache_variables(caches), **variables}
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith(_MARK))[len(_MARK) :])


def command(arguments: list[str], caches: Path, **variables: str) -> None:
    """Run the `cachetune` command on these caches."""
    environment = {**os.environ, **cache_variables(caches), **variables}
    subprocess.run([sys.executable, "-m", "cachetune", *arguments], env=environment, check=True)


def answer(**figures: Any) -> None:
    print(f"\n{_MARK}{json.dumps(figures)}", flush=True)


def finish(path: Path | None, figures: dict[str, Any]) -> None:
    import torch
    import triton

    machine = {
        "gpu": torch.cuda.get_device_name(),
        "cpus": len(os.sched_getaffinity(0)),
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    print(json.dumps({"machine": machine, **figures}), flush=True)
    if path is not None:
        path.write_text(json.dumps({"machine": machine, **figures}, indent=1) + "\n")
