"""`cachetune precompile`."""

import argparse
import contextlib

from cachetune.core import Target, devices, settings
from cachetune.tools.cli import batch
from cachetune.tools.manifest.workload import Workload

_WORDING = {
    "compiled": "compiled",
    "stored": "already stored",
    "too_large": "over the target's shared memory",
    "failed": "failed",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    batch.add_arguments(parser)
    meaning = "such as sm_90 or gfx942; may be repeated (default: this machine's GPUs)"
    parser.add_argument("--target", action="append", default=[], help=meaning)


def _local_targets() -> list[Target]:
    import torch

    if not torch.cuda.is_available():
        raise ValueError("there is no GPU here, so name one with --target, such as --target sm_90")
    return [devices.current_facts(index).target for index in range(torch.cuda.device_count())]


def run(args: argparse.Namespace) -> int:
    workload = Workload(args.manifests, args.vary, exact=args.exact)
    targets = list(dict.fromkeys(list(map(devices.parse_target, args.target)) or _local_targets()))
    with contextlib.ExitStack() as stack:
        stack.enter_context(settings.configure(jobs=args.jobs))
        from cachetune.tools.manifest.precompile import Builder, LocalBuilder, precompile
        from cachetune.tools.manifest.replay import Replay, search_folders

        now, folders = settings.current(), search_folders(args.manifests, args.path)
        replay = Replay(folders)
        workload.check_names(replay)
        builder: Builder = LocalBuilder(now)
        if args.ray is not None:
            from cachetune.tools.manifest import on_ray

            stack.enter_context(on_ray.connect(args.ray, "CPU"))
            builder = on_ray.RayBuilder(folders, now)
        report = stack.enter_context(batch.reporting("configs", workload.configs * len(targets)))
        precompile(workload, targets, replay, builder, now, report)
    return batch.finish(args, report, _WORDING)
