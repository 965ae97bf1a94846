"""`cachetune precompile`."""

import argparse
import contextlib
import dataclasses
import os
import sys
from collections.abc import Sequence

from cachetune.core import Target, devices, settings
from cachetune.tools.cli import batch, output
from cachetune.tools.manifest.report import Report
from cachetune.tools.manifest.workload import Workload

_WORDING = {
    "compiled": "compiled",
    "stored": "already stored",
    "too_large": "over the target's shared memory",
    "failed": "failed",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each config also gets a general binary, which assumes nothing about the integers that differ "
        "between a kernel's recorded calls. Both parts of --vary are shell patterns, but no wildcard fits a "
        "pointer, and an integer in a tuner's key is left open only if it has buckets. --vary and --ray are "
        "for manifests only. A generated file that mentions Triton or cachetune is run statement by "
        "statement, and not as __main__; what fails is named with its line, and the rest goes on."
    )
    batch.add_arguments(parser, ", or a generated .py file or a folder of them")
    meaning = "such as sm_90 or gfx942; may be repeated (default: this machine's GPUs)"
    parser.add_argument("--target", action="append", default=[], help=meaning)


def _local_targets() -> list[Target]:
    import torch

    if not torch.cuda.is_available():
        raise ValueError("there is no GPU here, so name one with --target, such as --target sm_90")
    return [devices.current_facts(index).target for index in range(torch.cuda.device_count())]


def _compile_calls(
    args: argparse.Namespace, manifests: Sequence[str], workload: Workload, targets: Sequence[Target]
) -> Report:
    from cachetune.tools.manifest.precompile import Builder, LocalBuilder, precompile
    from cachetune.tools.manifest.replay import Replay, search_folders

    now, folders = settings.current(), search_folders(manifests, args.path)
    replay = Replay(folders)
    workload.check_names(replay)
    builder: Builder = LocalBuilder(now)
    with contextlib.ExitStack() as stack:
        if args.ray is not None:
            from cachetune.tools.manifest import on_ray

            stack.enter_context(on_ray.connect(args.ray, "CPU"))
            builder = on_ray.RayBuilder(folders, now)
        report = stack.enter_context(batch.reporting("configs", workload.configs * len(targets)))
        precompile(workload, targets, replay, builder, now, report)
    return report


def _compile_files(paths: Sequence[str], folders: Sequence[str], targets: Sequence[Target]) -> Report:
    from cachetune.tools.generated.lowering import Lowering
    from cachetune.tools.generated.precompile import compile_jobs, jobs_in

    now = dataclasses.replace(settings.current(), mode="tune")
    sys.path += map(os.path.abspath, [*folders, "."])
    jobs = jobs_in(paths, now)
    with batch.reporting("kernels or files", len(jobs)) as report:
        compile_jobs(jobs, Lowering(targets, now), report)
    return report


def run(args: argparse.Namespace) -> int:
    generated = [path for path in args.manifests if os.path.isdir(path) or path.endswith(".py")]
    manifests = [path for path in args.manifests if path not in generated]
    if generated and (args.ray is not None or (args.vary and not manifests)):
        raise ValueError(f"--ray and --vary are for manifests, and {generated[0]} is generated code")
    workload = Workload(manifests, args.vary, exact=args.exact)
    targets = list(dict.fromkeys(list(map(devices.parse_target, args.target)) or _local_targets()))
    report = Report(warn=output.warn)
    with settings.configure(jobs=args.jobs):
        if generated:
            report.add(_compile_files(generated, args.path, targets))
        if manifests:
            report.add(_compile_calls(args, manifests, workload, targets))
    return batch.finish(args, report, _WORDING)
