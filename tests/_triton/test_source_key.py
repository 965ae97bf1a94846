"""Each kind of thing that reaches a kernel's code is in its key, and comments and layout are not."""

import functools
import importlib
import os
import sys
import textwrap
import types

import numpy
import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune._triton import frontend, toolchain
from cachetune._triton.fingerprint import UNRESOLVED, describe, guards_of
from cachetune._triton.kernel import Kernel
from cachetune.core import Target, guards
from tests.kernels import blocks

HEAD = "import dataclasses, functools, os, typing, triton, triton.language as tl\n"
KERNEL = """
@triton.jit
def kernel(out, BLOCK: tl.constexpr):
    tl.store(out, {})
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a module afresh under one name, as a new start would. `beside` is the module `neighbour`."""
    folders = (tmp_path / f"start{number}" for number in range(100))

    def forget():
        sys.modules.pop("edited", None)
        sys.modules.pop("neighbour", None)

    def load(text, stored="value()", beside=""):
        folder = next(folders)
        folder.mkdir()
        (folder / "edited.py").write_text(HEAD + textwrap.dedent(text) + KERNEL.format(stored))
        (folder / "neighbour.py").write_text(beside)
        monkeypatch.syspath_prepend(folder)
        forget()
        return importlib.import_module("edited")

    yield load
    forget()


@pytest.fixture
def restored_triton():
    owners = [(owner, dict(vars(owner))) for owner in (tl, tl.extra, tl.math, tl.tensor)]
    yield
    for owner, before in owners:
        for name, value in list(vars(owner).items()):
            if name not in before:
                delattr(owner, name)
            elif value is not before[name]:
                setattr(owner, name, before[name])


def variant_of(function, block=1):
    kernel, target = Kernel(function), Target("cuda", 90)
    values = {"out": torch.zeros(1), "BLOCK": block}
    return kernel.variant(target, kernel.specialize(target, values), values, {})


def key_of(function, block=1):
    return frontend.binary_key(variant_of(function, block))[0]


def through(expression):
    return f"\n@triton.constexpr_function\ndef value():\n    {expression}\n"


