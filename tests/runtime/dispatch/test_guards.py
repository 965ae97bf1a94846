"""The extension and compiled expressions check guards as `hold` does."""

import gc
import random
import sys
import types
import weakref

import pytest

from cachetune.core import guards
from cachetune.runtime.dispatch import native

pytestmark = pytest.mark.skipif(native.extension is None, reason="the C extension is not built")


@pytest.mark.parametrize("make", [native.checker, guards.checker])
@pytest.mark.parametrize("padding", [0, 600])
def test_they_agree_under_random_edits(padding, make):
    rng, values, names = random.Random(padding), [None, object(), lambda: 1, lambda: 2], ["a", "b", (1, "c")]
    table, items, members, cell = {}, [], set(), types.CellType()
    instance, kind = types.SimpleNamespace(), type("Kind", (), {})
    subclass, strings = type("Subclass", (kind,), {}), {}
    table.update(dict.fromkeys(["a", *range(padding)]))
    edits = [
        lambda value: table.update({rng.choice(names): value}),
        lambda value: table.pop(rng.choice(names), None),
        lambda value: items.append(value) if len(items) < 2 else items.clear(),
        lambda value: members.symmetric_difference_update({value}),
        lambda value: setattr(cell, "cell_contents", value),
        lambda value: setattr(rng.choice([instance, kind]), "a", value),
        lambda value: strings.update({rng.choice("abc"): value}),
        lambda value: strings.pop(rng.choice("abc"), None),
    ]
    outcomes = set()
    for _ in range(200):
        edits[4](rng.choice(values))
        watched = [guards.watch(table, name) for name in names]
        watched += [guards.watch_length(items), guards.watch(cell, "cell_contents")]
        watched += [guards.watch(instance, "a"), guards.watch(kind, "a"), guards.NEVER]
        watched.append(guards.Guard(table, None, len(table)))
        watched += map(guards.watch_contents, (table, items, members))
        watched += [guards.watch(subclass, "a"), guards.watch_contents(strings)]
        checkers = [make((guard,)) for guard in watched]
        for _ in range(4):
            expected = [guards.hold([guard]) for guard in watched]
            assert [hold() for hold in checkers] == expected
            outcomes.update(enumerate(expected))
            rng.choice(edits)(rng.choice(values))
    assert len(outcomes) == 2 * len(watched) - 1


@pytest.mark.parametrize("watched", [[], (1,), (([], 1, 1),), (([], None, -1),), ((object(), 3, 1),)])
def test_malformed_guards_are_refused(watched):
    with pytest.raises(TypeError, match="malformed"):
        native.checker(watched)


def test_guards_keep_no_reference_and_are_collected_in_a_cycle():
    class Owner:
        pass

    owner = Owner()
    key = (owner, 1)
    table = {key: owner}
    before = sys.getrefcount(key)
    native.checker((guards.watch(table, (owner, 1)),))
    assert sys.getrefcount(key) == before
    owner.hold = native.checker((guards.watch(table, (owner, 1)),))
    gone = weakref.ref(owner)
    del owner, table, key
    gc.collect()
    assert gone() is None


def test_assignments_are_noticed_after_python_has_specialised_them():
    class Owner:
        def __init__(self):
            self.value = None

    namespace, owner, table = {"value": None}, Owner(), {"value": None}
    exec("def assign(new):\n    global value\n    value = new", namespace)
    for number in range(1000):
        watched = [guards.watch(each, "value") for each in (owner, table, namespace)]
        checkers = [native.checker((guard,)) for guard in (*watched, guards.watch_contents(vars(owner)))]
        assert all(hold() and hold() for hold in checkers)
        owner.value = table["value"] = [number]
        namespace["assign"]([number])
        assert not any(hold() for hold in checkers)
