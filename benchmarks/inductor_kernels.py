"""The kernels that Inductor generates for ResNet-50 and a transformer block, under three tuners.

Inductor's default choice and its coordinate descent meet cachetune's generators with `max_autotune`.
Inductor's tuning time is that of the descent alone, summed over kernels, which it tunes one after another.
cachetune's is the wall time to decorate, precompile and first call all of them, with its workers' start.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import math
import multiprocessing
import random
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
import triton

import cachetune
from benchmarks import inductor_peer
from benchmarks.inductor_capture import REGIONS, Kernel, capture
from benchmarks.kernel_times import Judge, deviation, label, use_fresh_caches, write_results
from cachetune.decorators.cached_autotune import ConfigLauncher, cached_autotune
from cachetune.heuristics import grid

GENERATORS = ("pointwise", "reduction", "persistent_reduction")
PEER_PROCESSES = 8
TOLERANCE = 0.02  # a few steps of bf16
WIDE_CONFIGS = 48


@dataclasses.dataclass
class Case:
    kernel: Kernel
    peer: inductor_peer.Choices | None = None
    tuner: Any = None
    candidates: list[ConfigLauncher] = dataclasses.field(default_factory=list)
    row: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def numels(self) -> dict[str, int]:
        named = zip(self.tuner.fn.arg_names, self.kernel.arguments, strict=False)
        return {name: value for name, value in named if name.endswith("numel")}

    def with_grid(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        numels = self.numels
        return functools.partial(launch, grid=grid(*(numels.get(f"{axis}numel") for axis in "xyz")))


def spaced(pool: list[int], count: int) -> list[int]:
    count = min(count, len(pool))
    return [pool[(2 * i + 1) * len(pool) // (2 * count)] for i in range(count)]


def positions(total: int, count: int, sample: int) -> list[int]:
    """Evenly spaced among those that earlier samples left, and among the others where too few are left."""
    used: set[int] = set()
    for _ in range(sample + 1):
        chosen = spaced([i for i in range(total) if i not in used], count)
        chosen += spaced(sorted(used), count - len(chosen))
        used.update(chosen)
    return sorted(chosen)


def select(kernels: Iterable[Kernel], count: int, sample: int) -> list[Case]:
    """An evenly spaced sample of the distinct kernels, in order of kind and size. Timings play no part."""
    distinct: dict[str, Kernel] = {}
    for kernel in kernels:
        if kernel.generator in GENERATORS and "RSPLIT_SIZE" not in kernel.source:
            distinct.setdefault(kernel.source.partition(f"def {kernel.name}")[2], kernel)

    def size(kernel: Kernel) -> int:
        return math.prod(value for value in kernel.arguments if isinstance(value, int))

    ordered = sorted(distinct.values(), key=lambda kernel: (kernel.generator, size(kernel)))
    chosen, first = (positions(len(ordered), count, number) for number in (sample, 0))
    print(f"{len(ordered)} distinct kernels, of which {len(chosen)} are measured", flush=True)
    return [Case(ordered[i], row={"in_sample_0": i in first}) for i in chosen]


def attempts(
    cases: Iterable[Case], step: Callable[[Case], None], deadline: float = math.inf
) -> Iterator[Case]:
    """Run `step` on each case that has not failed yet, and yield those that pass."""
    for case in cases:
        if "error" in case.row:
            continue
        try:
            if time.monotonic() > deadline:
                raise TimeoutError("the budget ran out")
            step(case)
        except Exception as error:
            case.row["error"] = traceback.format_exc()
            print(f"FAILED {case.kernel.name}: {error!r:.300}", flush=True)
        else:
            yield case


def in_worker(function: Callable[..., Any], *arguments: Any) -> Any:
    """Some of Inductor's errors cannot be unpickled, which would stop the whole pool."""
    try:
        return function(*arguments)
    except Exception as error:
        raise RuntimeError(repr(error)) from error