# Triton refuses a function that a constexpr function names, but not one that it takes from a tuple.
HELPED = "\nHELPERS = (helper,)" + through("return HELPERS[0]()")
JITTED = "@triton.jit\ndef mine(x):\n    return x * NUMBER\n"
REACHED = {
    "a NamedTuple's default": "class P(typing.NamedTuple):\n    a: int = NUMBER" + through("return P().a"),
    "a default factory": "@dataclasses.dataclass\nclass P:\n"
    "    a: int = dataclasses.field(default_factory=lambda: NUMBER)" + through("return P().a"),
    "__post_init__": "@dataclasses.dataclass\nclass P:\n    def __post_init__(self):\n        self.a = NUMBER"
    + through("return P().a"),
    "__init__": "class P:\n    def __init__(self):\n        self.a = NUMBER" + through("return P().a"),
    "__call__": "class P:\n    def __call__(self):\n        return NUMBER" + through("return P()()"),
    "an overridden method": "class B:\n    def f(self):\n        return NUMBER\n"
    "class P(B):\n    def f(self):\n        return super().f()" + through("return P().f()"),
    "a metaclass": "class M(type):\n    def __len__(cls):\n        return NUMBER\nclass P(metaclass=M): pass"
    + through("return len(P)"),
    "an import": through("import neighbour; return neighbour.A"),
    "an import of a name": through("from neighbour import A as b; return b"),
    "an import with a fallback": through(
        "try:\n        from neighbour import A\n    except ImportError:\n        A = 0\n    return A"
    ),
    "an import of a module with a fallback": through(
        "try:\n        import neighbour as n\n    except ImportError:\n        n = None\n    return n.A"
    ),
    "an import that is then converted": through("from neighbour import A; A = int(A); return A"),
    "an import over a local": through("A = 0; from neighbour import A; return A"),
    "a global named like a local class's member": "G = NUMBER" + through("class C: G = 0\n    return G"),
    "a helper's global": "G = NUMBER\ndef helper():\n    return G" + HELPED,
    "a helper's default": "G = NUMBER\ndef helper(g=G):\n    return g" + HELPED,
    "a helper's closure": "helper = (lambda g:\n    lambda: g)(NUMBER)" + HELPED,
    "a cached helper": "G = NUMBER\n@functools.cache\ndef helper():\n    return G" + HELPED,
    "a partial": "helper = functools.partial(max, NUMBER, 0)" + HELPED,
    "a property": "class P:\n    @property\n    def a(self):\n        return self.b\np = P()\np.b = NUMBER"
    + through("return p.a"),
    "a bound method of a dict": "GET = ({'a': NUMBER}.get,)" + through("return GET[0]('a')"),
    "a wrapper": "def plus(f):\n    return functools.wraps(f)(lambda: f() + NUMBER)\n"
    "@triton.constexpr_function\n@plus\ndef value():\n    return 0\n",
    "a global named like a comprehension's variable": "g = NUMBER"
    + through("return [g for g in [0]][0] + g"),
    "what an enum's constructor adds": "import enum\nclass E(enum.Enum):\n    A = 1\n"
    "    def __init__(self, _):\n        self.a = NUMBER\nG = E.A" + through("return G.a"),
    "a namedtuple's replaced defaults": "import collections\nP = collections.namedtuple('P', 'a')\n"
    "P.__new__.__defaults__ = (NUMBER,)" + through("return P().a"),
    "a dataclass's replaced defaults": "@dataclasses.dataclass\nclass P:\n    a: int = 0\n"
    "P.__init__.__defaults__ = (NUMBER,)" + through("return P().a"),
    "an attribute of a jitted function": "@triton.jit\ndef f(): pass\nf.a = NUMBER"
    + through("return [f][0].a"),
    "an attribute of a constexpr": "G = tl.constexpr(0)\nG.a = NUMBER" + through("return G.a"),
    "a subclass of constexpr": "class C(tl.constexpr):\n    a = NUMBER\nG = C(0)" + through("return G.a"),
    "a member between underscores": "class P:\n    _a_ = NUMBER" + through("return [P][0]._a_"),
    "a class that a local shadows": "class P(typing.NamedTuple):\n    a: int = NUMBER\n"
    "@triton.jit\ndef value():\n    P = P().a\n    return P\n",
    "the order of an enum": "import enum\nE = enum.Enum('E', [('A', 3), ('B', 7)][:: (5 - NUMBER) // 2])"
    + through("return list(E)[0].value"),
    "the type of a number": "import numpy\nG = {3: numpy.float32, 7: numpy.float64}[NUMBER](1)"
    + through("return G.itemsize - 1"),
    "a list": "G = [NUMBER]" + through("return G[0]"),
    "a function on tl.extra": JITTED + "tl.extra.mine = mine\n@triton.jit\ndef value():\n"
    "    return tl.extra.mine(1.0)\n",
    "a constant on tl": "tl.MINE = tl.constexpr(NUMBER)\n@triton.jit\ndef value():\n    return tl.MINE\n",
    "a method on tl.tensor": JITTED + "tl.tensor.mine = mine\n@triton.jit\ndef value():\n"
    "    return tl.program_id(0).mine()\n",
    "a patch that Triton's own function calls": JITTED + "tl.math.exp = mine\n@triton.jit\ndef value():\n"
    "    return tl.sigmoid(tl.program_id(0) * 1.0)\n",
}
SEEN_BY_IR = ("a list", "the order of an enum", "the type of a number")


@pytest.mark.parametrize("kind", REACHED)
def test_an_edit_between_two_starts_changes_the_keys(load, restored_triton, kind):
    seen = []
    for number in ("3", "7", "3"):
        module = load(REACHED[kind].replace("NUMBER", number), beside=f"A = {number}")
        variant = variant_of(module.kernel)
        seen.append((variant.kernel.fingerprint.digest, frontend.binary_key(variant)[0]))
        assert f"constant {number}" in frontend.lower(variant).text
    assert seen[0] == seen[2]
    assert seen[0][0] != seen[1][0] and seen[0][1] != seen[1][1]
    former = key_of(module.kernel).former
    is_checked = former is None or "ir" in former.key.parts or (kind in SEEN_BY_IR and former.accepts)
    assert is_checked, "the first release's key did not see this"


UNSURE = {
    "eval": through("return eval('int(os.environ[\"SOME_VALUE\"])')"),
    "an import of a library": through("import os as o; return int(o.getenv('SOME_VALUE'))"),
    "__import__": through("return int(__import__('os').getenv('SOME_VALUE'))"),
    "a dunder attribute": "@triton.jit\ndef f(): pass"
    + through("return int(f.__globals__['os'].getenv('SOME_VALUE'))"),
}


