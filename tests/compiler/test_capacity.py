"""The default number of workers, on a machine of 256 CPUs whose files are laid out as the kernel's are."""

import os
import subprocess
import sys

import pytest

from cachetune.compiler import capacity

GIB = 2**30
UNLIMITED = 9223372036854771712
LAUNCHERS = ("SLURM_", "LOCAL_WORLD_SIZE", "OMPI_", "MPI_", "TORCHELASTIC_")
JOB = "slurm/uid_1/job_7"
STEP = "system.slice/slurmstepd.scope/job_7/step_0/user"


def torchrun(ranks):
    return {"LOCAL_WORLD_SIZE": str(ranks), "TORCHELASTIC_RUN_ID": "none"}


def srun(tasks, node=0):
    return {"SLURM_STEP_TASKS_PER_NODE": tasks, "SLURM_TASKS_PER_NODE": tasks, "SLURM_NODEID": str(node)}


def room_for(workers):
    return 2 * workers * capacity.WORKER_BYTES


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(LAUNCHERS):
            monkeypatch.delenv(name)


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    """`files` are under /sys/fs/cgroup unless absolute. `cpus` are by process: 0 is this, 10 its parent."""

    def count(groups="", files=None, cpus=None, **variables):
        monkeypatch.setattr(os, "cpu_count", lambda: 256)
        monkeypatch.setattr(os, "getppid", lambda: 10)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range((cpus or {}).get(pid, 256))))
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        for name, content in {"/proc/self/cgroup": groups, **(files or {})}.items():
            path = tmp_path / os.path.join("sys/fs/cgroup", name).lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")
        return capacity.default_jobs(tmp_path)

    return count


def quota(group, cpus):
    return {f"{group}/cpu.cfs_quota_us": cpus * 100000 if cpus else -1, f"{group}/cpu.cfs_period_us": 100000}


LIMITS = {
    "none": ("0::/", {"cpu.max": "max 100000", "memory.max": "max", "cpuset.cpus.effective": ""}, 256),
    "none in v1": (
        "2:cpu:/\n1:memory:/",
        {**quota("cpu", 0), "memory/memory.limit_in_bytes": UNLIMITED},
        256,
    ),
    "a parent's quota": ("0::/a/b", {"a/cpu.max": "350000 100000", "a/b/cpu.max": "max 100000"}, 4),
    "a container": ("0::/", {"memory.max": room_for(5)}, 5),
    "throttled memory": ("0::/a", {"a/memory.max": "max", "a/memory.high": room_for(3)}, 3),
    "a Slurm job in v1": (
        f"4:memory:/{JOB}/step_0/task_0\n1:name=systemd:/system.slice/slurmd.service",
        {
            "memory/memory.limit_in_bytes": UNLIMITED,
            f"memory/{JOB}/memory.limit_in_bytes": 8 * GIB,
            f"memory/{JOB}/step_0/task_0/memory.limit_in_bytes": UNLIMITED,
        },
        6,
    ),
    "joined controllers": ("3:cpu,cpuacct:/a.slice/b:c", quota("cpu,cpuacct/a.slice/b:c", 6), 6),
    "joined in another order, by the link": ("3:cpuacct,cpu:/a", quota("cpu/a", 6), 6),
    "hybrid": ("4:memory:/a\n0::/b", {"memory/a/memory.limit_in_bytes": room_for(7), "unified/b/x": ""}, 7),
    "hybrid, with memory in v2": ("3:cpu:/\n0::/b", {"unified/b/memory.max": room_for(7)}, 7),
    "a container in v1": ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": 8 * GIB}, 6),
    "a group in that": ("4:memory:/docker/abc/app", {"memory/app/memory.limit_in_bytes": 8 * GIB}, 6),
    "a limit above that": (
        "4:memory:/ecs/task/abc",
        {"memory/memory.stat": f"cache 0\nhierarchical_memory_limit {8 * GIB}"},
        6,
    ),
    "another's group": ("4:memory:/a", {"memory/a/x": "", "memory/b/memory.limit_in_bytes": GIB}, 256),
    "no free memory": ("", {"/proc/meminfo": "MemTotal: 99999999 kB\nMemAvailable:    0 kB"}, 1),
}


