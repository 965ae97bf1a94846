"""A crash that the caller's data caused never settles on a config, and a faulty config stays out."""

import json

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune.runner import extents
from cachetune.runner.isolated import sandbox
from cachetune.runtime.call import Call
from cachetune.tuning import carry_over, lookup
from tests.runner.kernels import blocks, grid, prefers, tuned
from tests.watching import failures, stored

N = 128
WILD = 2**40
ILLEGAL = "CUDA error: an illegal memory access was encountered"


@triton.jit
def take(x, index, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + tl.load(index + at, at < n), at < n), at < n)


def call(first_index=None, configs=None, n=N):
    """The block that a new tuner chooses, on fresh random data."""
    index = torch.randint(N, (n,))
    if first_index is not None:
        index[0] = first_index
    tuner = tuned(take, configs)
    tuner[grid](torch.randn(N), index, torch.zeros(n), n)
    return tuner.best_config.kwargs["BLOCK"]


@pytest.fixture
def crashing(simulated):
    """The blocks that crash, on a GPU that cannot be isolated. The block 32 is the fastest."""
    found = set()

    def settle(timeout):
        if simulated.launched[-1]["BLOCK"] in found:
            raise RuntimeError(ILLEGAL)
        return True

    simulated.settle, simulated.executes, simulated.cost = settle, False, prefers(32)
    return found


def crash(backend, *args):
    with pytest.raises(cachetune.CachetuneError, match="took the GPU down"):
        call(*args)
    backend.stuck = False


@pytest.mark.parametrize("index", [WILD, -WILD, N, -1])
@pytest.mark.parametrize("crashes", [1, 2, 3, 4])
def test_without_isolation_a_mended_index_clears_the_configs(simulated, crashing, restart, index, crashes):
    crashing.update((32, 64, 128))
    for _ in range(crashes):
        crash(simulated, index)
        restart()
    crashing.clear()
    assert call() == 32 and not failures() and not stored()[0].provisional and not stored("incidents")


def test_a_winner_that_was_found_on_bad_data_gives_way(simulated, crashing, restart, counted):
    crashing.add(32)
    crash(simulated, WILD)
    for _ in range(5):
        restart()
        assert call(WILD) != 32
    assert counted.searches == 1
    crashing.clear()
    restart()
    assert call() == 32


@pytest.mark.parametrize("faulty", [32, 64, 128])
def test_without_isolation_fresh_data_does_not_clear_a_faulty_config(
    simulated, crashing, restart, monkeypatch, faulty
):
    torch.manual_seed(faulty)
    crashing.add(faulty)
    crash(simulated)
    for _ in range(5):
        restart()
        assert call() != faulty and stored()[0].provisional
    monkeypatch.setattr(lookup, "PROVISIONAL_SECONDS", 0)
    crash(simulated)  # its second chance
    for _ in range(2):
        restart()
        assert call() != faulty and not stored()[0].provisional


def test_a_crash_in_the_callers_earlier_work_is_no_configs(simulated, crashing, monkeypatch):
    def drain():
        if simulated.on_stream.entered:
            raise RuntimeError(ILLEGAL)

    class CallsStream:
        entered = False

        def __call__(self, stream):
            return self

        def __enter__(self):
            self.entered = True

        def __exit__(self, *error):
            self.entered = False

    simulated.drain, simulated.on_stream = drain, CallsStream()
    with pytest.raises(RuntimeError, match="illegal"):
        call()
    assert not simulated.launched and not stored("incidents")


def test_a_crash_with_another_keys_data_does_not_bar_a_config_that_ran_with_this_keys(
    simulated, crashing, monkeypatch
):
    simulated.cost = prefers(64)
    call(n=64)
    crashing.add(64)
    crash(simulated)
    call()
    found = []
    monkeypatch.setattr(lookup, "look_up", lambda problem: lookup.Answer())
    monkeypatch.setattr(carry_over, "winners", lambda problem: found.append(lookup.distrusted(problem)) or [])
    cachetune.configure(mode="frozen")
    for n in (64, 96, N):
        call(n=n)
    assert list(map(len, found)) == [0, 1, 1]