@pytest.mark.parametrize("kind", UNSURE)
def test_what_cannot_be_followed_is_keyed_by_the_ir(load, monkeypatch, kind):
    keys = []
    for number in "343":
        monkeypatch.setenv("SOME_VALUE", number)
        keys.append(key_of(load(UNSURE[kind]).kernel))
    assert keys[0] == keys[2] != keys[1]
    assert keys[0].former is None or "ir" in keys[0].former.key.parts


def test_a_function_given_as_a_constant_is_followed_too(load, monkeypatch):
    module = load(through("return int(os.environ['SOME_VALUE'])"), stored="BLOCK()")
    keys = []
    for number in "34":
        monkeypatch.setenv("SOME_VALUE", number)
        keys.append(key_of(module.kernel, module.value))
    assert keys[0] != keys[1]


@pytest.mark.parametrize("name", ["wave", "torch._inductor.runtime.compile_tasks.abc", "torch.nn.inside"])
def test_jitted_functions_are_read_whatever_their_module_is_called(load, monkeypatch, name):
    taken = []
    for number in "37":
        beside = f"{HEAD}N = tl.constexpr({number})\n@triton.jit\ndef f():\n    return N\n"
        module = load("import neighbour", "neighbour.f()", beside)
        module.neighbour.__name__ = name
        if name == "torch.nn.inside":
            module.neighbour.__file__ = torch.nn.__file__
        monkeypatch.setitem(sys.modules, name, module.neighbour)
        taken.append(Kernel(module.kernel).fingerprint)
        assert taken[-1].complete and not taken[-1].formerly_blind
        module.neighbour.f = None
        assert not guards.hold(taken[-1].guards)
    assert taken[0].digest != taken[1].digest


def test_a_users_file_with_a_standard_name_is_no_library(load, monkeypatch):
    module = load("import neighbour", "neighbour.A", beside="A = 1")
    module.neighbour.__name__ = "wave"
    monkeypatch.setitem(sys.modules, "wave", module.neighbour)
    assert Kernel(module.kernel).fingerprint.complete


def test_a_key_imports_nothing_and_is_the_same_after_the_import(load):
    text = through("if False:\n        import neighbour\n        return neighbour.A\n    return 1")
    assert "ir" in key_of(load(text, beside="raise SystemExit").kernel).parts
    module = load(through("from neighbour import A; return A"), beside="A = 1")
    before = Kernel(module.kernel).fingerprint.digest
    assert "neighbour" not in sys.modules
    assert key_of(module.kernel).parts["source"] == Kernel(module.kernel).fingerprint.digest == before
    assert "neighbour" in sys.modules


@pytest.mark.parametrize("odd", ["S.b = weakref.proxy(D())", "S.b = Shy()", "vars(S)[1] = 2"])
def test_a_value_that_cannot_be_looked_at_is_unresolved(load, odd):
    text = "import weakref\nclass D:\n    a = 1\nclass Shy:\n    __repr__ = lambda self: 1 / 0\n"
    module = load(f"{text}S = D()\n{odd}", "BLOCK.a")
    assert "ir" in key_of(module.kernel, module.S).parts
    assert describe(module.S).startswith("<unresolved D@")


def test_arguments_that_may_compile_otherwise_do_not_pass_for_equal(load):
    assert describe(numpy.float32(1)) != describe(numpy.float64(1)) == describe(1.0)
    assert describe(numpy.int64(1)) == "1"
    assert UNRESOLVED in describe(load("S = {}" + through("S[0] = 1")).value)


def test_an_annotation_that_triton_evaluates_is_read(load):
    text = "KIND = {}\n@triton.jit\ndef value(a: KIND = 1):\n    return a\n"
    first, second = (Kernel(load(text.format(kind)).kernel) for kind in ("tl.constexpr", "tl.int32"))
    assert first.fingerprint.digest != second.fingerprint.digest


