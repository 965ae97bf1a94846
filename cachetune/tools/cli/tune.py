"""`cachetune tune`."""

import argparse

from cachetune.core import settings
from cachetune.tools.cli import batch

_WORDING = {"tuned": "tuned", "stored": "already stored", "skipped": "skipped"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    batch.add_arguments(parser)
    meaning = "function(kernel_name, arguments) gives a dict of valid arguments, such as indices"
    parser.add_argument("--inputs", metavar="MODULE:FUNCTION", help=meaning)
    parser.add_argument("--verify", action="store_true", help="reject configs whose outputs differ")


def run(args: argparse.Namespace) -> int:
    calls = batch.total(args, lambda line: 1)
    with settings.configure(jobs=args.jobs, verify=args.verify or None):
        from cachetune.tools.manifest import tune
        from cachetune.tools.manifest.replay import search_folders

        now = settings.current()
    plan = tune.Plan(search_folders(args.manifests, args.path), args.inputs)
    plan.factory()  # a misspelt name fails now, not in each worker
    with batch.reporting("calls", calls) as report:
        groups = tune.by_key(batch.lines(args), report)
        if args.ray is None:
            from cachetune.tools.manifest import on_gpus

            tune.tally(on_gpus.tune(groups, plan, now), report)
        else:
            from cachetune.tools.manifest import on_ray

            with on_ray.connect(args.ray, "CPU" if now.backend == "interpreter" else "GPU"):
                tune.tally(on_ray.tune(groups, plan, now), report)
    return batch.finish(args, report, _WORDING)
