"""A kernel's key follows everything that its compile reads, and nothing else."""

import collections
import dataclasses
import enum
import importlib.util
import itertools
import sys
import types

import pytest
import torch

import cachetune
from cachetune._triton.fingerprint import UNRESOLVED, describe
from cachetune._triton.kernel import Kernel
from tests.kernels import blocks

SOURCE = """
import triton, triton.language as tl
import some_settings
A = tl.constexpr({a})
B = tl.constexpr({b})
out = object()

@triton.jit
def helper(d: tl.constexpr = {d}):
    return B + d + {body}

def make(E):
    @triton.jit
    def kernel(out, BLOCK: tl.constexpr):
        tl.store(out, A + helper() + some_settings.C + E + some_settings.Nested.F)
    return kernel

kernel = make(tl.constexpr({e}))
"""
_numbers = itertools.count()


@pytest.fixture
def load(tmp_path, monkeypatch):
    def module(prefix="", c=0, f=0, source=SOURCE, **changes):
        settings = types.ModuleType("some_settings")
        settings.C, settings.Nested = c, type("Nested", (), {"F": f})
        monkeypatch.setitem(sys.modules, "some_settings", settings)
        path = tmp_path / f"kernel_{next(_numbers)}.py"
        path.write_text(
            prefix + source.format(**{**dict.fromkeys(["a", "b", "d", "e", "body"], 0), **changes})
        )
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(loaded := importlib.util.module_from_spec(spec))
        return loaded

    return module


def result(tuned):
    tuned[(1,)](out := torch.zeros(1))
    return out.item()


def test_paths_and_line_numbers_do_not_count(load):
    first, second = (Kernel(load(prefix).kernel).fingerprint for prefix in ("", "\n\n# moved\n"))
    assert first.digest == second.digest and first.complete


@pytest.mark.parametrize("change", ["a", "b", "c", "d", "e", "f", "body"])
def test_any_edit_brings_a_new_search_and_new_binaries(load, simulated, counted, change):
    simulated.compiles = True
    assert [result(cachetune.cached_autotune(blocks(1, 2))(load(**{change: n}).kernel)) for n in (0, 5)] == [
        0,
        5,
    ]
    assert (counted.searches, counted.compiles) == (2, 4)


def test_a_global_that_changes_later_is_followed(load, driver):
    module, out = load(), torch.zeros(1)
    tuned = cachetune.cached_autotune(blocks(1))(module.kernel)
    for owner, name, value in (
        (module, "B", 41),
        (module.some_settings, "C", 1),
        (module.some_settings.Nested, "F", 1),
    ):
        before = [tuned[(1,)](out) for _ in range(2)][-1]
        setattr(owner, name, module.tl.constexpr(value))
        assert tuned[(1,)](out).asm["ttir"] != before.asm["ttir"]
    assert "4.300000e+01" in tuned[(1,)](out).asm["ttir"]


OPAQUE = """
import os, triton, triton.language as tl

@triton.constexpr_function
def from_outside():
    return int(os.environ["SOME_VALUE"])

@triton.jit
def kernel(out, BLOCK: tl.constexpr):
    tl.store(out, from_outside())
"""


def test_what_cannot_be_resolved_is_keyed_by_the_ir(load, driver, counted, monkeypatch):
    for prefix, value in (("", 3), ("\n", 4), ("\n\n", 3)):
        monkeypatch.setenv("SOME_VALUE", str(value))
        compiled = cachetune.cached_autotune(blocks(1))(load(prefix, source=OPAQUE).kernel)[(1,)](
            torch.zeros(1)
        )
        assert f"{value}.000000e+00" in compiled.asm["ttir"]
    assert counted.compiles == 2


def test_what_a_constexprs_class_adds_is_part_of_its_text():
    def values(number):
        @dataclasses.dataclass
        class Data:
            def __post_init__(self):
                self.scale = number

        class Private:
            _scale = number

        class Choice(enum.Enum):
            A = number

        class Named(collections.namedtuple("Named", "a")):
            scale = number

        return [describe(value) for value in (Data(), Private, Choice.A, Named(1))]

    assert values(2) == values(2) and not set(values(2)) & set(values(3))
    assert not any(UNRESOLVED in text for text in values(2))