def test_ordinary_code_needs_no_front_end_for_its_key(load):
    text = """
    import math
    from triton.language.extra import libdevice
    class Shape(typing.NamedTuple):
        rows: int = 2
    SHAPE = tl.constexpr(Shape())
    time = os

    @triton.constexpr_function
    def factor(n):
        import math as m
        return max(m.ceil(n / 2), math.floor(math.pi), *[i for i in range(2)])

    @triton.jit
    def value(x: "torch.Tensor", y: tl.constexpr = 2):
        time = tl.sum(tl.arange(0, 2)).to(tl.float32)
        return tl.maximum(libdevice.exp(time), factor(SHAPE.rows), tl.PropagateNan.ALL)
    """
    taken = Kernel(load(text, stored="value(1)").kernel).fingerprint
    assert taken.complete and not taken.formerly_blind
    assert not any(owner is vars(tl) for owner, _, _ in taken.guards)


IN_PLACE = {
    "a list": ("S = tl.constexpr([1.0])", "S[0]", "S.value[0] = 5.0"),
    "a wrapper": ("S = tl.constexpr(1.0)", "S", "S.value = 5.0"),
    "a nested dict": ("S = {'a': [1.0]}" + through("return S['a'][0]"), "value()", "S['a'][0] = 5.0"),
    "a set": ("S = {1.0}" + through("return max(S)"), "value()", "S.add(5.0)"),
    "a dataclass": (
        "@dataclasses.dataclass(unsafe_hash=True)\nclass D:\n    a: float\nS = tl.constexpr(D(1.0))",
        "S.a",
        "S.value.a = 5.0",
    ),
    "an object behind a property": (
        "class D:\n    b = 1.0\n    a = property(lambda self: self.b)\nS = D()" + through("return S.a"),
        "value()",
        "S.b = 5.0",
    ),
    "an attribute of an object's class": (
        "class D:\n    a = 1.0\nS = D()" + through("return S.a"),
        "value()",
        "D.a = 5.0",
    ),
    "a slot": (
        "class D:\n    __slots__ = ('a',)\nS = D()\nS.a = 1.0" + through("return S.a"),
        "value()",
        "S.a = 5.0",
    ),
    "an attribute that was missing": (
        "class D: pass\nS = D()" + through("return getattr(S, 'a', 1.0)"),
        "value()",
        "S.a = 5.0",
    ),
    "a global that was missing": (
        through("try:\n        return S\n    except NameError:\n        return 1.0"),
        "value()",
        "S = 5.0",
    ),
    "a namespace": ("import argparse\nS = tl.constexpr(argparse.Namespace(a=1.0))", "S.a", "S.value.a = 5.0"),
    "a deque": ("import collections\nS = tl.constexpr(collections.deque([1.0]))", "S[0]", "S.value[0] = 5.0"),
    "a library's object": (
        "import collections\nS = tl.constexpr(collections.UserList([1.0]))",
        "S[0]",
        "S.value[0] = 5.0",
    ),
    "an inherited attribute": (
        "class B:\n    a = 1.0\nclass C(B): pass\nS = tl.constexpr(C)",
        "S.a",
        "C.a = 5.0",
    ),
    "a default": (
        "@triton.constexpr_function\ndef value(a=1.0):\n    return a",
        "value()",
        "value.fn.__defaults__ = (5.0,)",
    ),
    "an object with a setter": (
        "class C:\n    def put(self, a):\n        self.d[0] = a\nS = tl.constexpr(C())\nS.value.d = [1.0]",
        "S.d[0]",
        "S.value.put(5.0)",
    ),
    "a dict that the function adds to": (
        "S = {'a': 1.0}" + through("S['b'] = 0\n    return S['a']"),
        "value()",
        "S['a'] = 5.0",
    ),
    "an imported value": (
        through("from neighbour import A; return A"),
        "value()",
        "import neighbour; neighbour.A = 5.0",
    ),
    "an alias of a module": (
        "import neighbour\nlib = neighbour\nother = type(os)('other')\nother.A = 5.0",
        "lib.A",
        "lib = other",
    ),
}


@pytest.mark.parametrize("kind", IN_PLACE)
def test_a_warm_launch_follows_an_edit_and_the_store_stays_right(load, driver, kind):
    text, stored, edit = IN_PLACE[kind]
    out = torch.zeros(2)

    def constant(tuned, tensor):
        return "5" if "5.000000e+00" in tuned[(1,)](tensor).asm["ttir"] else "1"

    module = load(text, stored, beside="A = 1.0")
    tuned = cachetune.cached_autotune(blocks(1))(module.kernel)
    assert [constant(tuned, out) for _ in range(2)] == ["1", "1"]
    exec(edit, vars(module))
    assert [constant(tuned, out), constant(tuned, out[1:])] == ["5", "5"]
    unedited = cachetune.cached_autotune(blocks(1))(load(text, stored, beside="A = 1.0").kernel)
    assert [constant(unedited, out), constant(unedited, out[1:])] == ["1", "1"]


