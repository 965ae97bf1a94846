"""A program that never compiles: a small Llama's training step on Liger's kernels, and fla's `chunk_gla`.

Both are recorded at 512 tokens, precompiled with no GPU visible, tuned and exported. A new process in
`sealed` mode, with nothing but the bundle, then runs both at 500 tokens. It must compile no kernel, and
its outputs and gradients must be those of stock Triton, which is given the same winners.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import harness

RECORDED, RUN = 512, 500
VARIED = ("sl", "n_rows", "rows_per_program", "n_non_ignore", "sum_non_ignore_weight")
"""The integers of Liger's kernels that follow the sequence length. fla's are in `do_not_specialize`."""
LAYERS, WIDTH, HEADS, KEY_HEADS, HEAD, INNER, VOCABULARY = 4, 512, 8, 4, 64, 1408, 4096
DEVICE = "cuda"


def random(*shape: int, scale: float = 1.0, mean: float = 0.0) -> Any:
    import torch

    return (torch.randn(shape) * scale + mean).to(DEVICE, torch.bfloat16).requires_grad_()


def attention(x: Any, layer: dict[str, Any], cos: Any, sin: Any) -> Any:
    """Spelt out, because the gradients of torch's fused attention differ from run to run."""
    import torch
    from liger_kernel.ops.rope import LigerRopeFunction

    q, k, v = ((x @ layer[name]).unflatten(-1, (-1, HEAD)).transpose(1, 2) for name in "qkv")
    q, k = LigerRopeFunction.apply(q, k, cos, sin)
    k, v = (each.repeat_interleave(HEADS // KEY_HEADS, dim=1) for each in (k, v))
    scores = q @ k.mT / HEAD**0.5
    weights = (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)
    return (weights @ v).transpose(1, 2).flatten(2) @ layer["o"]


def llama(length: int) -> list[Any]:
    import torch
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    shapes = {"q": (WIDTH, WIDTH), "k": (WIDTH, KEY_HEADS * HEAD), "v": (WIDTH, KEY_HEADS * HEAD)}
    shapes |= {"o": (WIDTH, WIDTH), "gate": (WIDTH, INNER), "up": (WIDTH, INNER), "down": (INNER, WIDTH)}
    layers = [{name: random(*shape, scale=0.03) for name, shape in shapes.items()} for _ in range(LAYERS)]
    gains = [random(WIDTH, scale=0.1, mean=1) for _ in range(2 * LAYERS + 1)]
    embedding, head = random(VOCABULARY, WIDTH), random(VOCABULARY, WIDTH, scale=0.03)
    parameters = [embedding, head, *gains, *(weight for layer in layers for weight in layer.values())]
    tokens = torch.randperm(VOCABULARY)[: length + 1].to(DEVICE)
    angles = torch.outer(torch.arange(length), 10000 ** -(torch.arange(0, HEAD, 2) / HEAD)).repeat(1, 1, 2)
    cos, sin = (each.to(DEVICE, torch.bfloat16) for each in (angles.cos(), angles.sin()))

    def norm(x: Any, number: int) -> Any:
        return LigerRMSNormFunction.apply(x, gains[number], 1e-6)

    x = embedding[tokens[None, :-1]]
    for number, layer in enumerate(layers):
        x = x + attention(norm(x, 2 * number), layer, cos, sin)
        normed = norm(x, 2 * number + 1)
        x = x + LigerSiLUMulFunction.apply(normed @ layer["gate"], normed @ layer["up"]) @ layer["down"]
    hidden = norm(x, -1)[0]
    loss = LigerFusedLinearCrossEntropyFunction.apply(hidden, head, tokens[1:].clone())[0]
    loss.backward()
    torch.optim.SGD(parameters, lr=0.01).step()
    return [loss, hidden, *(parameter.grad for parameter in parameters)]


def fla(length: int) -> list[Any]:
    import torch
    from fla.ops.gla import chunk_gla

    q, k, v, g, upstream = (random(1, length, 4, 128) for _ in range(5))
    inputs = [q, k, v, torch.nn.functional.logsigmoid(g)]
    output = chunk_gla(*inputs)[0]
    return [output, *torch.autograd.grad(output, inputs, upstream.detach())]


STEPS = {"llama": llama, "fla": fla}


def tuners() -> dict[str, Any]:
    import fla.ops.gla  # noqa: F401
    from triton.runtime.autotuner import Autotuner

    found = [each for each in gc.get_objects() if issubclass(type(each), Autotuner)]
    return {f"{each.base_fn.__module__}.{each.base_fn.__qualname__}": each for each in found}


def save_winners(path: Path) -> None:
    winners = [
        [name, key, tuner.configs.index(config)]
        for name, tuner in tuners().items()
        for key, config in tuner.cache.items()
    ]
    path.write_text(json.dumps(winners))


def pin_winners(path: Path) -> None:
    """Stock's own searches would take minutes, and another config may round differently."""
    by_name = tuners()
    for name, key, place in json.loads(path.read_text()):
        by_name[name].cache[tuple(key)] = by_name[name].configs[place]


def run_steps(names: list[str], length: int, folder: Path, winners: Path | None) -> None:
    """It knows nothing of cachetune but for its counters, as `cachetune run` does the rest."""
    import torch

    import cachetune

    if winners is not None:
        pin_winners(winners)
    figures = {}
    for name in names:
        torch.manual_seed(0)
        started = time.perf_counter()
        results = [each.detach().cpu() for each in STEPS[name](length)]
        figures[f"{name} seconds, with imports"] = time.perf_counter() - started
        figures[f"C compiles up to {name}"] = c_compiles(folder)
        torch.save(results, folder / f"{name}.pt")
    if "fla" in names:
        save_winners(folder / "winners.json")
    harness.answer(**figures, stats=vars(cachetune.stats()))


def watched_c_compiler(folder: Path) -> str:
    """A program for `CC` that notes the source file of each call."""
    real = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang") or "cc"
    program, notes = folder / "cc", shlex.quote(str(folder / "cc.log"))
    program.write_text(f'#!/bin/sh\nbasename -- "$1" >> {notes}\nexec {shlex.quote(real)} "$@"\n')
    program.chmod(0o700)
    return str(program)


def c_compiles(folder: Path) -> list[str]:
    notes = folder / "cc.log"
    return notes.read_text().split() if notes.exists() else []


def step_arguments(names: list[str], length: int, folder: Path) -> list[str]:
    """What follows `-m`."""
    folder.mkdir(exist_ok=True)
    return [__spec__.name, "--child", *names, "--length", str(length), "--results", str(folder)]


@contextlib.contextmanager
def running(arguments: list[str], caches: Path) -> Iterator[None]:
    """`python -m` in the background. The block's end waits for it, or ends it after an error."""
    environment = {**os.environ, **harness.cache_variables(caches)}
    command = [sys.executable, "-m", *arguments]
    with subprocess.Popen(command, env=environment) as child:
        try:
            yield
            if child.wait():
                raise subprocess.CalledProcessError(child.returncode, command)
        finally:
            child.kill()


def record(manifest: Path, folder: Path) -> None:
    """On caches of its own, so that what it compiles is no help to the later stages."""
    command = ["cachetune", "run", "--record", str(manifest), "--record-contents", "--mode", "frozen", "-m"]
    with contextlib.ExitStack() as children:
        for name in ("llama", "fla"):
            children.enter_context(running([*command, *step_arguments([name], RECORDED, folder)], folder))


def precompile(manifest: Path, folder: Path) -> None:
    import torch

    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    command = ["precompile", str(manifest), "--target", target]
    harness.command([*command, *(f"--vary={name}" for name in VARIED)], folder, CUDA_VISIBLE_DEVICES="")


def tune(manifest: Path, folder: Path) -> None:
    """Noisy times give provisional winners, which a second run settles."""
    try:
        harness.command(["tune", str(manifest)], folder)
    except subprocess.CalledProcessError:
        with contextlib.suppress(subprocess.CalledProcessError):  # the sealed run misses what is left out
            harness.command(["tune", str(manifest)], folder)


def run_stock(winners: Path, folder: Path) -> None:
    with contextlib.ExitStack() as children:
        children.enter_context(running(step_arguments(["llama"], RUN, folder), folder))
        children.enter_context(
            running([*step_arguments(["fla"], RUN, folder), "--winners", str(winners)], folder)
        )


def run_sealed(bundle: Path, folder: Path) -> dict[str, Any]:
    arguments = ["run", "--mode", "sealed", "-m", *step_arguments(["llama", "fla"], RUN, folder)]
    variables = {"CACHETUNE_MOUNTS": str(bundle), "CACHETUNE_PRELOAD": "1", "CC": watched_c_compiler(folder)}
    figures = harness.in_child("cachetune", arguments, folder, **variables)
    stats = figures["stats"]
    if any(stats[name] for name in ("compiles", "jit_compiles", "searches", "stand_ins")):
        raise AssertionError(f"the sealed process did more than launch: {stats}")
    if not (stats["jit_launches"] and stats["store_hits"]):
        raise AssertionError(f"the sealed process's kernels did not go through cachetune: {stats}")
    cache = Path(harness.cache_variables(folder)["TRITON_CACHE_DIR"])
    files = sorted(path.name for path in cache.rglob("*") if path.is_file())
    if any(name.endswith((".ttir", ".cubin")) for name in files):
        raise AssertionError(f"Triton compiled a kernel: {files}")
    return {**figures, "files in Triton's cache": files}


def compare(ours: Path, theirs: Path) -> dict[str, Any]:
    import torch

    pairs = list(zip(torch.load(ours), torch.load(theirs), strict=True))
    errors = [((a.float() - b.float()).norm() / b.float().norm()).item() for a, b in pairs]
    if not all(error < 0.01 for error in errors):
        raise AssertionError(f"the results of {ours.stem} are off by {errors}")
    return {"tensors": len(pairs), "identical": sum(a.equal(b) for a, b in pairs), "worst error": max(errors)}


def measure(work: Path) -> dict[str, Any]:
    manifest, bundle = work / "work.jsonl", work / "warm.zip"
    built, sealed, stock = work / "built", work / "sealed", work / "stock"
    figures: dict[str, Any] = {}

    @contextlib.contextmanager
    def stage(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        figures[f"{name} seconds"] = time.perf_counter() - started
        print(figures, flush=True)

    with stage("record"):
        record(manifest, work / "recorded")
    with stage("precompile"):
        precompile(manifest, built)
    with stage("tune"):
        tune(manifest, built)
    with stage("export"):
        harness.command(["export", str(bundle), "--winners-only"], built)
    figures["bundle bytes"] = bundle.stat().st_size
    with stage("sealed process"):
        figures["sealed"] = run_sealed(bundle, sealed)
    with stage("stock"):
        run_stock(sealed / "winners.json", stock)
    for name in STEPS:
        figures[f"{name} against stock"] = compare(sealed / f"{name}.pt", stock / f"{name}.pt")
    return figures


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--keep", type=Path, help="work in this new folder, and leave it for inspection")
    parser.add_argument("--child", nargs="+", choices=STEPS)
    parser.add_argument("--length", type=int)
    parser.add_argument("--results", type=Path)
    parser.add_argument("--winners", type=Path)
    options = parser.parse_args()
    if options.child:
        return run_steps(options.child, options.length, options.results, options.winners)
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.keep or Path(temporary, "work")).absolute()
        work.mkdir(parents=True)
        figures = measure(work)
    harness.finish(options.json, figures)


if __name__ == "__main__":
    main()