@pytest.mark.parametrize("highest", [2, 100, 50_000, 2**31])
def test_indices_that_are_drawn_afresh_do_not_look_mended(simulated, highest):
    torch.manual_seed(highest)
    calls = [Call({"x": torch.zeros(N), "index": torch.randint(highest, (64,))}, 2, (1,)) for _ in range(30)]
    measured = [extents.measure(each, simulated) for each in calls]
    assert not any(extents.mended(before, now) for before in measured for now in measured)


@pytest.fixture
def faults(driver, monkeypatch, tmp_path):
    """`faults(here, child)`: the blocks that crash in this process, and their faults in an isolated one."""
    monkeypatch.setattr(sandbox, "CHILD_MODULE", "tests.runner.faulty_child")
    monkeypatch.setenv("LAUNCHES", str(tmp_path / "launches"))
    driver.cost = prefers(32)

    def script(here, child):
        def settle(timeout):
            if N // driver.last.grid[0] in here:
                raise RuntimeError(ILLEGAL)
            return True

        driver.settle = settle
        monkeypatch.setenv("FAULTS", json.dumps({N // block: fault for block, fault in child.items()}))

    return script


def test_a_config_that_survives_in_isolation_is_cleared_at_the_next_start(driver, faults, restart):
    faults({32}, {})
    crash(driver)
    faults((), {})
    restart()
    assert call() == 32 and not failures() and not stored()[0].provisional and not stored("incidents")


def test_a_config_that_crashes_in_isolation_stays_out_with_those_of_the_same_code(driver, faults, restart):
    configs = [*blocks(32, 64), *blocks(32, num_stages=1)]
    faults({32}, {32: "crash"})
    crash(driver, WILD, configs)
    restart()
    assert call(WILD, configs) == 64 and "isolated" in failures()[32].reason and stored()[0].provisional
    faults((), {})
    restart()
    assert call(None, configs) == 32 and not stored("incidents")


def test_a_config_that_crashes_only_outside_isolation_ends_two_processes_at_most(driver, faults, restart):
    faults({32}, {})
    for _ in range(2):
        crash(driver, N - 1)
        restart()
    assert call(N - 1) != 32 and not stored()[0].provisional


def test_when_every_config_crashes_in_isolation_none_is_barred(faults):
    faults((), {32: "crash", 64: "crash"})
    with cachetune.configure(isolate=True), pytest.raises(cachetune.NoViableConfigError, match="illegal"):
        call(WILD, blocks(32, 64))
    assert not stored() and not stored("incidents")


def test_a_child_that_is_killed_twice_leaves_the_winner_provisional(faults, restart):
    faults((), {32: "killed"})
    with cachetune.configure(isolate=True):
        assert call(None, blocks(32, 64)) == 64
    assert failures()[32].kind == "suspect" and stored()[0].provisional
    faults((), {})
    restart()
    assert call(None, blocks(32, 64)) == 32


TAKE = """
    import sys, torch
    from tests.runner.kernels import blocks, grid, tuned
    from tests.tuning.test_bad_data import take

    n = 2**22
    x, index = torch.randn(n, device="cuda"), torch.arange(n, device="cuda")
    out = torch.zeros_like(x)
    index[0] = int(sys.argv[1])
    tuner = tuned(take, blocks(1024, 1))
    tuner[grid](x, index, out, n)
    assert torch.equal(out, x)
    print(tuner.best_config.kwargs["BLOCK"])
"""


@pytest.mark.gpu
def test_on_a_gpu_the_best_config_wins_once_the_index_is_mended(script):
    first = script(TAKE, WILD, check=False)
    assert first.returncode != 0 and "took the GPU down" in first.stderr, first.stderr
    second = script(TAKE, 0)
    assert second.stdout.split() == ["1024"] and "skipping" not in second.stderr, second.stderr
    assert not failures() and not stored("incidents")


@pytest.mark.parametrize(("dtype", "size"), [(torch.uint8, 8), (torch.uint32, 8), (torch.int64, 2**20 + 1)])
def test_no_tensor_of_integers_is_taken_for_unchanged(simulated, dtype, size):
    def measured(value):
        return extents.measure(Call({"index": torch.full((size,), value, dtype=dtype)}, 0, None), simulated)

    assert extents.has_indices(measured(200)) and not extents.same(measured(200), measured(3))
