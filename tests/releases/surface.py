"""The public surface, as one fact a line.

An addition only adds lines, and a removal or a change takes one away. `f(2: x=None)` is an optional
parameter at position 2, `f(2: x, /)` a positional-only one, and `f(*, x=None)` a keyword-only one.
`f needs (a, b)` lists those without a default, so that a new one of that kind is a change.
"""

import dataclasses
import enum
import inspect
import re
import typing

import torch
import triton

import cachetune
from cachetune import heuristics
from tests.releases import kernels
from tests.releases.common import ROOT, command, python

OPERATORS = ("__call__", "__getitem__", "__len__", "__iter__", "__enter__", "__exit__")
KEPT_FROM_TRITON = (
    "bench_time",
    "best_config",
    "cache",
    "configs",
    "configs_timings",
    "fn",
    "prune_configs",
    "run",
    "warmup",
)
CHOICES = {
    "mode": ("tune", "background", "frozen", "strict"),
    "backend": ("auto", "gpu", "interpreter"),
    "log": ("error", "warning", "info", "debug"),
}


def shown(value):
    return f"{type(value).__name__}.{value.name}" if isinstance(value, enum.Enum) else repr(value)


def parameter_text(position, parameter):
    name = parameter.name
    if parameter.default is not parameter.empty:
        name += f"={shown(parameter.default)}"
    return {
        parameter.POSITIONAL_ONLY: f"{position}: {name}, /",
        parameter.POSITIONAL_OR_KEYWORD: f"{position}: {name}",
        parameter.VAR_POSITIONAL: f"{position}: *{name}",
        parameter.KEYWORD_ONLY: f"*, {name}",
        parameter.VAR_KEYWORD: f"**{name}",
    }[parameter.kind]


