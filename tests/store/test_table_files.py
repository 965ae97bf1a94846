import json
import random
import re

import pytest

from cachetune.store.tables import text
from cachetune.store.tables.entry import from_fields
from tests.conftest import ROOT
from tests.tables import entry, write

FIXTURE = ROOT / "tests" / "fixtures" / "table-1.json"


def test_format_1_is_written_as_it_was_read(tmp_path):
    contents = text.read(FIXTURE)
    text.write(tmp_path / "new" / "table.json", reversed(contents.entries))
    assert (tmp_path / "new" / "table.json").read_bytes() == FIXTURE.read_bytes()
    assert [each.line for each in contents.entries] == [2, 3, 4, 5, 6]


def test_sizes_sort_as_numbers_and_a_new_entry_is_one_line(tmp_path):
    def lines(*sizes):
        text.write(tmp_path / "table.json", [from_fields(entry(16, n)) for n in sizes])
        return (tmp_path / "table.json").read_text().splitlines()

    before, after = lines(100, 9, 9), lines(100, 20, 9)
    assert [after[0], after[1], *after[3:]] == before
    assert '"n": 20' in after[2]


def shuffled(value, rng):
    if not isinstance(value, dict):
        return value
    return {name: shuffled(value[name], rng) for name in rng.sample(list(value), len(value))}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("indent", [None, 0, 2, "\t"])
def test_an_editors_changes_read_the_same(tmp_path, encoding, indent):
    rng, listed = random.Random(0), json.loads(FIXTURE.read_text())["entries"]
    edited = {"entries": [shuffled(each, rng) for each in reversed(listed)], "format": 1}
    (tmp_path / "t.json").write_text(json.dumps(edited, indent=indent), encoding, newline="\r\n")
    contents = text.read(tmp_path / "t.json")
    assert (contents.entries[::-1], contents.faults) == (text.read(FIXTURE).entries, [])


def test_a_missing_or_a_trailing_comma_is_no_fault(tmp_path):
    first, second = json.dumps(entry(16, 1)), json.dumps(entry(16, 2))
    contents = text.read(write(tmp_path / "t.json", f"{first}\n{second},"))
    assert (len(contents.entries), contents.faults) == (2, [])


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (entry(16, kernel="bad", keys={}), "unknown field 'keys'"),
        (entry(16, kernel="bad", config=[16]), "needs 'config'"),
        (entry(16, kernel="bad", config={"num_warps": "4"}), "'num_warps' must be a whole number"),
        (entry({"nested": 1}, kernel="bad"), "is not a finite number"),
        (entry(float("nan"), kernel="bad"), "is not a finite number"),
        (entry(16, kernel="bad", key="n=5"), "'key' must be an object"),
        (entry(16, kernel="bad", us=-1), "'us' must be"),
        (entry(16, kernel="bad", gpu=100), "'gpu' must be text"),
        (entry(16, kernel="bad", note="x" * 40000), "over 32768 characters"),
        ('{"kernel": "bad", "config": {"BLOCK": 16}', "not JSON"),
        ('{"kernel": "bad", "config": {"BLOCK": True}}', "not JSON"),
        ('{"kernel": "bad, "config": {"BLOCK": 16}}', "not JSON"),
        ('{"kernel": "bad", "key": ' + "[" * 5000 + "}", "nested too deeply|not JSON"),
    ],
)
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_bad_entry_is_named_by_kernel_and_line_and_the_rest_serve(tmp_path, bad, words, place):
    listed = [entry(16, 1), entry(32, 2)]
    listed.insert(place, bad)
    contents = text.read(write(tmp_path / "t.json", *listed))
    assert [each.key for each in contents.entries] == [(("n", 1),), (("n", 2),)]
    [fault] = contents.faults
    assert re.search(f"t.json, line {place + 2}: the entry of bad is left out: .*({words})", fault)


def test_a_typo_in_an_indented_table_is_named_by_its_own_line(tmp_path):
    whole = json.dumps({"format": 1, "entries": [entry(16, 1), entry(777, 2), entry(64, 3)]}, indent=2)
    (tmp_path / "t.json").write_text(whole.replace("777", "77x"))
    contents, line = text.read(tmp_path / "t.json"), whole[: whole.index("777")].count("\n") + 1
    assert len(contents.entries) == 2
    assert [f"line {line}: the entry of mark" in fault for fault in contents.faults] == [True]


def test_no_damage_is_silent_or_costs_more_than_its_line(tmp_path):
    rng, whole = random.Random(0), write(tmp_path / "t.json", *(entry(16, n) for n in range(5))).read_text()
    start, end = whole.index("\n") + 1, whole.rindex("\n]")
    for _ in range(400):
        at = rng.randrange(start, end)
        (tmp_path / "t.json").write_text(whole[:at] + rng.choice(["", *'{}[",:x\\']) + whole[at + 1 :])
        contents = text.read(tmp_path / "t.json")
        assert len(contents.entries) >= (4 if contents.faults else 5), (tmp_path / "t.json").read_text()


def test_a_table_that_is_cut_short_says_so(tmp_path):
    path = write(tmp_path / "t.json", entry(16, 1), entry(32, 2))
    path.write_text("".join(path.read_text().splitlines(True)[:2]))
    contents = text.read(path)
    assert len(contents.entries) == 1
    assert "not whole JSON" in contents.faults[0]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no list of"),
        ('{"1": {"BLOCK_SIZE_M": 16}}', "table convert"),
        ('{"entries": []}', 'names no "format"'),
        ('{"format": 2, "entries": []}', "it has format 2"),
        (None, "no such file"),
    ],
)
def test_what_is_no_table_is_refused(tmp_path, content, words):
    if content is not None:
        (tmp_path / "t.json").write_text(content)
    with pytest.raises(ValueError, match=f"t.json: .*{words}"):
        text.read(tmp_path / "t.json")


def test_one_past_the_limit_is_refused_unread(tmp_path):
    with write(tmp_path / "t.json", entry(16)).open("ab") as file:
        file.truncate(2**40)
    with pytest.raises(ValueError, match="larger than 128 MiB"):
        text.read(tmp_path / "t.json")


def test_the_decoder_never_gets_more_than_a_window(tmp_path, monkeypatch):
    """With the whole text, each error would cost as much as all that comes before it."""
    lengths, decode = [], text._DECODER.raw_decode
    monkeypatch.setattr(text._DECODER, "raw_decode", lambda part: lengths.append(len(part)) or decode(part))
    contents = text.read(write(tmp_path / "t.json", *[entry(16), '{"kernel": "bad", x}'] * 2000))
    assert (len(contents.entries), len(contents.faults), len(lengths)) == (2000, 2000, 4000)
    assert max(lengths) == text.MAX_ENTRY_CHARACTERS
    assert "line 4001:" in contents.faults[-1]


def test_a_folder_is_one_table(tmp_path):
    (tmp_path / "sub").mkdir()
    write(tmp_path / "a.json", entry(16, 1))
    write(tmp_path / "sub" / "b.json", entry(16, 2))
    (tmp_path / "._a.json").write_bytes(b"\0\5")
    (tmp_path / "other.json").write_text("{}")
    contents = text.read(tmp_path)
    assert (len(contents.entries), len(contents.faults)) == (2, 1)
