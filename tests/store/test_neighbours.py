"""The index of winners gives the answers of a full scan, and reads little."""

import dataclasses
import errno
import math
import os
import random

import pytest

from cachetune.core.keys import Former, Key
from cachetune.core.records import Failure, FailureKind, Trial
from cachetune.store import bundle, bursts, entries, files, listings, manage, neighbours
from tests.store.samples import make_store, path_of, python, tuning, winner_key


@pytest.fixture(autouse=True)
def no_flush(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture
def settled(monkeypatch):
    """No folder counts as just changed."""
    monkeypatch.setattr(listings.Stamp, "is_recent", False)


@pytest.fixture
def work(monkeypatch):
    """The files that are read and the folders that are listed."""
    done = []
    for module, name in ((files, "read"), (os, "listdir"), (os, "scandir")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, f=real, n=name: done.append(n) or f(*args))
    return done


def sizes_near(store, n, **options):
    return [int(each.key.values["n"]) for each in store.nearby_tunings(winner_key(n), **options)]


def crashed(n):
    trial = Trial("BLOCK=256", {}, failure=Failure(FailureKind.CRASH, "illegal address"))
    return dataclasses.replace(tuning(n), trials=(*tuning(n).trials, trial))


@pytest.mark.parametrize("seed", range(3))
def test_answers_are_those_of_a_full_scan_whatever_happens_to_the_store(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(neighbours, "MAX_RELATED", 5)
    monkeypatch.setattr(listings, "RETRY_SECONDS", 0.0)
    rng, ours, theirs = random.Random(seed), make_store(tmp_path), make_store(tmp_path)
    stored = {}

    def drawn():
        values = {"key.m": str(rng.randrange(12)), "key.flag": rng.choice(["True", "False"])}
        return dataclasses.replace(tuning(), key=winner_key(rng.randrange(12), **values))

    for _ in range(300):
        each, action = drawn(), rng.random()
        if action < 0.7 or not stored:
            rng.choice([ours, theirs]).put_tuning(each)
            stored[each.key] = each
        elif action < 0.85:
            path_of(ours, stored.pop(rng.choice(list(stored)))).unlink()
        else:
            path_of(ours, stored.pop(rng.choice(list(stored)))).write_bytes(b"damaged")
        key = drawn().key
        ranked = sorted(stored, key=lambda other: (key.distance(other), other.sizes))
        expected = [stored[other] for other in ranked if key.distance(other) < math.inf][:5]
        assert list(ours.nearby_tunings(key)) == expected


@pytest.mark.parametrize("count", [40, 1200])
def test_a_miss_reads_no_more_for_more_winners(tmp_path, settled, work, count):
    writer, store = make_store(tmp_path), make_store(tmp_path)
    for n in range(count):
        writer.put_tuning(tuning(1000 + 10 * n))
    list(store.nearby_tunings(winner_key(1)))
    for n in range(1000, 1000 + 10 * count, count // 4 * 10):
        work.clear()
        assert next(store.nearby_tunings(winner_key(n + 1))) == tuning(n)
        assert sizes_near(store, n + 1, dangerous=True) == []
        assert store.explain_miss(winner_key(n + 1)).endswith(f"(now {n + 1}, stored {n})")
        assert work == ["read", "read"]


def test_a_process_that_tunes_lists_ever_more_rarely_and_still_sees_others(tmp_path, settled, work):
    store = make_store(tmp_path)
    for n in range(1000):
        if n == 500:
            work.clear()
        store.explain_miss(winner_key(n))
        store.put_tuning(tuning(n))
    assert work.count("listdir") < 20
    before = store.local.stamp(os.path.dirname(entries.name_of(tuning())))
    make_store(tmp_path).put_tuning(tuning(5000))  # at the very moment of our own write
    store._neighbours.note_own_write(tuning(999), before)
    assert [sizes_near(store, 5001)[0] for _ in range(64)][-1] == 5000


def test_a_write_within_the_clocks_tick_is_seen(tmp_path, monkeypatch):
    store = make_store(tmp_path)
    store.put_tuning(tuning(10))
    monkeypatch.setattr(listings, "COARSE_TICK_SECONDS", math.inf)
    monkeypatch.setattr(store.local, "stamp", lambda folder: listings.Stamp(1, 10**9))
    assert sizes_near(store, 100) == [10]
    make_store(tmp_path).put_tuning(tuning(99))
    assert sizes_near(store, 100) == [99, 10]


def test_a_crash_that_another_process_adds_to_a_known_winner_is_seen(tmp_path):
    store, other = make_store(tmp_path), make_store(tmp_path)
    for n in (10, 20):
        other.put_tuning(tuning(n))
    assert sizes_near(store, 10, dangerous=True) == [10]
    other.put_tuning(crashed(20))
    assert sizes_near(store, 10, dangerous=True) == [10, 20]
    store.put_tuning(crashed(30))
    assert sizes_near(store, 11, dangerous=True) == [20, 30]


@pytest.mark.parametrize("failing", [(files, "read"), (os, "listdir")])
def test_trouble_that_passes_hides_no_winner_for_good(tmp_path, monkeypatch, settled, failing):
    def refuse(*args):
        raise OSError(errno.EMFILE, "Too many open files")

    make_store(tmp_path).put_tuning(tuning(10))
    store = make_store(tmp_path)
    monkeypatch.setattr(listings, "RETRY_SECONDS", 0.0)
    with monkeypatch.context() as patch:
        patch.setattr(*failing, refuse)
        assert sizes_near(store, 11) == []
    assert sizes_near(store, 11) == [10]


def test_layers_and_former_keys_are_ranked_together(tmp_path):
    with open(tmp_path / "bundle.zip", "wb") as file:
        shipped = (tuning(90, created=1.0), tuning(200), tuning(300, source="old"))
        bundle.write(file, [(entries.name_of(each), "add", entries.encode(each)) for each in shipped])
    store = make_store(tmp_path / "store", mounts=(tmp_path / "bundle.zip",))
    for each in (tuning(90), tuning(101, source="old"), tuning(200, source="old", created=1.0)):
        store.put_tuning(each)
    key = Key(winner_key(100).parts, lambda: Former(winner_key(100, source="old")))
    found = [(each.key, each.created) for each in store.nearby_tunings(key)]
    assert found == [(winner_key(n), 1000.0) for n in (101, 90, 200, 300)]
    path_of(store, tuning(90)).write_bytes(b"damaged")
    assert list(store.nearby_tunings(key))[1] == shipped[0]


def test_a_miss_is_explained_by_the_key_that_differs_in_least(tmp_path):
    store, key = make_store(tmp_path), winner_key(100, **{"key.m": "100"})
    store.put_tuning(tuning(101, **{"key.m": "101"}))
    assert "key.m (now 100, stored 101), key.n" in store.explain_miss(key)
    store.put_tuning(tuning(100, gpu="A100", **{"key.m": "100"}))
    assert store.explain_miss(key).endswith("differs in gpu (now H100, stored A100)")
    store.put_tuning(tuning(9000, **{"key.m": "100"}))
    assert store.explain_miss(key).endswith("differs in key.n (now 100, stored 9000)")
    manage.prune(store, max_size=0)
    assert store.explain_miss(key) == "no winner is stored for add"


BURST = """
from cachetune.store import bursts
import shutil, types
bursts.time = types.SimpleNamespace(monotonic=lambda: 0.0)
store = make_store(sys.argv[1])
for n in range(100):
    store.note_unknown(winner_key(n))
from cachetune.store import manage
print(manage.latest_misses(store)[0].key.values["n"])
"""


def test_of_a_burst_of_misses_the_first_few_and_the_last_are_noted(tmp_path):
    assert int(python(BURST, tmp_path).communicate()[0]) == bursts.NOTES_PER_SECOND - 1
    assert [miss.key for miss in manage.latest_misses(make_store(tmp_path))] == [winner_key(99)]
    assert python(BURST + "shutil.rmtree(sys.argv[1])", tmp_path / "gone").communicate()[0]
    assert not (tmp_path / "gone").exists()
