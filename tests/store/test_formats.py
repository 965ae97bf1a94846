"""The fixtures were written by the first release of each format, and must never be written again."""

import contextlib
from pathlib import Path

from hypothesis import given, settings, strategies as st

from cachetune.core.keys import Key
from cachetune.core.records import Access, Binary, Failure, FailureKind, Incidents, Miss, Trial, Tuning
from cachetune.store import best_config_file, entries, manage
from tests.store.samples import STAGES, binary, binary_key, incidents, make_store, tuning, winner_key

FIXTURES = Path(__file__).parents[1] / "fixtures"
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)

text = st.text(max_size=8)
number = st.floats(allow_nan=False)
scalar = st.none() | st.booleans() | st.integers() | number | text
value = st.recursive(scalar, lambda inner: st.lists(inner) | st.dictionaries(text, inner), max_leaves=4)
table = st.dictionaries(text, value, max_size=3)
texts = st.dictionaries(text, text, max_size=3)
key = st.builds(lambda kernel, parts: Key({**parts, "kernel": kernel}), text, texts)
failure = st.builds(Failure, st.sampled_from(FailureKind), text)
names = st.lists(text, max_size=3).map(tuple)
trial = st.builds(
    Trial, text, table, ms=st.none() | number, samples=st.integers(), failure=st.none() | failure
)
record = st.one_of(
    st.builds(Tuning, key, text, st.lists(trial, max_size=3).map(tuple), texts, number, st.booleans()),
    st.builds(Binary, key, text, table, st.binary(), st.builds(Access, names, names), number),
    st.builds(entries.Stages, key, st.binary()),
    st.builds(Incidents, key, st.dictionaries(text, failure, max_size=2), st.none() | text),
    st.builds(Miss, key, text, number),
)


def decoded(name, data):
    with contextlib.suppress(entries.Damaged):
        return entries.decode(name, data)


@seeded
@given(record)
def test_records_round_trip(record):
    name = entries.name_of(record)
    assert entries.is_name(name) and entries.decode(name, entries.encode(record)) == record


@seeded
@given(record, st.integers(0), st.integers(0, 3), st.binary(max_size=3))
def test_any_change_to_an_entry_is_damage(record, place, length, patch):
    data = entries.encode(record)
    place %= len(data)
    changed = data[:place] + patch + data[place + length :]
    assert decoded(entries.name_of(record), changed) == (record if changed == data else None)


@seeded
@given(st.binary(max_size=300), st.integers(0, 2))
def test_arbitrary_bytes_are_a_miss_even_under_a_right_checksum(junk, sound_lines):
    name = entries.name_of(tuning())
    lines = entries.encode(tuning()).splitlines(keepends=True)
    rest = b"".join(lines[1 : 1 + sound_lines]) + junk + b"\n\n"
    assert decoded(name, junk) is decoded(name, entries._checksum_line(rest) + rest) is None


@seeded
@given(st.sampled_from(["winner", "trials", "decisions", "created", "provisional"]), value)
def test_a_field_of_another_type_is_damage(field, other):
    odd = Tuning(**{**vars(tuning()), field: other})
    found = decoded(entries.name_of(odd), entries.encode(odd))
    fits = {
        "winner": isinstance(other, str),
        "trials": other == [],
        "decisions": isinstance(other, dict) and all(isinstance(each, str) for each in other.values()),
        "created": type(other) in (int, float),
        "provisional": isinstance(other, bool),
    }
    assert (found is not None) == fits[field]


def test_the_kinds_of_failure_keep_their_stored_names():
    stored = (
        "front_end compile compiler_crash compiler_timeout resources grid launch crash hang suspect mismatch"
    )
    written = Incidents(winner_key(), {kind: Failure(kind, "") for kind in stored.split()})
    read = decoded(entries.name_of(written), entries.encode(written))
    assert [f"{failure.kind}" for failure in read.failures.values()] == stored.split()
    assert [name for name, failure in read.failures.items() if failure.kind.transient] == ["grid"]
    dangerous = [name for name, failure in read.failures.items() if failure.kind.dangerous]
    assert dangerous == ["crash", "hang", "suspect", "mismatch"]


def test_an_unknown_kind_of_failure_is_damage():
    odd = Incidents(winner_key(), {"config": Failure("gremlins", "")})
    assert decoded(entries.name_of(odd), entries.encode(odd)) is None


def test_format_1_of_entries_and_bundles_is_read(tmp_path):
    for mount in ("store-1", "bundle-1.zip"):
        store = make_store(tmp_path, mounts=(FIXTURES / mount,))
        assert store.get_tuning(winner_key()) == tuning()
        assert store.get_binary(binary_key()) == binary()
        assert store.get_stages(binary_key().digest) == STAGES
    store = make_store(FIXTURES / "store-1")
    assert store.get_incidents(winner_key()) == incidents()
    assert [miss.reason for miss in manage.latest_misses(store)] == ["no winner is stored for add"]


def test_format_1_of_best_config_is_read():
    found = best_config_file.read(FIXTURES / "format-1.best_config", None)
    assert [(entry["cachetune"]["identity"], entry["XBLOCK"]) for entry in found] == [("b", 128), ("a", 64)]
