"""`ls` on kernels with long names and keys."""

import dataclasses
import sys

import pytest

from cachetune.core.records import AS_CALLED, TableChoice
from cachetune.store import open_store
from tests.store import samples
from tests.tools.observe.searches import FLAGS, LONG, SHARED, long_search

SEARCHES = [
    *(long_search(v) for v in range(16, 816, 16)),
    long_search(16, dtype="fp16"),
    long_search(16, source="7" * 64, created=1.0),
]


@pytest.fixture
def ls(command, monkeypatch):
    """`ls(columns, tunings)` stores them and gives the lines on a terminal of that width."""

    def run(columns, tunings=(), *words):
        for tuning in tunings:
            open_store().put_tuning(tuning)
        with monkeypatch.context() as patch:
            patch.setenv("COLUMNS", str(columns))
            patch.setattr(sys.stdout, "isatty", lambda: True)
            return command("ls", *words).out.splitlines()

    return run


def squeezed(lines):
    return "".join("".join(lines).split())


def test_80_columns_show_what_tells_rows_apart(ls):
    lines = ls(80, SEARCHES)
    assert max(map(len, lines)) <= 80 and lines[0].startswith(f"{LONG}: ")
    assert squeezed(lines).count(squeezed(SHARED)) == 1
    assert [line.strip() for line in lines if "[" in line] == [
        "[source 55555555; bf16: dht, do, dv, k, q, w]",
        "[source 55555555; fp16: dht, do, dv, k, q, w]",
        "[source 77777777; bf16: dht, do, dv, k, q, w] (superseded)",
    ]
    rows = [f"V={each.key.values['V']} {1000 * each.winner_ms:.1f} us {each.winner}" for each in SEARCHES]
    assert [" ".join(line.split()) for line in lines if " us " in line] == rows


def test_a_wider_terminal_is_used(ls, command):
    narrow, usual, wide, widest = ls(50, SEARCHES), ls(80), ls(160), ls(1000)
    assert max(map(len, narrow)) <= 50 and 80 < max(map(len, wide)) <= 160
    assert len(narrow) > len(usual) > len(wide)
    assert sorted(squeezed(narrow)) == sorted(squeezed(wide))
    assert widest == command("ls").out.splitlines()


def test_a_pipe_and_json_get_everything(ls, command, monkeypatch):
    assert ls(80, SEARCHES, "--json") == command("ls", "--json").out.splitlines()
    monkeypatch.setenv("COLUMNS", "80")
    _, *lines = command("ls").out.splitlines()
    assert len(lines) == len(SEARCHES)
    assert all(LONG in line and SHARED in line and "H100" in line and "num_stages" in line for line in lines)
    assert list(command("ls", "--json").data[0]["winners"][0]["key"]) == [*FLAGS, "V"]


def test_what_cannot_break_is_folded_and_stays_text(ls):
    name, values = "[red]" + "x" * 100 + "\x1b[2J", ["幅" * 50 + end for end in "AB"]
    lines = ls(80, [samples.tuning(value, kernel=name) for value in values])
    assert max(len(line) + line.count("幅") for line in lines) <= 80
    text = squeezed(lines)
    assert "[red]" + "x" * 100 + r"\x1b[2J" in text
    assert (text.count("幅"), text.count("幅A"), text.count("幅B")) == (100, 1, 1)


def test_the_narrow_form_keeps_tables_plain_kernels_and_doubts(ls):
    store = open_store()
    for source in ("s1", "s2"):
        store.put_binary(
            dataclasses.replace(samples.binary(kernel="norm", source=source), config=AS_CALLED), b""
        )
    store.note_choice(TableChoice(samples.winner_key(), "BLOCK=32", "t.json, line 2", None, 1.0))
    text = "\n".join(ls(80, [dataclasses.replace(long_search(1), provisional=True)]))
    wanted = ["BLOCK=32 (table t.json, line 2)", "(provisional)", "norm: plain, sm_90 (2)", "s2, triton t1"]
    assert [each for each in wanted if each not in text] == []
