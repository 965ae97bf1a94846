"""`cachetune tune`."""

import argparse

from cachetune.core import settings
from cachetune.tools.cli import batch
from cachetune.tools.manifest.workload import Workload

_WORDING = {
    "tuned": "tuned",
    "stored": "already stored",
    "unsearched": "with nothing to search",
    "skipped": "skipped",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    batch.add_arguments(parser)
    meaning = "function(kernel_name, arguments) gives a dict of valid arguments, such as indices"
    parser.add_argument("--inputs", metavar="MODULE:FUNCTION", help=meaning)
    parser.add_argument("--verify", action="store_true", help="reject configs whose outputs differ")


def run(args: argparse.Namespace) -> int:
    workload = Workload(args.manifests, args.vary, exact=args.exact)
    with settings.configure(jobs=args.jobs, verify=args.verify or None):
        from cachetune.tools.manifest import tune
        from cachetune.tools.manifest.replay import Replay, search_folders

        now = settings.current()
    plan = tune.Plan(search_folders(args.manifests, args.path), args.inputs)
    plan.factory()  # a misspelt name fails now, not in each worker
    workload.check_names(Replay(plan.folders))
    with batch.reporting("calls", workload.calls) as report:
        groups = tune.by_key(workload, report)
        if args.ray is None:
            from cachetune.tools.manifest import on_gpus

            tune.tally(on_gpus.tune(groups, plan, now), report)
        else:
            from cachetune.tools.manifest import on_ray

            with on_ray.connect(args.ray, "CPU" if now.backend == "interpreter" else "GPU"):
                tune.tally(on_ray.tune(groups, plan, now), report)
    return batch.finish(args, report, _WORDING)