@pytest.mark.parametrize(("groups", "files", "expected"), LIMITS.values(), ids=LIMITS)
def test_the_tightest_limit_counts(jobs, groups, files, expected):
    assert jobs(groups, files) == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (torchrun(8), 32),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, 64),
        ({"MPI_LOCALNRANKS": "2", "LOCAL_WORLD_SIZE": "0"}, 128),
        (srun("8"), 32),
        (srun("8(x2),4", node=1), 32),
        (srun("8(x2),4", node=2), 64),
        (srun("2,16(x3)", node=3), 16),
        (srun("8", node=5), 256),
        (srun("many"), 256),
        ({**srun("8"), "SLURM_CPUS_ON_NODE": "32"}, 4),
        ({**srun("1(x4)"), **torchrun(8)}, 32),
        ({**srun("2"), **torchrun(4)}, 32),
        ({**srun("8"), "LOCAL_WORLD_SIZE": "8"}, 32),
        ({**srun("1(x2)"), "OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 32),
    ],
    ids=str,
)
def test_ranks_share_the_machine(jobs, variables, expected):
    assert jobs(**variables) == expected


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_TASKS_PER_NODE": "1"}], ids=["sbatch", "srun -n 1"])
def test_a_lone_process_has_the_whole_allocation(jobs, step):
    allocation = {"SLURM_NTASKS_PER_NODE": "8", "SLURM_TASKS_PER_NODE": "8", "SLURM_NODEID": "0"}
    assert jobs("0::/", {"cpuset.cpus.effective": "0-31"}, {0: 32}, **allocation, **step) == 32


@pytest.mark.parametrize("own", [32, 4], ids=["unbound", "bound"])
@pytest.mark.parametrize(
    ("groups", "name"),
    [
        (f"0::/{STEP}/task_3", f"{STEP}/cpuset.cpus.effective"),
        (f"5:cpuset:/{JOB}", f"cpuset/{JOB}/cpuset.effective_cpus"),
    ],
    ids=["v2", "v1"],
)
def test_tasks_share_their_cpuset(jobs, groups, name, own):
    files = {name: "0-15,64,129-143", f"{STEP}/task_3/cgroup.procs": ""}
    assert jobs(groups, files, {0: own}, **srun("8")) == 4


@pytest.mark.parametrize(("launcher", "expected"), [({}, 16), (torchrun(4), 4)])
def test_a_tasks_own_group_is_shared_only_within_the_task(jobs, launcher, expected):
    own = {f"{STEP}/task_1/cpuset.cpus.effective": "16-31", f"{STEP}/task_1/memory.max": room_for(16)}
    files = {f"{STEP}/cpuset.cpus.effective": "0-127", **own}
    assert jobs(f"0::/{STEP}/task_1", files, {0: 16, 10: 16}, **srun("4"), **launcher) == expected


@pytest.mark.parametrize(
    "files", [{"memory.max": room_for(24)}, {"/proc/meminfo": f"MemAvailable: {24 * 600 * 1024} kB"}]
)
def test_ranks_share_memory(jobs, files):
    assert jobs("0::/", files, **torchrun(8)) == 3


@pytest.mark.parametrize(
    ("cpus", "expected"),
    [({0: 32, 10: 32}, 4), ({0: 32}, 32), ({0: 4, 10: 32}, 4), ({0: 32, 10: 1}, 32)],
    ids=["inherited", "each its own", "each a part of the launcher's", "the launcher alone is pinned"],
)
def test_affinity_is_divided_only_if_it_is_shared(jobs, cpus, expected):
    assert jobs(cpus=cpus, **torchrun(8)) == expected


def test_a_script_that_binds_a_rank_is_not_its_launcher(jobs):
    wrapper = {"/proc/10/environ": "LOCAL_WORLD_SIZE=8\0A=b\0", "/proc/10/status": "Pid:\t10\nPPid:\t9"}
    assert jobs(files=wrapper, cpus={0: 8, 10: 8, 9: 64}, **torchrun(8)) == 8


def test_the_launcher_is_found_among_real_processes():
    """The child binds itself to one CPU, and its own child is the rank."""
    cpus = os.sched_getaffinity(0)
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    rank = "from cachetune.compiler import capacity as c; print(len(c._launcher_cpus(c.Path('/'), 'RANKS')))"
    wrapper = (
        f"import os, subprocess, sys; os.sched_setaffinity(0, [{min(cpus)}]);"
        f"subprocess.run([sys.executable, '-c', {rank!r}], check=True)"
    )
    found = subprocess.check_output([sys.executable, "-c", wrapper], env={**os.environ, "RANKS": "2"})
    assert int(found) == len(cpus)
