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
    parser.epilog = (
        "It searches the configs that the kernel has on this machine. Where the grid is a function, they "
        "must be among the recorded ones. Recorded addresses mean nothing in another process, so give those "
        "through --inputs. Without a GPU it searches in the interpreter, whose winners serve no GPU. "
        "--force also accepts kernels that have been edited."
    )
    batch.add_arguments(parser)
    batch.add_inputs(parser)
    parser.add_argument("--verify", action="store_true", help="reject configs whose outputs differ")
    parser.add_argument("--force", action="store_true", help="search again what a store or a table has")


def run(args: argparse.Namespace) -> int:
    workload = Workload(args.manifests, args.vary, exact=args.exact)
    with settings.configure(jobs=args.jobs, verify=args.verify or None):
        from cachetune.tools.manifest import calls, tune
        from cachetune.tools.manifest.replay import Replay, search_folders

        now = settings.current()
    plan = tune.Plan(search_folders(args.manifests, args.path), args.inputs, args.force)
    calls.factory(plan.folders, plan.inputs)  # a misspelt name fails now, not in each worker
    workload.check_names(Replay(plan.folders))
    with batch.reporting("calls", workload.calls) as report:
        groups = tune.by_key(workload, report)
        if args.ray is None:
            from cachetune.tools.manifest import on_gpus

            tune.tally(on_gpus.spread(groups, plan, now, on_gpus.visible(now)), report)
        else:
            from cachetune.tools.manifest import on_ray

            with on_ray.connect(args.ray, on_ray.resource_for(now)):
                tune.tally(on_ray.spread(groups, plan, now), report)
    return batch.finish(args, report, _WORDING)
