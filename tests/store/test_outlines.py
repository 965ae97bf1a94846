"""Outlines are the same on every Python release, and a later process need not parse again."""

import ast
import os
import shutil
from pathlib import Path

import pytest
import triton

import cachetune
from cachetune._triton.fingerprint import fingerprint
from cachetune.core import outlines
from cachetune.store import layered, manage, open_store, outline_files, transfer

FIXTURE = Path(__file__).parents[1] / "fixtures" / "outlines-1"
SOURCE = '''
def kernel(x, /, n: tl.constexpr = SIZE, *rest, flag=None, **more) -> int:
    """A docstring."""
    import os.path
    from . import sibling as other
    total: tl.constexpr = -1.5e3 + 2j if n else b"\\x00"
    if flag:
        maybe = u"\\u20ac \\U0001fae8"
    for i in range(n):
        total += x[i, 1:, None].to(tl.float32) ** maybe
    calls.append(f"{total!r:>{n}} {x=}" "tail")
    with other.lock as held, os.path.sep:
        del x[0]
    return [lambda y=i: y + G for i in {**more, 1: ...} if not i < 2 <= n]
'''


@pytest.fixture
def parses(monkeypatch):
    """`parses()` outlines the source as a new process would, and says whether that parsed it."""
    calls, parse = [], ast.parse
    monkeypatch.setattr(ast, "parse", lambda *args, **kwargs: calls.append(1) or parse(*args, **kwargs))

    def parses(source=SOURCE):
        expected = outlines.parse(source)
        outlines.outline_of.cache_clear()
        layered._stores().cache_clear()
        calls.clear()
        assert outlines.outline_of(source) == outlines.outline_of(source) == expected
        outlines.save()
        return len(calls)

    outlines._unsaved.clear()
    return parses


def test_the_fixture_holds_what_this_python_parses(parses, fresh_store):
    shutil.copytree(FIXTURE, fresh_store / "v1" / "outlines")
    assert parses() == 0


def test_what_an_outline_says():
    outline = outlines.parse(SOURCE)
    assert outline.reads == [
        "G",
        "calls.append",
        "os.path.sep",
        "other.lock",
        "range",
        "tl.constexpr",
        "tl.float32",
    ]
    assert (outline.early, outline.defaults, outline.changed) == (["maybe"], ["SIZE"], ["calls", "x"])
    assert outline.imports == [["os", "os.path", ""], ["other", ".", "sibling"]]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("1", "1.0"),
        ("1", "True"),
        ("'a'", "b'a'"),
        ("x[1:]", "x[:1]"),
        ("(a + b) + c", "a + (b + c)"),
        ("[]", "()"),
    ],
)
def test_different_code_has_different_digests(first, second):
    assert outlines.parse(f"lambda: {first}").digest != outlines.parse(f"lambda: {second}").digest


def test_nothing_is_written_before_a_key_is_made(fresh_store):
    @triton.constexpr_function
    def seldom():
        return "only here"

    cachetune.hash_configs([triton.Config({"F": seldom})])
    assert not fresh_store.exists()
    fingerprint(seldom)
    assert list((fresh_store / "v1" / "outlines").iterdir())


def test_a_later_process_does_not_parse(parses):
    assert [parses(), parses()] == [1, 0]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-20], lambda data: data.replace(b"SIZE", b"SIZF"), lambda data: b"\xff" * 99],
)
def test_damage_costs_one_parse(parses, fresh_store, warned, damage):
    parses()
    [path] = (fresh_store / "v1" / "outlines").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [parses(), parses()] == [1, 0]
    assert warned() == []


def test_a_store_that_cannot_be_written_is_only_slower(parses, fresh_store, warned):
    fresh_store.write_text("not a folder")
    assert [parses(), parses()] == [1, 1]
    assert warned() == []


def test_they_are_bounded_unlisted_and_pruned(parses, fresh_store, monkeypatch, tmp_path):
    monkeypatch.setattr(outline_files, "MAX_FILE_BYTES", 1000)
    for number in range(200):
        parses(f"lambda: {number}")
    folder, store = fresh_store / "v1" / "outlines", open_store()
    assert 0 < max(map(os.path.getsize, folder.iterdir())) <= 1000
    assert list(manage.list_entries(store)) == [] and manage.verify(store) == manage.Verified(0, 0, ())
    assert transfer.export_bundle(store, tmp_path / "all.zip") == transfer.Transferred()
    manage.prune(store, older_than=3600)
    assert list(folder.iterdir())
    manage.prune(store, older_than=0)
    assert not list(folder.iterdir())
