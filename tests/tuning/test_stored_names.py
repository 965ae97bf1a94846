"""What tells one stored winner, strategy or `verify` function from another."""

import argparse
import dataclasses
import enum
import functools
import importlib.util
import inspect
import itertools
import shutil
import sys

import pytest
import torch
import triton

import cachetune
from cachetune._triton import former as former_texts
from cachetune._triton.callbacks import callback
from cachetune.core import Key, Target, Trial, Tuning, digest_of
from cachetune.core.records import Incidents
from cachetune.decorators.autotune import tuner_of
from cachetune.store import manage, open_store
from tests.kernels import blocks, mark


def winner(configs=None, n=1, **options):
    tuned = cachetune.autotune(configs or blocks(1, 2), key=["n"], **options)(mark)
    tuned[(1,)](torch.zeros(1), n)
    return tuned.best_config.kwargs["BLOCK"]


def key_on(backend, n=1):
    policy = tuner_of(cachetune.autotune(blocks(1, 2), key=["n"])(mark)).policy
    return policy.winner_key(backend, {"out": torch.zeros(1), "n": n})


def store_as_first_release(backend, names, strategy=None, reference=None, n=1):
    """The last of these configs won."""
    parts = {name: text for name, text in key_on(backend, n).parts.items() if name != "device"}
    key = Key({**parts, "source": former_texts.fingerprint(mark).digest})
    trials = [Trial(name, {}, 1.0, samples=3, verified=True, reference=reference) for name in names[-1:]]
    decisions = {digest_of([sorted(names), strategy]): names[-1]}
    open_store().put_tuning(Tuning(key, names[-1], tuple(trials), decisions, 1.0))
    return key


NAMES = [f"BLOCK={size}, num_warps=4, num_stages=3" for size in (1, 2)]


def test_gpus_of_one_name_have_their_own_winners(simulated, counted):
    devices = [(Target("cuda", 90), 132), (Target("cuda", 90), 114), (Target("cuda", 80), 132)]
    for _ in range(2):
        for simulated.target, simulated.sm_count in devices:
            winner()
    assert counted.searches == 3
    assert {each.record.key.parts["gpu"] for each in manage.list_entries(open_store())} == {simulated.name}


def test_only_nvidias_names_are_trusted_in_the_first_releases_keys(simulated):
    store_as_first_release(simulated, NAMES)
    simulated.sm_count = 132
    assert open_store().get_tuning(key_on(simulated)).winner == NAMES[1]
    simulated.target = Target("hip", "gfx1100")
    assert open_store().get_tuning(key_on(simulated)) is None


def expect(number, arguments):
    return {"out": torch.full((1,), float(number))}


def closure(number):
    return lambda arguments: expect(number, arguments)


def with_default(number):
    def reference(arguments, number=number):
        return expect(number, arguments)

    return reference


class Expects:
    def __init__(self, number):
        self.number, self.calls = number, 0

    def __call__(self, arguments):
        self.calls += 1
        return expect(self.number, arguments)


def counting(number, calls=[]):  # noqa: B006
    def reference(arguments):
        calls.append(number)
        return expect(number, arguments)

    return reference


class Settable:
    def __init__(self, number):
        self.numbers = {"out": number}

    def set(self, name, number):
        self.numbers[name] = number

    def expected(self):
        return self.numbers["out"]

    def __call__(self, arguments):
        return expect(self.expected(), arguments)


def noting(number):
    notes = {"number": number}

    def reference(arguments):
        notes["called"] = True
        return expect(notes["number"], arguments)

    return reference


def logging_to(calls, arguments, number):
    calls.append(next(RUNS))
    return expect(number, arguments)


def with_namespace(number):
    options = argparse.Namespace(number=number, run=next(RUNS))
    return lambda arguments, options=options: expect(options.number, arguments)


RUNS = itertools.count()
REFERENCES = {
    "an object with a setter": Settable,
    "a dict with one written item": noting,
    "a partial with a log": lambda number: functools.partial(logging_to, [next(RUNS)], number=number),
    "a namespace": with_namespace,
    "partial": lambda number: functools.partial(expect, number),
    "closure": closure,
    "default": with_default,
    "object": functools.cache(Expects),
    "method": lambda number: Expects(number).__call__,
    "one that counts its calls": counting,
}


@pytest.mark.parametrize("kind", REFERENCES)
def test_a_reference_with_other_values_brings_a_new_search(simulated, counted, kind):
    make = REFERENCES[kind]
    assert [winner(verify=make(number)) for number in (2, 1, 1)] == [2, 1, 1]
    assert counted.searches == 2


@pytest.mark.parametrize("kind", REFERENCES)
def test_the_first_releases_verdict_is_not_used_where_it_missed_the_values(simulated, kind):
    make = REFERENCES[kind]
    store_as_first_release(simulated, NAMES, reference=digest_of(former_texts.describe(make(2)))[:16])
    assert winner(verify=make(1)) == 1


START = next(RUNS)


def timed(arguments):
    return expect(1 + 0 * START, arguments)


class Trainer:
    def __init__(self):
        self.run, self.last, self.history = next(RUNS), None, []

    def __repr__(self):
        return f"run {self.run}"

    def reference(self, arguments):
        return expect(1, arguments)

    def propose(self, state):
        self.history.append(self.last)
        self.last = next(RUNS)
        return [0, 1]


