"""A search of two configs that add to one row of a 4 GiB pool, with and without room for a copy of it.

Each side is a new process. It first tunes on a pool of one row, so that no compile is in the time.
Triton's tuner needs `restore_value` for a right result, and cachetune is given the same arguments.
Passes are the bytes that are copied or compared in a further search, over the size of the pool.
"""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode

import cachetune
from benchmarks import harness
from cachetune.runtime.backends import comparison
from cachetune.runtime.backends.driver import Driver

ROW = 4096
ROWS = 2**18


@triton.jit(do_not_specialize=["row", "key"])
def add_to_row(pool, x, row, key, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at = pool + row.to(tl.int64) * WIDTH + column
    tl.store(at, tl.load(at) + tl.load(x + column))


class Traffic(TorchDispatchMode):
    """Counts the bytes that torch copies."""

    copied = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if operation.overloadpacket.__name__ in ("copy_", "_to_copy", "clone"):
            self.copied += result.nbytes
        return result


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def measure(side: str, room: bool) -> dict[str, Any]:
    autotune = triton.autotune if side == "triton" else cachetune.autotune
    configs = [triton.Config({"BLOCK": block}) for block in (256, 1024)]
    tuned = autotune(configs, key=["key"], restore_value=["pool"])(add_to_row)
    launch = tuned[lambda values: (ROW // values["BLOCK"],)]
    x, row = torch.rand(ROW, device="cuda"), ROWS - 77
    launch(x.clone(), x, 0, 0, ROW)
    pool = torch.empty(ROWS, ROW, device="cuda")
    pool.uniform_(generator=torch.Generator("cuda").manual_seed(0))
    ballast = torch.empty(
        0 if room else torch.cuda.mem_get_info()[0] - 2**30, dtype=torch.uint8, device="cuda"
    )
    try:
        figures = {"seconds": seconds(lambda: launch(pool, x, row, 1, ROW))}
    except torch.OutOfMemoryError:
        return {"error": "out of memory"}
    with (
        Traffic() as traffic,
        mock.patch.object(Driver, "launch", autospec=True, side_effect=Driver.launch) as own,
    ):
        launch(pool, x, row, 2, ROW)
    compared = sum(
        call.args[2] * comparison.BLOCK for call in own.call_args_list
    )  # by cachetune's own kernel
    figures["passes"] = (traffic.copied + compared) / pool.nbytes
    del ballast
    expected = torch.empty_like(pool).uniform_(generator=torch.Generator("cuda").manual_seed(0))
    expected[row] = expected[row] + x + x
    assert torch.equal(pool, expected)
    assert side == "triton" or cachetune.stats().searches == 3
    return figures


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--child", nargs=2, help="for the benchmark's own use")
    options = parser.parse_args()
    if options.child:
        side, space = options.child
        harness.answer(**measure(side, room=space == "room"))
        return
    figures = {}
    with tempfile.TemporaryDirectory() as folder:
        for side in ("cachetune", "triton"):
            for space in ("room", "full"):
                caches = Path(folder, side, space)
                figures[f"{side}, {space}"] = harness.in_child(
                    __spec__.name, ["--child", side, space], caches
                )
    harness.finish(options.json, figures)


if __name__ == "__main__":
    main()
