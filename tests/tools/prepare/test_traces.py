"""The real run is the same with and without a dry run before it."""

import collections
import dataclasses
import functools
import gc
import random
import sys
import types

import numpy as np
import pytest
import torch

from cachetune import prepare
from tests import kernels
from tests.tools.prepare.steps import Training


@pytest.fixture(autouse=True)
def installed(gpu):
    gpu.compiles = False


def everything(step):
    model, optimizer = step.model, step.optimizer
    grads = [parameter.grad for parameter in model.parameters()]
    state = [model.state_dict(), optimizer.state_dict()["state"], grads, torch.get_rng_state()]
    return repr([state, optimizer.param_groups[0]["lr"], step.schedule.state_dict()])


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("options", [{}, {"foreach": True}])
def test_training_goes_on_as_if_it_had_not_been_prepared(steps_before, options, warned):
    batch, seen = torch.randn(4, 8), []
    for prepares in (True, False):
        step = Training(**options)
        for _ in range(steps_before):
            step(batch)
        before = everything(step)
        if prepares:
            assert prepare(step, batch).complete
        assert everything(step) == before
        seen.append((step(batch).item(), everything(step)))
    assert seen[0] == seen[1] and not warned()


def test_random_states_stay():
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    seed()
    expected = draw()
    seed()
    assert prepare(lambda: (random.random(), np.random.rand(), torch.manual_seed(2), torch.rand(1))).complete
    assert draw() == expected


def test_an_earlier_graph_can_still_be_run_backward():
    weight, total = torch.ones(3, requires_grad=True), torch.zeros(3)
    hidden = (weight * weight).exp()

    def step():
        hidden.sum().backward()
        total.add_(hidden)
        with torch.no_grad():
            weight.mul_(2)
        weight.requires_grad_(False)

    assert prepare(step).complete
    assert weight.grad is None and total.is_leaf and not total.requires_grad and not total.any()
    hidden.sum().backward()
    assert torch.allclose(weight.grad, 2 * torch.e * torch.ones(3))


TABLE, TABLE_LENGTH = None, 0


class Plain:
    shared = None

    def __init__(self):
        self.table, self.length = torch.ones(2), 2


@dataclasses.dataclass(slots=True)
class Slotted:
    table: torch.Tensor


def test_no_cache_of_the_programs_keeps_a_fake_tensor(warned):
    plain, slotted, space = Plain(), Slotted(torch.ones(1)), types.SimpleNamespace(total=0.0)
    by_size, totals, recent, history, last = {}, {"loss": 0.0}, collections.deque([1], maxlen=2), [], None
    tables, launched = (plain.table, slotted.table), {}
    remembered = functools.lru_cache(maxsize=2)(torch.ones)

    def step(x):
        global TABLE, TABLE_LENGTH
        nonlocal last
        TABLE, TABLE_LENGTH = x + 1, 4
        plain.table, plain.length = x + 2, 4
        slotted.table, Plain.shared, last = x + 3, x + 4, [(x + 5,)]
        by_size[4] = types.SimpleNamespace(table=x + 6)
        totals["loss"] += x.sum()
        space.total += x.sum()
        recent.extend([(x, 1), (x, 2)])
        history.append({"address": x.data_ptr()})
        launched["kernel"] = kernels.mark[(1,)](x, 4, 1)
        remembered(4)

    assert prepare(step, torch.zeros(4)).complete and not warned()
    assert (TABLE, TABLE_LENGTH, Plain.shared, plain.shared, last) == (None, 0, None, None, None)
    assert plain.table is tables[0] and slotted.table is tables[1] and (plain.length, space.total) == (2, 0)
    assert (by_size, totals, list(recent), history, launched) == ({}, {"loss": 0.0}, [1], [], {})
    assert type(remembered(4)) is torch.Tensor


def test_what_describes_a_cache_goes_back_with_it(warned):
    class Cache(dict):
        pass

    space, size, buffer = Plain(), 2, torch.ones(2)
    space.tables, cache = {}, Cache()

    def workspace(wanted):
        nonlocal size, buffer
        if wanted > size:
            size, buffer = wanted, torch.ones(wanted)
        if wanted > space.length:
            space.length, space.tables["cos"] = wanted, [torch.ones(wanted)]
        if not hasattr(workspace, "kept"):
            workspace.kept = cache[wanted] = torch.ones(wanted)
        return [each.tolist() for each in (buffer, space.tables["cos"][0], workspace.kept, cache[wanted])]

    prepare(workspace, 3)
    assert workspace(3) == [[1, 1, 1]] * 4 and len(warned()) == 1