@pytest.mark.parametrize("kind", ["a wrapper", "an inherited attribute"])
def test_a_binary_of_the_first_release_is_checked_if_it_has_its_stages(load, kind):
    text, stored, edit = IN_PLACE[kind]
    module = load(text, stored)
    sound = frontend.lower(variant_of(module.kernel)).text
    exec(edit, vars(module))
    edited = frontend.lower(variant_of(module.kernel)).text
    accepts = key_of(load(text, stored).kernel).former.accepts
    assert [accepts(stages) for stages in ({"source": sound}, {"source": edited}, {})] == [True, False, True]


EDITING = """
import sys, torch, triton, triton.language as tl, cachetune
S = tl.constexpr([1.0])

@cachetune.autotune([triton.Config({"BLOCK": size}) for size in (1, 2)], key=[])
@triton.jit
def kernel(out, BLOCK: tl.constexpr):
    tl.store(out, S[0])

def run(out):
    kernel[(1,)](out)
    print(out[0].item())

out = torch.zeros(2, device="cuda")
run(out), run(out)
if sys.argv[1:]:
    S.value[0] = 5.0
run(out), run(out[1:])
"""


@pytest.mark.gpu
def test_an_edit_in_place_on_a_gpu_reaches_no_other_process(script):
    assert script(EDITING, "edit").stdout.split() == ["1.0", "1.0", "5.0", "5.0"]
    assert script(EDITING).stdout.split() == ["1.0"] * 4


def test_a_variant_is_never_compiled_from_other_state_than_its_key(load):
    module = load("S = tl.constexpr([1.0])", "S[0]")
    variant = variant_of(module.kernel)
    before = frontend.binary_key(variant)[0]
    module.S.value[0] = 5.0
    with pytest.raises(cachetune.CachetuneError, match="edited while it was being compiled"):
        frontend.lower(variant)
    assert frontend.binary_key(variant)[0] != before
    assert "5.000000e+00" in frontend.lower(variant).text


def test_a_patch_of_triton_after_a_first_key_changes_the_next(load, restored_triton):
    module = load(JITTED.replace("NUMBER", "3"), "tl.exp(1.0)")
    kernel = Kernel(module.kernel)
    before = kernel.fingerprint.digest
    tl.exp = module.mine
    assert kernel.fingerprint.digest != before


def test_a_callee_named_like_a_method_of_lists_is_still_read(load):
    beside = "import triton\n@triton.jit\ndef update(x):\n    return x + {}"
    text = "import neighbour\n@triton.jit\ndef value():\n    neighbour.update(1)\n    return 1\n"
    first, second = (Kernel(load(text, beside=beside.format(n)).kernel).fingerprint for n in (1, 2))
    assert first.digest != second.digest and first.complete


def test_guards_of_a_value_cover_its_functions_globals_and_its_contents(load):
    module = load("S = [1.0]" + through("return S[0]"))
    value = [module.value, {"a": 1}]
    for edit in (lambda: module.S.append(2), lambda: value[1].clear(), value.reverse):
        watched, text = guards_of(value), describe(value)
        assert guards.hold(watched)
        edit()
        assert not guards.hold(watched) and describe(value) != text


def test_an_argument_that_is_edited_gets_a_new_text(load):
    module = load("G = 1\nclass P(typing.NamedTuple):\n    a: list" + through("return G"))
    value, texts = module.P([module.value]), set()
    for edit in ("pass", "G = 2", "P.b = 1", "P.b = 2", "P.f = classmethod(abs)", "P.f = classmethod(len)"):
        exec(edit, vars(module))
        assert describe(value) == describe(value) not in texts
        texts.add(describe(value))