@pytest.mark.parametrize(
    "options",
    [lambda: {"verify": timed}, lambda: {"verify": Trainer().reference}, lambda: {"search": Trainer()}],
    ids=["a global", "a method", "a strategy"],
)
def test_what_differs_at_each_start_is_left_out(simulated, monkeypatch, options):
    first = options()
    winners = [winner(blocks(1, 2, 4), n, **first) for n in (1, 2)]
    monkeypatch.setitem(globals(), "START", next(RUNS))
    with cachetune.configure(mode="strict"):
        assert [winner(blocks(1, 2, 4), n, **options()) for n in (1, 2)] == winners


def test_the_first_releases_verdict_serves_where_nothing_is_bound(simulated):
    store_as_first_release(simulated, NAMES, reference=digest_of(former_texts.describe(timed))[:16])
    with cachetune.configure(mode="strict"):
        assert winner(verify=timed) == 2


def test_a_miss_says_that_the_reference_differs(simulated):
    winner(verify=closure(1))
    with cachetune.configure(mode="strict"), pytest.raises(cachetune.CacheMissError, match="values differ"):
        winner(verify=closure(2))


@pytest.mark.parametrize(
    "decorator", [functools.partial(cachetune.autotune, key=[]), cachetune.cached_autotune]
)
def test_a_warm_launch_follows_a_partials_keywords(simulated, decorator):
    verify = functools.partial(lambda arguments, number: expect(number, arguments), number=2)
    tuned, out = decorator(blocks(1, 2), verify=verify)(mark), torch.zeros(1)
    for number in (2, 2, 1):
        verify.keywords["number"] = number
        tuned[(1,)](out, 1)
        assert out.item() == number


def test_a_global_of_a_reference_goes_by_its_assignment(simulated, tmp_path, monkeypatch):
    text = "import torch\nN = {}\ndef reference(arguments):\n    return {{'out': torch.full((1,), N)}}\n"
    for number in (2, 1):
        path = tmp_path / f"assigned{number}.py"
        path.write_text(text.format(float(number)))
        assert winner(verify=imported(path, monkeypatch).reference) == number


OWN = """
import torch
def reference(arguments):{0}
    return {{"out": torch.ones(1)}}
class First:{0}
    def propose(self, state):{0}
        return [{1}]
"""


def imported(path, monkeypatch):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    return module


def test_comments_in_a_reference_or_a_strategy_do_not_count(simulated, counted, tmp_path, monkeypatch):
    searches = []
    for number, edit in enumerate([("", "0"), ("  # a remark", " 0, "), ("", "0, 1")]):
        path = tmp_path / f"own{number}.py"
        path.write_text(OWN.format(*edit))
        module = imported(path, monkeypatch)
        winner(verify=module.reference, search=module.First())
        searches.append(counted.searches)
    assert searches == [1, 1, 2]


@pytest.mark.parametrize("strategy", [cachetune.CoordinateDescent, cachetune.ModelGuided])
def test_a_built_in_strategy_is_named_whatever_its_source(strategy, tmp_path, monkeypatch):
    path = shutil.copy(inspect.getfile(strategy), tmp_path / "revised.py")
    path.write_text(path.read_text().replace("        return []", "        return list()"))
    revised = getattr(imported(path, monkeypatch), strategy.__name__)
    assert callback(revised()).text == callback(strategy()).text
    first = dataclasses.fields(strategy)[0].name
    assert callback(strategy(**{first: 2})).text != callback(strategy()).text
    before = former_texts.describe(strategy())
    monkeypatch.setattr(strategy, "propose", revised.propose)
    assert former_texts.describe(strategy()) == before


class Size(enum.IntEnum):
    SMALL = 1
    LARGE = 2


def test_configs_whose_names_have_changed_are_still_found(simulated, counted):
    names = [f"BLOCK={former_texts.describe(size)}, num_warps=4, num_stages=3" for size in Size]
    configs = [triton.Config({"BLOCK": size}) for size in Size]
    store_as_first_release(simulated, names)
    with cachetune.configure(mode="strict"):
        problem_key = tuner_of(cachetune.autotune(configs, key=["n"])(mark)).policy.winner_key
        found = open_store().get_tuning(problem_key(simulated, {"out": torch.zeros(1), "n": 1}))
    assert found.winner == cachetune.runtime.configs.identity(configs[1]) != names[1]
    assert list(found.decisions) == [
        digest_of([sorted(cachetune.runtime.configs.by_identity(configs)), None])
    ]


def test_a_neighbour_from_the_first_release_stands_in_and_explains_a_miss(simulated):
    store_as_first_release(simulated, NAMES, n=64)
    with cachetune.configure(mode="frozen"):
        assert winner(n=65) == 2
    with cachetune.configure(mode="strict"), pytest.raises(cachetune.CacheMissError) as raised:
        winner(n=65)
    assert str(raised.value).endswith("differs in key.n (now 65, stored 64)")


def test_the_first_releases_crash_log_is_moved(simulated):
    key, store = key_on(simulated), open_store()
    store.put_incidents(Incidents(key.former.key, {}, running=NAMES[0]))
    assert store.get_incidents(key) == Incidents(key, {}, running=NAMES[0])
    assert [each.record.key for each in manage.list_entries(store)] == [key]
