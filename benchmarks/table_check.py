"""How often `cachetune check` is right: ten runs on an unchanged matmul, and ten after an edit.

The edit adds 15% to the steps of its loop, and changes no result. Each run is a new process. With `--fla`,
ten more check the unchanged kernels of a `chunk_gla` step.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import harness

RUNS = 10
PROGRAM = """
import torch
import triton
import triton.language as tl

import cachetune

WORK = tl.constexpr(100)


@cachetune.autotune(cachetune.Space(BM=[64, 128], BN=[64, 128], num_stages=[3, 4]), key=["M", "N", "K"])
@triton.jit
def matmul(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    sums = tl.zeros((BM, BN), tl.float32)
    for step in range(K // 64 * WORK // 100):
        depth = step * 64 % K + tl.arange(0, 64)
        left = tl.load(a + rows * K + depth[None, :]) * (step * 64 < K).to(tl.float16)
        sums = tl.dot(left, tl.load(b + columns * K + depth[:, None]), sums)
    tl.store(c + rows * N + columns, sums.to(tl.float16))


if __name__ == "__main__":
    for M, N, K in ((512, 1024, 6400), (4096, 4096, 6400)):
        a, b, c = (torch.randn(*shape, device="cuda").half() for shape in ((M, K), (N, K), (M, N)))
        matmul[lambda config: (M // config["BM"], N // config["BN"])](a, b, c, M, N, K)
        torch.testing.assert_close(c, a @ b.T, rtol=1e-2, atol=0.5)
"""
FLA_PROGRAM = "from benchmarks.fla_operators import make_step\n\nmake_step('gla')()\n"


def one_check(folder: Path) -> dict[str, Any]:
    import torch

    from cachetune.tools.cli.main import main
    from cachetune.tools.tables import checks  # noqa: F401 (imports are outside the clock)

    if (folder / "program.py").read_text() == FLA_PROGRAM:
        import fla.ops.gla  # noqa: F401
    torch.zeros(1, device="cuda")
    harness.await_turn()
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        code = main(["check", str(folder / "work.jsonl"), "--table", str(folder / "table.json"), "--json"])
    return {"code": code, "seconds": time.perf_counter() - started, **json.loads(printed.getvalue())}


def record(folder: Path, program: str) -> None:
    folder.mkdir()
    (folder / "program.py").write_text(program)
    path = os.pathsep.join([os.getcwd(), *filter(None, [os.environ.get("PYTHONPATH")])])
    words = ["run", "--record", str(folder / "work.jsonl"), str(folder / "program.py")]
    harness.command(words, folder, PYTHONPATH=path)
    harness.command(["table", "export", str(folder / "table.json")], folder)


def checks_of(folder: Path) -> dict[str, Any]:
    runs = harness.in_turn(__spec__.name, [(["--child", str(folder)], folder)] * RUNS)
    by_key = list(zip(*(run["keys"] for run in runs), strict=True))
    ratios = [sorted(round(each["us"] / each["table_us"], 3) for each in key) for key in by_key]
    return {
        "passed": sum(run["code"] == 0 for run in runs),
        "failed": sum(run["code"] == 1 for run in runs),
        "median seconds": sorted(run["seconds"] for run in runs)[RUNS // 2],
        "keys": [
            {"table us": key[0]["table_us"], "now over table": [each[0], each[-1]]}
            | {"not ok": [found["status"] for found in key if found["status"] != "ok"]}
            for key, each in zip(by_key, ratios, strict=True)
        ],
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--fla", action="store_true")
    parser.add_argument("--child", type=Path)
    options = parser.parse_args()
    if options.child:
        harness.answer(**one_check(options.child))
        return
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary, "matmul")
        record(folder, PROGRAM)
        figures = {"unchanged": checks_of(folder)}
        (folder / "program.py").write_text(PROGRAM.replace("constexpr(100)", "constexpr(115)"))
        figures["15% more work"] = checks_of(folder)
        if options.fla:
            record(Path(temporary, "fla"), FLA_PROGRAM)
            figures["chunk_gla, unchanged"] = checks_of(Path(temporary, "fla"))
    harness.finish(options.json, figures)


if __name__ == "__main__":
    main()
