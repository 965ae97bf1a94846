"""How many compile workers this process may run."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

from cachetune.core import Settings

WORKER_BYTES = 600 * 2**20
"""What a worker with its ptxas is expected to need."""

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_NTASKS_PER_NODE")


def _numbers(*paths: Path) -> list[int]:
    """The files' whole numbers, or none if one is missing or says that there is no limit."""
    try:
        numbers = [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def _groups(root: Path) -> Iterator[Path]:
    """This process's control group and those above it, any of which may set a limit."""
    top = root / "sys/fs/cgroup"
    yield top
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            if line.startswith("0::/"):
                own = Path(line.removeprefix("0::/"))
                yield from (top / group for group in (own, *own.parents))


def _limits(root: Path) -> Iterator[float]:
    for group in _groups(root):
        old_quota = (group / "cpu/cpu.cfs_quota_us", group / "cpu/cpu.cfs_period_us")
        quota = _numbers(group / "cpu.max") or _numbers(*old_quota)
        if len(quota) == 2:
            yield math.ceil(quota[0] / quota[1])
        for limit in _numbers(group / "memory.max") or _numbers(group / "memory/memory.limit_in_bytes"):
            yield limit / 2 / WORKER_BYTES  # the other half is the program's
    with contextlib.suppress(OSError):
        for line in (root / "proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                yield int(line.split()[1]) * 1024 / WORKER_BYTES


def default_jobs(root: Path = Path("/")) -> int:
    """What CPU affinity, the control group, free memory and the machine's other ranks leave."""
    ranks = [int(os.environ[name]) for name in _LOCAL_RANKS if os.environ.get(name, "").isdecimal()]
    share = min([os.cpu_count() or 1, *_limits(root)]) / max([1, *ranks[:1]])
    return max(1, min(len(os.sched_getaffinity(0)), int(share)))


_default_jobs = functools.cache(default_jobs)


def worker_count(settings: Settings) -> int:
    return settings.jobs or _default_jobs()
