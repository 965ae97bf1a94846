"""One entry of a table, and its form in JSON."""

import ast
import dataclasses
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from cachetune.core import Key

Value = bool | int | float | str | tuple["Value", ...] | None
Pairs = tuple[tuple[str, Value], ...]
"""Values by name, sorted. Those that are known only by position are named `#00`, `#01` and so on."""

SOURCE_LENGTH = 12
DEFAULTS = {"num_warps": 4, "num_stages": 3}
"""What `triton.Config` takes for these."""
_UNSET = {"num_ctas": (1, None), "maxnreg": (None,), "ir_override": (None,), "pre_hook": (None,)}
_SCALARS = (type(None), bool, int, str)
_TEXTS = ("gpu", "device", "options", "shapes", "source", "triton", "note")
_FIELDS = frozenset({"kernel", "key", "config", "us", "dtypes", "verified", *_TEXTS})
_DEEPEST = 8


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """docs/tables.md describes the fields. An empty one fits any call."""

    kernel: str
    config: Pairs
    key: Pairs | None = None
    dtypes: Pairs = ()
    gpu: str = ""
    device: str = ""
    options: str = ""
    us: float | None = None
    shapes: str = ""
    source: str = ""
    triton: str = ""
    verified: bool | str = False
    note: str = ""
    path: str = dataclasses.field(default="", compare=False)
    line: int = dataclasses.field(default=0, compare=False)

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}" if self.line else self.path

    @property
    def slot(self) -> tuple[Any, ...]:
        """Equal for entries that answer the same calls."""
        return self.kernel, model(self.gpu), self.device, self.key, self.dtypes, self.options


def model(gpu: str) -> str:
    """Other tools write a GPU's name with underscores."""
    return re.sub(r"[\W_]+", "", gpu).lower()


def plain(value: Any, depth: int = 0) -> Value:
    """Raises `ValueError` for what is not a number, text, a truth value, `None` or a list of those."""
    if type(value) in _SCALARS or (type(value) is float and math.isfinite(value)):
        return value
    if type(value) in (list, tuple) and depth < _DEEPEST:
        return tuple([plain(item, depth + 1) for item in value])
    raise ValueError(f"{value!r:.40} is not a finite number, text, true, false, null or a list of those")


def value_of(text: str) -> Value:
    """From a key's text for it. What is no literal, such as `tl.float16`, stays text."""
    try:
        return int(text) if text.isdecimal() else plain(ast.literal_eval(text))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text


def by_name(values: Mapping[str, Any]) -> Pairs:
    return tuple([(name, plain(values[name])) for name in sorted(values)])


def by_position(values: Iterable[Any]) -> Pairs:
    return tuple([(f"#{place:02}", plain(value)) for place, value in enumerate(values)])


def is_positional(pairs: Pairs) -> bool:
    return bool(pairs) and pairs[0][0] == "#00"


def split_tritons_key(items: Iterable[Any]) -> tuple[Pairs, Pairs]:
    """Triton's key for a call is its key values and then its dtypes, all without names."""
    values, count = list(items), 0
    while count < len(values) and str(values[-1 - count]).startswith("torch."):
        count += 1
    end = len(values) - count
    return by_position(values[:end]), by_position(values[end:])


def key_of(key: Key) -> Pairs:
    return tuple([(name, value_of(text)) for name, text in sorted(key.values.items())])


def dtypes_of(key: Key) -> Pairs:
    terms = (term.partition(": *") for term in key.parts.get("dtypes", "").split(", ") if term)
    return by_name({name: kind for name, _, kind in terms})


def config_of(values: Mapping[str, Any]) -> Pairs:
    """With Triton's defaults spelled out, and without the rare options that are not set."""
    given = {name: value for name, value in values.items() if value not in _UNSET.get(name, ())}
    return by_name({**DEFAULTS, **given})


def config_of_trial(parameters: Mapping[str, Any]) -> Pairs:
    """A trial has a tuple as text."""
    values = dict(parameters)
    for name, value in parameters.items():
        if type(value) is str and value.startswith(("(", "[")):
            values[name] = value_of(value)
    return config_of(values)


def as_json(pairs: Pairs) -> dict[str, Value] | list[Value]:
    if is_positional(pairs):
        return [value for _, value in pairs]
    return dict(sorted(pairs, key=lambda pair: (pair[0] in DEFAULTS, pair[0] == "num_stages")))


def as_text(pairs: Pairs | None) -> str:
    shown = {} if pairs is None else as_json(pairs)
    if isinstance(shown, list):
        return ", ".join(map(str, shown))
    return ", ".join(f"{name}={value}" for name, value in shown.items())


def fields_of(entry: Entry) -> dict[str, Any]:
    """What a reader looks for comes first."""
    fields: dict[str, Any] = {"kernel": entry.kernel, "gpu": entry.gpu}
    fields["key"] = None if entry.key is None else as_json(entry.key)
    fields["config"] = as_json(entry.config)
    fields["us"] = entry.us
    fields["dtypes"] = as_json(entry.dtypes)
    for name in ("options", "device", "shapes", "source", "triton", "verified", "note"):
        fields[name] = getattr(entry, name)
    return {name: value for name, value in fields.items() if value or (name == "key" and value is not None)}


def _pairs(fields: Mapping[str, Any], name: str) -> Pairs | None:
    given = fields.get(name)
    if given is None:
        return None
    if type(given) not in (dict, list):
        raise ValueError(f"{name!r} must be an object, not {given!r:.40}")
    return by_name(given) if type(given) is dict else by_position(given)


def _config(given: Any) -> Pairs:
    if type(given) is not dict or not given:
        raise ValueError("it needs 'config', an object of constexprs and launch options")
    for name in ("num_warps", "num_stages", "num_ctas", "maxnreg"):
        value = given.get(name)
        if value is not None and (type(value) is not int or value < 0):
            raise ValueError(f"{name!r} must be a whole number, not {value!r:.40}")
    return config_of(given)


def from_fields(fields: Any, path: str = "", line: int = 0) -> Entry:
    """Raises `ValueError`, which says what is wrong."""
    if type(fields) is not dict:
        raise ValueError("an entry must be a JSON object")
    if not _FIELDS.issuperset(fields):
        raise ValueError(f"it has the unknown field {min(fields.keys() - _FIELDS)!r:.40}")
    kernel, us, verified = fields.get("kernel"), fields.get("us"), fields.get("verified") or False
    if type(kernel) is not str or not kernel:
        raise ValueError("it needs 'kernel', a kernel's name")
    if us is not None and (type(us) not in (int, float) or not 0 < us < 1e18):
        raise ValueError(f"'us' must be a positive number of microseconds, not {us!r:.40}")
    if type(verified) not in (bool, str):
        raise ValueError(f"'verified' must be true or text, not {verified!r:.40}")
    texts = {name: fields[name] for name in _TEXTS if fields.get(name) is not None}
    for name, text in texts.items():
        if type(text) is not str:
            raise ValueError(f"{name!r} must be text, not {text!r:.40}")
    config, key, dtypes = _config(fields.get("config")), _pairs(fields, "key"), _pairs(fields, "dtypes")
    return Entry(kernel, config, key, dtypes or (), us=us, verified=verified, path=path, line=line, **texts)
