"""Generate three fused kernels, compile them together, tune and check them. Then ship them to a new process.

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
from examples.codegen import Fused, fuse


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


FUNCTIONS = (gated_silu, weighted_distance, scaled_softmax)


def make_inputs() -> list[torch.Tensor]:
    device, rows, columns = ("cuda", 8192, 500) if torch.cuda.is_available() else ("cpu", 24, 100)
    return [torch.randn(shape, device=device) for shape in ((rows, columns), (rows, columns), columns)]


def run_kernels(generated: list[Fused], inputs: list[torch.Tensor]) -> None:
    for function, fused in zip(FUNCTIONS, generated, strict=True):
        started = time.perf_counter()
        result = fused(*inputs).cpu()
        seconds = time.perf_counter() - started
        torch.testing.assert_close(result, function(*inputs).cpu(), rtol=1e-4, atol=1e-3)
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


def command(*arguments: str | Path, folder: Path) -> None:
    words = [*map(str, arguments), "--dir", "store"]
    print(f"$ cachetune {' '.join(words)}", flush=True)
    subprocess.run([sys.executable, "-m", "cachetune", *words], cwd=folder, check=True)


def tune_and_ship(generated: list[Fused], inputs: list[torch.Tensor], folder: Path) -> None:
    done = cachetune.precompile([fused.kernel for fused in generated], None if inputs[0].is_cuda else "sm_90")
    print(f"  precompiled {done.kernels} kernels together: {done.compiled} new binaries", flush=True)
    with cachetune.record(folder / "calls.jsonl"):
        run_kernels(generated, inputs)
    print("For another GPU, from the generated files or from the recorded calls:")
    command("precompile", "generated", "--target", "sm_80", folder=folder)
    command("precompile", "calls.jsonl", "--target", "sm_80", folder=folder)
    command("export", "kernels.zip", folder=folder)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help="keep the generated files and the store here")
    parser.add_argument("--warm", action="store_true", help="be the second process: expect a filled folder")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = (options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        (folder / "generated").mkdir(parents=True, exist_ok=True)
        cachetune.configure(dir=folder / ("second-store" if options.warm else "store"))
        where = torch.cuda.get_device_name() if torch.cuda.is_available() else "Triton's interpreter (no GPU)"
        print(f"{'Second' if options.warm else 'First'} process, on {where}:", flush=True)
        inputs = make_inputs()
        generated = [fuse(function, inputs, folder / "generated") for function in FUNCTIONS]
        if not options.warm:
            tune_and_ship(generated, inputs, folder)
            again = [sys.executable, "-m", "examples.demo", "--warm", "--folder", str(folder)]
            return subprocess.run(again, cwd=Path(__file__).parents[1], check=False).returncode
        cachetune.configure(mounts=[folder / "kernels.zip"], mode="sealed")
        run_kernels(generated, inputs)
    print("Warm start from the bundle alone: nothing was compiled or timed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
