"""Host time of each kind of warm launch under `install()`, beside stock Triton's.

Each is measured as it is, with a launch hook set, and in a process that lacks the C extension. The sides
take turns, and a figure is the median of its batches.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import harness

ROUNDS = 21


@contextlib.contextmanager
def installed(**settings: Any) -> Iterator[None]:
    import cachetune

    with cachetune.configure(**settings):
        cachetune.install()
        yield
        cachetune.uninstall()


@contextlib.contextmanager
def launch_hook() -> Iterator[None]:
    import triton

    def hook(metadata: object) -> None:
        pass

    triton.knobs.runtime.launch_enter_hook.add(hook)
    yield
    triton.knobs.runtime.launch_enter_hook.remove(hook)


def measure(folder: Path, *, with_hook: bool) -> dict[str, dict[str, float]]:
    import torch
    import triton

    from benchmarks import call_kinds, launch

    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    data = call_kinds.data("cuda")
    stock, ours, left = ({**data, **call_kinds.new_kernels((2, 4), folder)} for _ in range(3))
    times: dict[str, dict[str, list[float]]] = {kind: {} for kind in call_kinds.CALLS}

    def take_turn(side: str, names: dict[str, Any], kinds: Any = call_kinds.CALLS) -> None:
        for kind in kinds:
            for _ in range(4):  # to be warm again
                eval(call_kinds.CALLS[kind], names)
            data["out"].zero_()
            took = launch.microseconds(launch.looped(call_kinds.CALLS[kind], **names))
            torch.testing.assert_close(data["out"], data["x"] + data["y"], rtol=1e-4, atol=1e-4)
            times[kind].setdefault(side, []).append(took)

    def take_turns(suffix: str) -> None:
        take_turn(f"stock{suffix}", stock)
        with installed():
            take_turn(f"cachetune{suffix}", ours)

    for _ in range(ROUNDS):
        take_turns("")
        with installed(jit=False):
            take_turn("cachetune, jit off", left, ["plain", "plain, 40 arguments"])
        if with_hook:
            with launch_hook():
                take_turns(", launch hook")
    return {
        kind: {side: round(statistics.median(each), 2) for side, each in sides.items()}
        for kind, sides in times.items()
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--child", choices=("extension", "no extension"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        if options.child == "no extension":
            sys.modules["cachetune.runtime.dispatch._dispatch"] = None  # type: ignore[assignment]
        if options.child:
            return harness.answer(**measure(Path(name), with_hook=options.child == "extension"))
        figures = {
            f"{child}, us": harness.in_child(__spec__.name, ["--child", child], Path(name))
            for child in ("extension", "no extension")
        }
    harness.finish(options.json, figures)


if __name__ == "__main__":
    main()
