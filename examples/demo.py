"""Generate three fused kernels, tune and check them, then run them again in a new process.

python -m examples.demo [--folder DIR]
"""

from __future__ import annotations

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import cachetune
from examples.codegen import fuse


def gated_silu(x, gate, bias):
    shifted = x + bias
    return shifted * torch.sigmoid(shifted) * gate


def weighted_distance(x, y, weight):
    difference = x - y
    return (difference * difference * weight).sum(-1, keepdim=True)


def scaled_softmax(x, y, bias):
    scores = (x + y) * 0.125 + bias
    weights = torch.exp(scores - scores.amax(-1, keepdim=True))
    return weights / weights.sum(-1, keepdim=True)


def run_kernels(folder: Path) -> None:
    on_gpu = torch.cuda.is_available()
    device, rows, columns = ("cuda", 8192, 500) if on_gpu else ("cpu", 24, 100)
    x, y, bias = (torch.randn(shape, device=device) for shape in ((rows, columns), (rows, columns), columns))
    for function in (gated_silu, weighted_distance, scaled_softmax):
        fused = fuse(function, (x, y, bias), folder)
        started = time.perf_counter()
        result = fused(x, y, bias).cpu()
        seconds = time.perf_counter() - started
        torch.testing.assert_close(result, function(x, y, bias).cpu(), rtol=1e-4, atol=1e-3)
        best = fused.kernel.best_config
        blocks = " ".join(f"{name}={value}" for name, value in best.kwargs.items())
        print(
            f"  {function.__name__:<18} {fused.generator:<21} matches torch, first call {seconds:6.3f} s, "
            f"best of {len(fused.kernel.configs)}: {blocks} num_warps={best.num_warps}",
            flush=True,
        )
    stats = cachetune.stats()
    print(
        f"  {stats.searches} searches, {stats.configs_timed} configs timed, {stats.compiles} compiles, "
        f"{stats.store_hits} stored winners used",
        flush=True,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="keep the generated files and the store here")
    parser.add_argument("--warm", action="store_true", help="be the second process: expect a filled folder")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = (options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        cachetune.configure(dir=folder / "store")
        where = torch.cuda.get_device_name() if torch.cuda.is_available() else "Triton's interpreter (no GPU)"
        print(f"{'Second' if options.warm else 'First'} process, on {where}:", flush=True)
        run_kernels(folder)
        if not options.warm:
            again = [sys.executable, "-m", "examples.demo", "--warm", "--folder", str(folder)]
            return subprocess.run(again, cwd=Path(__file__).parents[1], check=False).returncode
    if cachetune.stats().configs_timed or cachetune.stats().compiles:
        print("The second process did not find everything in the store.", file=sys.stderr)
        return 1
    print("Warm start: nothing was compiled or timed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
