"""Protection costs what the kernel writes."""

import random

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from benchmarks.state_pool import Traffic
from cachetune._triton import frontend
from cachetune._triton.kernel import Kernel
from cachetune.core import Target
from cachetune.runner import footprint
from cachetune.runner.footprint import Footprint
from cachetune.runtime.backends import comparison, selection

ROW = 1024
POOL_BYTES = 64 * 2**20


@triton.jit
def update_row(pool, row, BLOCK: tl.constexpr, SPILL: tl.constexpr = 0):
    for start in range(0, 1024, BLOCK):
        at = pool + row * 1024 + start + tl.arange(0, BLOCK)
        tl.store(at, tl.load(at) + 1)
    if SPILL:
        tl.store(pool + SPILL * 1024, tl.load(pool + SPILL * 1024) + 1)


def configs(count, **options):
    shapes = [(block, warps) for warps in (4, 2, 1) for block in (1024, 512, 256)]
    return [triton.Config({"BLOCK": block}, num_warps=warps, **options) for block, warps in shapes[:count]]


def backend_of(device):
    return selection.current_gpu() if device == "cuda" else selection._interpreter()


def leave_no_room_for_a_copy(backend, monkeypatch):
    allocate = backend.allocate

    def limited(size):
        if POOL_BYTES <= size <= POOL_BYTES + 4096:
            raise MemoryError("it does not fit")
        return allocate(size)

    monkeypatch.setattr(backend, "allocate", limited)


@pytest.mark.parametrize("room", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {"configs": configs(2)},
        {"configs": configs(9), "restore_value": ["pool"]},
        {"configs": configs(9), "search": "coordinate_descent"},
        {"configs": configs(3, pre_hook=lambda values: None), "post_hook": lambda values, exception: None},
    ],
    ids=["two", "nine", "batches", "hooks"],
)
def test_a_search_makes_at_most_four_passes_over_a_pool(device, counted, monkeypatch, options, room):
    pool = torch.rand(POOL_BYTES // 4 // ROW, ROW, device=device)
    expected = pool.clone()
    expected[77] += 1
    tuner = cachetune.autotune(key=[], **options)(update_row)
    if not room:
        leave_no_room_for_a_copy(backend_of(device), monkeypatch)
    with Traffic() as traffic:
        tuner[(1,)](pool, 77)
    assert counted.searches == 1 and torch.equal(pool, expected)
    assert POOL_BYTES <= traffic.copied < 4.1 * POOL_BYTES


@pytest.mark.parametrize("room", [True, False])
def test_samples_start_from_the_first_data_wherever_each_config_writes(simulated, monkeypatch, room):
    pool, seen = torch.zeros(POOL_BYTES // 4 // ROW, ROW), []
    if not room:
        leave_no_room_for_a_copy(simulated, monkeypatch)
    simulated.on_launch = lambda program, values: seen.append(float(values["pool"][::7, 0].sum()))
    simulated.cost = lambda settings: 1 + settings["SPILL"]
    listed = [triton.Config({"BLOCK": 1024, "SPILL": row}) for row in (700, 0, 7000)]
    cachetune.autotune(listed, [])(update_row)[(1,)](pool, 77)
    assert len(seen) > 6 and set(seen) == {0}
    assert pool.sum() == pool[77].sum() == ROW


def test_a_write_that_no_survey_saw_is_undone_at_the_end(simulated, monkeypatch):
    pool = torch.zeros(POOL_BYTES // 4 // ROW, ROW)
    leave_no_room_for_a_copy(simulated, monkeypatch)

    def stray_in_the_race(program, values):
        if len(simulated.launched) == 4:
            values["pool"][9000] = 5

    simulated.on_launch = stray_in_the_race
    cachetune.autotune(configs(2), [])(update_row)[(1,)](pool, 77)
    assert len(simulated.launched) > 4 and pool.sum() == ROW


@triton.jit
def take_ticket(counters, out, COUNTER: tl.constexpr):
    if COUNTER:
        tl.store(out + tl.atomic_add(counters.to(tl.pointer_type(tl.int32)) + COUNTER * 2**16, 1), 1.0)


@pytest.mark.parametrize("search", [None, "coordinate_descent"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_no_trial_finds_what_steers_it_changed_by_another(device, search, dtype):
    counters, seen = torch.zeros(2**21, dtype=dtype, device=device), []
    listed = [triton.Config({"COUNTER": n}, num_warps=warps) for n in (0, 1, 2, 3) for warps in (1, 2, 4)]
    watch = lambda values, exception: seen.append(float(values["out"][1:].sum()))  # noqa: E731
    tuner = cachetune.autotune(listed, [], post_hook=watch, search=search)(take_ticket)
    tuner[(1,)](counters, torch.zeros(256, device=device))
    assert len(seen) > 12 and set(seen) == {0}


@pytest.mark.parametrize("seed", range(20))
def test_undo_puts_back_all_that_was_surveyed(device, monkeypatch, seed):
    monkeypatch.setattr(footprint, "SMALL_BYTES", 10_000)
    for module in (footprint, comparison):
        monkeypatch.setattr(module, "BLOCKS_AT_ONCE", 8)
    choose = random.Random(seed)
    pristine = torch.randint(256, (choose.randrange(5_000, 400_000),), dtype=torch.uint8)
    written = pristine.to(device, copy=True)
    tracked = Footprint(
        written, pristine.to(choose.choice(["cpu", device, device])), backend_of(device), thorough=False
    )
    places = []
    for _ in range(footprint.SURVEYS):
        fresh = [-1, *choose.sample(range(len(written)), choose.choice([0, 1, 5, 12, 500]))]
        written[fresh] += 1
        places += fresh
        tracked.survey()
        for _ in range(2):
            tracked.undo()
            assert torch.equal(written.cpu(), pristine)
            written[places] += 1
        tracked.undo()


@pytest.mark.parametrize("offset", [0, 1])
def test_a_change_of_any_one_byte_is_found(device, offset):
    left = torch.randint(256, (4099 * 4096 + 100,), dtype=torch.uint8, device=device)[offset:]
    right, numbers = left.clone(), torch.arange(4096, device=device)
    right[numbers * 4096 + numbers] += 128
    assert backend_of(device).differing(left, right).tolist() == [1] * 4096 + [0] * 3
    assert device == "cpu" or offset or backend_of(device)._comparison is not None


@triton.jit
def decay_state(pool, slots, lengths, gates, x):
    tile = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    at = pool + tl.load(slots) * 256 + tile
    state = tl.load(at)
    for _ in range(tl.load(lengths)):
        state = tl.where(state > 0, tl.dot(state, tl.load(x + tile)), tl.exp(state))
    tl.store(at, state, tl.load(gates) > 0)


def test_only_what_decides_an_address_a_mask_or_a_branch_steers():
    kernel, numbers = Kernel(decay_state), torch.zeros(1, dtype=torch.int32)
    values = dict.fromkeys(kernel.parameters, torch.zeros(1)) | {"slots": numbers, "lengths": numbers}
    target = Target("cuda", 90)
    variant = kernel.variant(target, kernel.specialize(target, values), values, {})
    assert frontend.lower(variant).access.steering == ("slots", "lengths", "gates")