TERSE = """
def helper(n):
    return n+1
HELPERS=(helper,)
@triton.constexpr_function
def number():
    return {}(1)
@triton.jit
def value():
    tl.device_assert(tl.program_id(0)<9,'few')
    return number()
"""
WORDY = '''
# A comment.
def helper(n):
    """Adds one."""
    return n + 1  # here

HELPERS = (helper,)

@triton.constexpr_function
def number():
    "Two."
    return {}(
        1,
    )

@triton.jit
def value():
    """Two lines
    of text."""
    # and a comment
    tl.device_assert((tl.program_id(0) < 0x9), "few")

    return (number())
'''


@pytest.mark.parametrize("called", ["abs", "HELPERS[0]"])
def test_comments_docstrings_and_layout_are_in_no_key(load, monkeypatch, called):
    monkeypatch.setattr(triton.knobs.runtime, "debug", True)
    terse, wordy = (key_of(load(text.format(called)).kernel) for text in (TERSE, WORDY))
    assert terse == wordy
    assert ("ir" in terse.parts) == (called != "abs")


def test_the_irs_digest_keeps_texts_and_drops_places_and_callees_names():
    def digest(callee="a.f", line=1, prefix="x loc(#loc)"):
        return frontend.ir_digest(
            f'#loc = loc("k.py":{line}:0)\ntt.print "{prefix}" loc("x"("k.py":{line}:0))\n'
            f'tt.call @"{callee}"() loc(callsite(#loc{line} at #loc))\n'
            f'tt.func private @"{callee}"() loc(#loc)'
        )

    assert digest() == digest(callee="b.f_0x7f00", line=22)
    assert len({digest(), digest(prefix="x"), digest(prefix="x  loc(#loc)")}) == 3


@pytest.mark.parametrize("named", ["os.environ.get", "os.environ", "dict(os.environ)", "os.environb.items()"])
def test_the_environment_is_in_no_reason_and_no_key(load, monkeypatch, named):
    for name in [name for name in os.environ if name not in ("CACHETUNE_DIR", "PATH")]:
        monkeypatch.delenv(name)  # a long reason is cut short, which would hide the last variables
    for name in ("A_TOKEN", "Z_TOKEN"):
        monkeypatch.setenv(name, "hunter'2\\x")
    module = load(through(f"raise ValueError(repr(ValueError({named})))"))
    with pytest.raises(cachetune.core.ConfigFailure) as raised:
        key_of(module.kernel)
    assert "Error(" in str(raised.value)
    assert "hunter" not in str(raised.value) and os.environ["PATH"] not in str(raised.value)


def test_a_value_that_leads_to_the_environment_does_not_show_it():
    small = type(os.environ)({"TOKEN": "hunter2"}, str, str, str, str)
    values = [small, small.get, small.items(), functools.partial(small.get), types.SimpleNamespace(e=small)]
    assert not any("hunter" in describe(value) for value in values)


def test_hash_configs_is_the_same_in_two_processes(script):
    text = """
    import functools, triton, cachetune
    @triton.constexpr_function
    def f():
        return 1
    class Own:
        pass
    for value in (f, (f, 1), Own(), object(), lambda: 1, functools.partial(f), {"a", "b", "c", "d"}):
        print(cachetune.hash_configs([triton.Config({"A": value})]))
    """
    first, second = (script(text, PYTHONHASHSEED=seed).stdout.split() for seed in "12")
    assert first == second and len(set(first)) == 7


@pytest.mark.parametrize(
    ("folder", "tag", "keys"),
    [
        ("triton-{}", "manylinux_2_28_x86_64", 1),
        ("pytorch_triton-{}+git1a2b3c4d", "manylinux_2_28_x86_64", 2),
        ("triton-{}.dev20260101", "manylinux_2_28_x86_64", 2),
        ("triton-{}", "linux_x86_64", 2),
    ],
)
def test_only_a_released_wheels_version_stands_for_its_library(tmp_path, monkeypatch, folder, tag, keys):
    metadata = tmp_path / f"{folder.format(triton.__version__)}.dist-info"
    metadata.mkdir()
    (metadata / "WHEEL").write_text(f"Wheel-Version: 1.0\nTag: cp311-cp311-{tag}\n")
    monkeypatch.setattr(toolchain, "ROOT", tmp_path / "triton")
    found = set()
    for library in "ab":
        (metadata / "RECORD").write_text(
            f"triton/a.py,sha256=p,1\ntriton/_C/libtriton.so,sha256={library},1\n"
        )
        found.add(toolchain.toolchain.__wrapped__())
    assert len(found) == keys
