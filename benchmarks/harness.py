"""Runs the sides of a comparison in processes of their own, with the caches that each is meant to have."""

from __future__ import annotations

import argparse
import concurrent.futures
import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_MARK = "result: "
_READY = "ready"


def parser(description: str | None) -> argparse.ArgumentParser:
    made = argparse.ArgumentParser(description=description)
    made.add_argument("--json", type=Path, help="write the figures here too")
    return made


def cache_variables(folder: Path) -> dict[str, str]:
    names = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CACHETUNE_DIR")
    return {name: str(folder / name.lower()) for name in names}


def in_child(module: str, arguments: list[str], caches: Path, **variables: str) -> dict[str, Any]:
    """What the child passed to `answer`."""
    with _start(module, arguments, caches, **variables) as process:
        return _answer_of(process)


def in_turn(module: str, children: Sequence[tuple[list[str], Path]]) -> list[dict[str, Any]]:
    """Start all, each with its arguments and caches. Once all `await_turn`, they go on one at a time."""
    started = [_start(module, arguments, caches) for arguments, caches in children]
    try:
        for process in started:
            _read_until(process, _READY)
        return [_answer_of(process) for process in started]
    finally:
        for process in started:
            process.kill()


def side_by_side(module: str, children: Sequence[tuple[list[str], Path]]) -> list[dict[str, Any]]:
    with concurrent.futures.ThreadPoolExecutor(max(1, len(children))) as threads:
        return [each for [each] in threads.map(lambda child: in_turn(module, [child]), children)]


def _start(module: str, arguments: list[str], caches: Path, **variables: str) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", module, *arguments]
    environment = os.environ | cache_variables(caches) | variables
    return subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def _read_until(process: subprocess.Popen[str], mark: str) -> str:
    for line in process.stdout:
        if line.startswith(mark):
            return line[len(mark) :]
    raise subprocess.CalledProcessError(process.wait(), process.args)


def _answer_of(process: subprocess.Popen[str]) -> dict[str, Any]:
    process.stdin.close()
    figures = json.loads(_read_until(process, _MARK))
    process.stdout.read()
    if process.wait():
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return figures


def await_turn() -> None:
    print(f"\n{_READY}", flush=True)
    sys.stdin.read()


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