def signature(label, function, *, unbound=False):
    parameters = list(inspect.signature(function).parameters.values())
    if unbound:
        parameters = parameters[1:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    needed = sorted(p.name for p in named if p.default is p.empty)
    yield f"{label} needs ({', '.join(needed)})"
    for position, parameter in enumerate(parameters):
        yield f"{label}({parameter_text(position, parameter)})"


def public_names(value):
    return [name for name in dir(value) if not name.startswith("_")]


def members(label, value, names=None):
    for name in public_names(value) if names is None else names:
        yield f"{label}.{name}"
        method = getattr(type(value), name, None)
        if inspect.isfunction(method):
            yield from signature(f"{label}.{name}", method, unbound=True)
    for name in OPERATORS:
        if name in dir(value):
            yield f"{label}.{name}"


def bases(label, kind):
    """Those that a user can name: cachetune's public classes, and other packages' classes."""
    for base in kind.__mro__[1:-1]:
        package = base.__module__.partition(".")[0]
        if package != "cachetune" or base.__name__ in cachetune.__all__:
            yield f"{label} derives from {base.__name__}"


def definition(name, value):
    if not isinstance(value, type):
        yield from signature(name, value)
    elif issubclass(value, enum.Enum):
        yield f"{name} is an Enum"
        for member in value:
            yield f"{name}.{member.name} = {member.value!r}"
    elif issubclass(value, BaseException):
        yield from bases(name, value)
    elif value is cachetune.Strategy:
        yield from signature("Strategy.propose", value.propose, unbound=True)
    else:
        yield from signature(name, value)
        if dataclasses.is_dataclass(value):
            yield f"{name} is a dataclass"


def names():
    for name in cachetune.__all__:
        yield f"cachetune.{name}"
        yield from definition(name, getattr(cachetune, name))
    for name in heuristics.__all__:
        yield f"cachetune.heuristics.{name}"
        yield from definition(f"heuristics.{name}", getattr(heuristics, name))


def tuners():
    x = torch.ones(16)
    keyed = cachetune.autotune(kernels.blocks()[:2], key=["n"])(kernels.double)
    keyed[kernels.grid](x, torch.empty_like(x), 16)
    stock = triton.autotune(kernels.blocks(), key=["n"])(kernels.double)
    own = {*public_names(keyed)} - {*public_names(stock)}
    kept = {*public_names(keyed)} & {*KEPT_FROM_TRITON}
    yield from members("autotune()", keyed, sorted(own | kept))
    if isinstance(keyed, type(stock)):
        yield "autotune() is a Triton Autotuner"

    cached = cachetune.cached_autotune(kernels.blocks()[:1], kernels.META)(kernels.double)
    cached.precompile()
    if isinstance(cached, cachetune.CachingAutotuner):
        yield "cached_autotune() is a CachingAutotuner"
    yield from members("CachingAutotuner", cached)
    yield from members("CachingAutotuner.launchers[0]", cached.launchers[0])


def objects(folder):
    with cachetune.configure(backend="interpreter", dir=folder / "surface-store"):
        yield from tuners()
    yield from members("stats()", cachetune.stats())
    yield from members("configure()", cachetune.configure())
    yield from members("Space", cachetune.Space(BLOCK=[1]))
    yield from members("ModelGuided", cachetune.ModelGuided())
    yield from members("CoordinateDescent", cachetune.CoordinateDescent())
    yield from members("SearchState", cachetune.SearchState([], {}, [], 1))
    yield from members("Manifest", cachetune.Manifest(folder / "surface.jsonl"))
    with cachetune.record(folder / "surface.jsonl") as manifest:
        yield from members("record()", manifest)
    with cachetune.compilation_tuning() as search:
        yield from members("compilation_tuning()", search)
    # Entering a profile takes a GPU, so the class of its result is found from the annotation.
    result_class = typing.get_args(typing.get_type_hints(cachetune.profile)["return"])[0]
    yield from members("profile()", result_class())


def settings():
    """No public function gives a default, so those come from the documented table."""
    table = (ROOT / "docs" / "settings.md").read_text().partition("| Setting |")[2].partition("\n\n")[0]
    for row in table.splitlines()[2:]:
        cells = [cell.strip().replace("`", "") for cell in row.split("|")]
        row_names = cells[1].split(", ")
        defaults = cells[2].split(", ") if len(row_names) > 1 else [cells[2]]
        for name, default in zip(row_names, defaults, strict=True):
            with cachetune.configure(**{name: None}):
                yield f"setting {name}"
            if not default.startswith("See "):
                yield f"setting {name} defaults to {default}"
    for name, choices in CHOICES.items():
        for choice in choices:
            with cachetune.configure(**{name: choice}):
                yield f"setting {name} takes {choice}"


def flags(label, text):
    for entry in re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE):
        takes_value = re.search(r"[ =][^-]", entry) is not None
        for flag in re.findall(r"(?:^|, )(-[\w-]+)", entry):
            yield f"{label} {flag}" + (" VALUE" if takes_value else "")
            for choices in re.findall(r"\{(.*?)\}", entry)[:1]:
                yield from (f"{label} {flag} {choice}" for choice in choices.split(","))


def operands(label, text):
    """The usage line without its flags."""
    usage = text.splitlines()[0].removeprefix(f"usage: {label}")
    rest = re.sub(r" \[-(?:[^\[\]]|\[[^\]]*\])*\]", "", usage)
    yield f"{label} takes ({rest.strip()})"


def command_line():
    text = command("--help")
    yield from flags("cachetune", text)
    for name in re.findall(r"^    (\w+)", text, re.MULTILINE):
        details = command(name, "--help")
        yield from operands(f"cachetune {name}", details)
        yield from flags(f"cachetune {name}", details)


def pytest_plugin(folder):
    text = python("-m", "pytest", "--help", cwd=folder)
    yield from flags("pytest", "\n".join(re.findall(r"^  --cachetune.*", text, re.MULTILINE)))
    text = python("-m", "pytest", "--fixtures", cwd=folder)
    for name in re.findall(r"^cachetune_\w+", text, re.MULTILINE):
        yield f"pytest fixture {name}"


def everything(folder):
    """`folder` is an empty one, for scratch files."""
    return [*pytest_plugin(folder), *command_line(), *settings(), *names(), *objects(folder)]