def test_assigning_data_changes_no_tensor():
    weight, other = torch.nn.Parameter(torch.ones(2)), torch.zeros(2)

    def step():
        weight.data = 0.5 * weight.data
        weight.data = other

    assert prepare(step).complete and weight.tolist() == [1, 1] and "data" not in vars(torch.Tensor)


def test_stale_views_and_odd_objects_elsewhere_in_the_process_do_no_harm():
    class Unhashable(type):
        __hash__ = None

    class Proxy(metaclass=Unhashable):
        __dict__ = property(lambda self: 1 / 0)

    step, batch, odd = Training(), torch.randn(4, 8), [Proxy()]
    weight = step.model[0].weight
    odd += weight.chunk(2)
    step(batch)
    with torch.no_grad():
        odd.append(weight[0])
    before = everything(step)
    assert prepare(step, batch).complete and everything(step) == before


def test_switches_and_generators_stay_when_it_stops_early():
    ours, numpys = random.Random(1), np.random.default_rng(1)

    def step():
        ours.random(), numpys.random()
        torch.set_grad_enabled(False), torch.set_default_dtype(torch.float64)
        raise ValueError

    assert (
        not prepare(step).complete and torch.is_grad_enabled() and torch.get_default_dtype() is torch.float32
    )
    assert (ours.random(), numpys.random()) == (random.Random(1).random(), np.random.default_rng(1).random())


def test_it_stops_before_what_could_not_be_undone(tmp_path):
    weight, lazy, saved = torch.ones(2, requires_grad=True), torch.nn.LazyLinear(2), tmp_path / "model.pt"
    saved.write_text("the last checkpoint")
    steps = {
        "adds a hook to a real tensor": lambda: weight.register_hook(lambda grad: 2 * grad),
        "calls a lazy module": lambda: lazy(torch.ones(3)),
        "saves tensors": lambda: torch.save(weight, saved),
        "resizes a storage": lambda: weight.untyped_storage().resize_(0),
    }
    assert [cause for cause, step in steps.items() if cause not in prepare(step).reason] == []
    weight.sum().backward()
    assert weight.grad.tolist() == weight.tolist() and lazy(torch.ones(3)).shape == (2,)
    assert saved.read_text() == "the last checkpoint"


def test_autocasts_cache_keeps_none():
    layer, x = torch.nn.Linear(2, 2), torch.ones(2)
    with torch.autocast("cpu"):
        prepare(layer, x)
        assert type(layer(x)) is torch.Tensor


def test_a_module_that_the_step_imports_gets_real_tensors(tmp_path, monkeypatch):
    (tmp_path / "imported_late.py").write_text("import torch\nTABLE = torch.arange(3) * 2\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert prepare(__import__, "imported_late").complete
    assert sys.modules.pop("imported_late").TABLE.tolist() == [0, 2, 4]


def test_a_fake_tensor_that_cannot_be_taken_out_is_reported_and_gives_no_wrong_result(warned):
    def summing():
        total = 0
        while True:
            total = total + (yield total)

    next(sums := summing())
    prepare(sums.send, torch.ones(2))
    assert "kept 1 fake tensor" in warned()[0]
    with pytest.raises((AssertionError, RuntimeError), match="FakeTensor"):
        sums.send(torch.ones(2))


def test_an_interrupt_leaves_no_trace_either():
    step, batch = Training(), torch.randn(4, 8)
    before = everything(step)

    def interrupted():
        step(batch)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(interrupted)
    assert everything(step) == before and type(step(batch)) is torch.Tensor
    assert gc.isenabled() and gc.get_freeze_count() < 5000


def test_a_frozen_heap_is_put_back_and_stays_frozen():
    step, batch = Training(), torch.randn(4, 8)
    before = everything(step)
    gc.freeze()
    try:
        assert prepare(step, batch).complete and gc.get_freeze_count() > 5000
    finally:
        gc.unfreeze()
    assert everything(step) == before


def test_a_data_parallel_model_talks_to_no_rank(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/group", rank=0, world_size=1)
    try:
        step, batch = Training(), torch.randn(4, 8)
        step.model = torch.nn.parallel.DistributedDataParallel(step.model)
        expected = Training()
        for _ in range(2):
            assert prepare(step, batch).complete
            losses = [(torch.manual_seed(0), each(batch).item())[1] for each in (step, expected)]
            assert losses[0] == losses[1]
    finally:
        torch.distributed.destroy_process_group()