def ask_inductor(
    count: int, sample: int, folder: Path, deadline: float, meanwhile: Callable[[], Any]
) -> list[Case]:
    def result(job: Any) -> Any:
        return job.get(max(deadline - time.monotonic(), 0))

    with multiprocessing.get_context("spawn").Pool(PEER_PROCESSES) as pool:
        captures = [pool.apply_async(in_worker, (capture, region)) for region in REGIONS]
        meanwhile()
        kernels = []
        for region, job in zip(REGIONS, captures, strict=True):
            try:
                kernels += result(job)
            except Exception:
                print(f"FAILED to generate {region}:\n{traceback.format_exc()}", flush=True)
        transformer = select((k for k in kernels if k.region == "transformer"), count // 3, sample)
        resnet = select((k for k in kernels if k.region != "transformer"), count - len(transformer), sample)
        cases = [*transformer, *resnet]
        choose = functools.partial(inductor_peer.choose, lock=folder / "gpu.lock")
        # ResNet's reductions come last and take longest, so they start first.
        jobs = {id(case): pool.apply_async(in_worker, (choose, case.kernel)) for case in reversed(cases)}

        def collect(case: Case) -> None:
            case.peer = result(jobs[id(case)])

        list(attempts(cases, collect))
    return cases


def decorate(case: Case, folder: Path) -> None:
    """Import Inductor's source with one change: its decorators are cachetune's."""
    swap = "from cachetune import heuristics as triton_heuristics\n\n@triton_heuristics."
    path = folder / f"{case.kernel.region.replace('.', '_')}_{id(case)}.py"
    path.write_text(case.kernel.source.replace("@triton_heuristics.", swap, 1))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    case.tuner = getattr(module, case.kernel.name)


def load_candidates(case: Case) -> None:
    case.tuner.precompile()
    case.candidates = list(case.tuner.launchers)


def tune(cases: list[Case], folder: Path, deadline: float) -> dict[str, Any]:
    """What it costs cachetune to get from source to a tuned first call, for all the cases."""

    def first_call(case: Case) -> None:
        arguments = case.kernel.random_arguments("cuda")
        torch.cuda.synchronize()
        called = time.perf_counter()
        case.with_grid(case.tuner.run)(*arguments)
        torch.cuda.synchronize()
        case.row["first_call_seconds"] = time.perf_counter() - called
        case.row["deviation"] = worst_deviation(arguments, expected(case))

    started = time.perf_counter()
    with cachetune.configure(max_autotune=True):
        decorated = list(attempts(cases, functools.partial(decorate, folder=folder)))
    cachetune.precompile(case.tuner for case in decorated)
    list(attempts(cases, load_candidates, deadline))
    compiling = time.perf_counter() - started
    timing = sum(case.row["first_call_seconds"] for case in attempts(cases, first_call, deadline))
    stats = cachetune.stats()
    print(f"cachetune compiled in {compiling:.1f} s and searched in {timing:.1f} s: {stats}")
    return {"precompile_seconds": compiling, "first_call_seconds": timing, "stats": dataclasses.asdict(stats)}


def expected(case: Case) -> list[Any]:
    arguments = case.kernel.random_arguments("cuda")
    inductor_peer.launcher(case.kernel, case.peer.default)(*arguments)
    return arguments


def worst_deviation(results: list[Any], expected: list[Any]) -> float:
    pairs = zip(results, expected, strict=True)
    return max(deviation(result, wanted) for result, wanted in pairs if isinstance(result, torch.Tensor))


def measure(case: Case, judge: Judge, candidates: list[ConfigLauncher]) -> dict[str, Any]:
    """Time the three choices, and each candidate that runs and gives Inductor's result."""
    launchers = {
        "default": inductor_peer.launcher(case.kernel, case.peer.default),
        "descent": inductor_peer.launcher(case.kernel, case.peer.descent),
        "cachetune": case.with_grid(case.tuner.run),
    }
    wanted, rejected = expected(case), {}
    for candidate in candidates:
        config, launch = candidate.config, case.with_grid(candidate)
        arguments = case.kernel.random_arguments("cuda")
        try:
            launch(*arguments)
        except cachetune.CachetuneError as error:
            rejected[label(config)] = str(error)
            continue
        if (off := worst_deviation(arguments, wanted)) > TOLERANCE:
            rejected[label(config)] = f"WRONG by {off:.3g}"
        else:
            launchers[label(config)] = launch
    arguments = case.kernel.random_arguments("cuda")
    times = judge.microseconds({name: functools.partial(run, *arguments) for name, run in launchers.items()})
    choices = {name: times.pop(name) for name in ("default", "descent", "cachetune")}
    return {"us": choices, "candidates_us": times, "rejected": rejected}


def compare(case: Case, judge: Judge) -> None:
    kernel, peer, row = case.kernel, case.peer, case.row
    row["us"] = measure(case, judge, [])["us"]
    picks = {"default": peer.default, "descent": peer.descent, "cachetune": case.tuner.best_config}
    row |= {"picks": {name: label(config) for name, config in picks.items()}, "numels": case.numels}
    row |= {name: getattr(peer, name) for name in ("default_seconds", "descent_seconds", "descent_configs")}
    shapes = [tuple(sorted(config.kwargs.items())) for config in case.tuner.configs]
    row |= {"candidates": len(shapes), "block_shapes": len(set(shapes))}
    times = " ".join(f"{us:8.2f}" for us in row["us"].values())
    verdict = "ok" if is_right(row) else "WRONG"
    print(
        f"{kernel.generator[:10]:<10} {kernel.size_hints:<36} {times}  {verdict}  {row['picks']['cachetune']}"
    )


def is_right(row: dict[str, Any]) -> bool:
    reasons = row.get("offered", {}).get("rejected", {}).values()
    return row["deviation"] <= TOLERANCE and not any(reason.startswith("WRONG") for reason in reasons)


def survey(case: Case, judge: Judge) -> None:
    """Check and time every candidate that the generator offered."""
    case.row["offered"] = offered = measure(case, judge, case.candidates)
    for config, reason in offered["rejected"].items():
        print(f"{case.kernel.name} with {config}: {reason:.200}")


def wider_configs(case: Case) -> list[triton.Config]:
    """A seeded sample of every plausible config that the generators do not offer."""
    names = list(case.tuner.best_config.kwargs)
    sizes = {f"{name.removesuffix('numel').upper()}BLOCK": size for name, size in case.numels.items()}
    limits = {"XBLOCK": 4096, "YBLOCK": 1024, "ZBLOCK": 1024}
    tops = [min(triton.next_power_of_2(sizes[name]), limits.get(name, 8192)) for name in names]
    fixed = math.prod(triton.next_power_of_2(size) for name, size in sizes.items() if name not in names)
    least = min(max(math.prod(sizes.values()) // 4096, 1), 256)
    configs = []
    for blocks in itertools.product(*([1 << i for i in range(top.bit_length())] for top in tops)):
        kwargs, area = dict(zip(names, blocks, strict=True)), math.prod(blocks) * fixed
        if least <= area <= 16384 and sizes.get("YBLOCK", 1) <= 65535 * kwargs.get("YBLOCK", 1):
            useful = [warps for warps in (1, 2, 4, 8, 16, 32) if warps <= max(area // 32, 1) <= 32 * warps]
            configs += [triton.Config(kwargs, num_warps=warps, num_stages=1) for warps in useful]
    offered = set(map(label, case.tuner.configs))
    new = [config for config in configs if label(config) not in offered]
    return random.Random(0).sample(new, min(len(new), WIDE_CONFIGS))


def widen(case: Case, judge: Judge) -> None:
    if configs := wider_configs(case):
        tuner = cached_autotune(configs, case.tuner.meta)(case.tuner.fn)
        tuner.precompile()
        case.row["wide"] = wide = measure(case, judge, tuner.launchers)
        best = min(wide["candidates_us"].items(), key=lambda item: item[1], default=None)
        print(f"{case.kernel.size_hints:<36} cachetune {wide['us']['cachetune']:.2f}, wider {best}")


def summarise(cases: list[Case], tuning: dict[str, Any]) -> dict[str, Any]:
    seconds = tuning["precompile_seconds"] + tuning["first_call_seconds"]
    rows = [case.row for case in cases if "us" in case.row]
    descent_seconds = sum(row["descent_seconds"] for row in rows)
    return {
        "kernels": len(rows),
        "regions": len({case.kernel.region for case in cases if "us" in case.row}),
        **{name: sum(row[name] for row in rows) for name in ("in_sample_0", "candidates", "block_shapes")},
        "failed": sum("error" in case.row for case in cases),
        "with_every_candidate_checked": sum("offered" in row for row in rows),
        "wrong": sum(not is_right(row) for row in rows),
        "speedup_over_default": geometric_mean(row["us"]["default"] / row["us"]["cachetune"] for row in rows),
        "time_over_descent": geometric_mean(row["us"]["cachetune"] / row["us"]["descent"] for row in rows),
        "tuning_seconds": seconds,
        "descent_seconds": descent_seconds,
        "tuning_time_over_descent": seconds / descent_seconds,
    }


def describe(case: Case) -> dict[str, Any]:
    facts = {
        name: getattr(case.kernel, name) for name in ("region", "name", "generator", "size_hints", "source")
    }
    return facts | case.row


def run(options: argparse.Namespace, folder: Path) -> bool:
    started = time.monotonic()
    deadline = started + options.budget
    use_fresh_caches(folder)
    judge = Judge()
    start_profiler = functools.partial(judge.microseconds, {"warm-up": torch.ones(8, device="cuda").neg_})
    peer_deadline = started + 0.65 * options.budget
    cases = ask_inductor(options.kernels, options.sample, folder, peer_deadline, start_profiler)
    print(f"Inductor has generated and tuned after {time.monotonic() - started:.0f} s", flush=True)
    tuning = tune(cases, folder, deadline)
    print(f"{'microseconds':<47} {'default':>8} {'descent':>8} cachetune")
    measured = list(attempts(cases, functools.partial(compare, judge=judge), deadline))
    random.Random(0).shuffle(measured)  # so that a budget that runs out leaves some of every kind

    def save() -> dict[str, Any]:
        summary = summarise(cases, tuning) if measured else {}
        rows = list(map(describe, cases))
        write_results(
            options.json, judge, sample=options.sample, summary=summary, tuning=tuning, kernels=rows
        )
        return summary

    save()
    for step in itertools.compress((survey, widen), (not options.no_survey, options.wide)):
        print(f"{time.monotonic() - started:.0f} s: {step.__name__}")
        in_time = itertools.takewhile(lambda _: time.monotonic() < deadline, measured)
        for _ in attempts(in_time, functools.partial(step, judge=judge)):
            save()
    summary = save()
    print(*(f"{name}: {value:.4g}" for name, value in summary.items()), sep="\n")
    return bool(measured) and not summary["wrong"] and not summary["failed"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--json", type=Path, help="write every kernel's source and timings here")
    parser.add_argument("--budget", type=float, default=300, help="start nothing new after this many seconds")
    parser.add_argument("--kernels", type=int, default=30, help="how many of the kernels to measure")
    parser.add_argument(
        "--sample", type=int, default=1, help="which kernels: the candidate lists were designed on sample 0"
    )
    parser.add_argument("--no-survey", action="store_true", help="do not check and time every candidate")
    parser.add_argument(
        "--wide", action="store_true", help="spend what is left of the budget on other configs"
    )
    options = parser.parse_args()
    if options.sample < 0:
        parser.error(f"--sample must be 0 or more, not {options.sample}")
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        return 0 if run(options, Path(folder)) else 1


if __name__ == "__main__":
    sys.exit(main())
