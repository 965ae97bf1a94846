"""How many compile workers this process may run: its share of each limit that the job is under."""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from cachetune.core import Settings

WORKER_BYTES = 600 * 2**20
"""What a worker with its ptxas is expected to need."""

_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_CONTROLLERS = {"cpu", "cpuset", "memory"}
_MEMORY_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")


class _Ranks(NamedTuple):
    """The job's processes on this machine. Without Slurm they count as one task."""

    tasks: int
    per_task: int
    variable: str
    """The one by which a launcher such as torchrun gave their number, if any did."""

    @property
    def total(self) -> int:
        return self.tasks * self.per_task


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _numbers(*paths: Path) -> list[int]:
    """The files' whole numbers, or none if one says that there is no limit."""
    words = [word for path in paths for word in _text(path).split()]
    return list(map(int, words)) if all(word.isdecimal() and int(word) for word in words) else []


def _field(path: Path, name: str) -> int | None:
    """From a file that has a name and a number on each line."""
    found = re.search(rf"^{name}:?\s+(\d+)", _text(path), re.MULTILINE)
    return int(found[1]) if found else None


def _variable(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def _slurm_tasks() -> int:
    """This node's entry in a list such as `8(x2),4`.

    Only `srun` sets this variable. Slurm's other counts are also set for a batch script, which runs alone.
    """
    node = _variable("SLURM_NODEID")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", os.getenv("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(repeats or 1)
        if node < 0:
            return max(1, int(tasks))
    return 1


def _ranks() -> _Ranks:
    tasks = _slurm_tasks()
    variable = next(filter(_variable, _LOCAL_RANKS), "")
    launched = _variable(variable)
    # Each task has a torchrun of its own. Otherwise the variable counts the same processes as Slurm does.
    per_task = launched if "TORCHELASTIC_RUN_ID" in os.environ else launched // tasks
    return _Ranks(tasks, max(1, per_task), variable)


def _launcher_cpus(root: Path, variable: str) -> set[int]:
    """The affinity of the nearest ancestor that was started without `variable`."""
    pid = os.getppid()
    while f"\0{variable}=" in "\0" + _text(root / f"proc/{pid}/environ"):
        parent = _field(root / f"proc/{pid}/status", "PPid")
        if not parent:
            break
        pid = parent
    try:
        return set(os.sched_getaffinity(pid))
    except OSError:  # it has ended
        return set()


def _own_groups(mount: Path, own: str) -> list[Path]:
    """A container's mount may start part of the way down the path that the kernel gives."""
    names = [name for name in own.split("/") if name not in ("", "..")]
    while names and not os.path.isdir(mount.joinpath(*names)):
        del names[0]
    return [mount.joinpath(*names[:depth]) for depth in range(len(names) + 1)]


def _groups(root: Path) -> set[Path]:
    """This process's control groups in every hierarchy, and those above them. Any may set a limit."""
    top = root / "sys/fs/cgroup"
    groups = {top, *(top / name for name in _CONTROLLERS)}
    for controllers, own in re.findall(r"^\d+:([^:\n]*):(.*)", _text(root / "proc/self/cgroup"), re.M):
        if controllers:  # version 1, where joined controllers have one mount and a link to it for each
            used = _CONTROLLERS.intersection(controllers.split(","))
            mounts = [top / name for name in (controllers, *used)] if used else []
        else:
            mounts = [top, top / "unified"]
        for mount in mounts:
            groups.update(_own_groups(mount, own))
    return groups


def _workers_within(group: Path) -> Iterator[float]:
    quota = _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us")
    if len(quota) == 2:
        yield math.ceil(quota[0] / quota[1])
    cpus = _text(group / "cpuset.cpus.effective") or _text(group / "cpuset.effective_cpus")
    if spans := re.findall(r"(\d+)(?:-(\d+))?", cpus):
        yield sum(int(last or first) - int(first) + 1 for first, last in spans)
    for name in _MEMORY_LIMITS:
        for limit in _numbers(group / name):
            yield limit / 2 / WORKER_BYTES  # the other half is the program's


def _shares(root: Path, ranks: _Ranks) -> Iterator[float]:
    """The workers that each limit allows, divided by the ranks that are under it."""
    own_cpus = set(os.sched_getaffinity(0))
    yield len(own_cpus)
    yield (os.cpu_count() or 1) / ranks.total
    if ranks.per_task > 1:  # ranks inherit their launcher's CPUs, or are each bound to a part of them
        launcher_cpus = _launcher_cpus(root, ranks.variable)
        if own_cpus <= launcher_cpus:
            yield len(launcher_cpus) / ranks.per_task
    if ranks.tasks > 1 and (step_cpus := _variable("SLURM_CPUS_ON_NODE")):
        yield step_cpus / ranks.total

    for group in _groups(root):
        is_tasks_own = any(re.fullmatch(r"task_\d+", name) for name in group.parts)
        sharers = ranks.per_task if is_tasks_own else ranks.total
        yield from (workers / sharers for workers in _workers_within(group))
    # Version 1 also tells of the groups above a container's mount.
    if inherited := _field(root / "sys/fs/cgroup/memory/memory.stat", "hierarchical_memory_limit"):
        yield inherited / 2 / WORKER_BYTES / ranks.total
    if (available_kib := _field(root / "proc/meminfo", "MemAvailable")) is not None:
        yield available_kib * 1024 / WORKER_BYTES / ranks.total


def default_jobs(root: Path = Path("/")) -> int:
    """What CPU affinity, control groups, free memory and the machine's other ranks leave."""
    return max(1, int(min(_shares(root, _ranks()))))


_default_jobs = functools.cache(default_jobs)


def worker_count(settings: Settings) -> int:
    return settings.jobs or _default_jobs()
