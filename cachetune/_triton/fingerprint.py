"""Stable text for values, and a digest of a kernel with everything that its compile can read.

Paths, line numbers, addresses, comments and layout stay out, so that keys agree between processes and
machines. Where the text may not pin the code down it is incomplete, and binaries are keyed on their IR.

The text is complete for data, classes without plain Python methods, jitted and constexpr functions, Triton's
own language, and pure modules such as `math`. Anything else costs a front-end run for each binary at each
start. A module that a constexpr function imports counts by its file, and is not imported to make a key.
"""

import dataclasses
import functools
import numbers
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from cachetune._triton import former, hooks
from cachetune._triton.describer import PLAIN, UNRESOLVED as UNRESOLVED
from cachetune._triton.functions import FunctionDescriber
from cachetune._triton.origins import is_interpreted as is_interpreted, is_jitted as is_jitted
from cachetune.core import digest_of, outlines
from cachetune.core.guards import Guard, hold


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    function: Any
    digest: str
    complete: bool
    """The digest pins down all that the kernel reads."""
    guards: tuple[Guard, ...]
    """What a warm launch checks."""
    checks: tuple[Guard, ...]
    """Further guards, such as those on Triton's own modules, which are checked before a key is made."""
    sources: list[str]
    """The text of the kernel and of each callee."""
    formerly_blind: bool
    """The first release's digest missed something that the kernel reads."""
    formerly_unwatched: bool
    """The first release missed edits in place, after which it stored binaries under the unedited key."""
    formerly_doubtful: bool
    """It could have missed an edit, though such edits are rare."""
    parts: Mapping[str, str]
    """What the digest is of."""

    def holds(self) -> bool:
        return hold(self.guards) and hold(self.checks)

    @functools.cached_property
    def nameless_digest(self) -> str:
        """Equal for kernels that differ in their own name alone."""
        unnamed = re.sub(r"\bdef\s+\w+", "def _", self.sources[0], count=1)
        with hooks.language_lock():
            outline = outlines.outline_of(unnamed)
        outlines.save()
        return digest_of({**self.parts, "<source>": outline.digest})

    @functools.cached_property
    def former(self) -> former.Fingerprint:
        """As the first release took it. Ask only while this one holds."""
        return former.fingerprint(self.function)


def fingerprint(function: Any) -> Fingerprint:
    describer = FunctionDescriber()
    parts = describer.jitted_parts(function)
    outlines.save()
    guards, checks = tuple(describer.guards.values()), tuple(describer.checks.values())
    return Fingerprint(
        function,
        digest_of(parts),
        describer.complete,
        guards,
        checks,
        list(describer.sources.values()),
        formerly_blind=describer.unseen,
        formerly_unwatched=describer.mutable,
        formerly_doubtful=describer.doubtful,
        parts=parts,
    )


class Listing(NamedTuple):
    """Named values as one text."""

    text: str
    complete: bool
    guards: tuple[Guard, ...]
    formerly_blind: bool
    formerly_doubtful: bool


def listing(values: Mapping[str, Any]) -> Listing:
    describer = FunctionDescriber()
    text = ", ".join(f"{name}={describer.text(value)}" for name, value in values.items())
    outlines.save()
    guards = (*describer.guards.values(), *describer.checks.values())
    return Listing(text, describer.complete, guards, describer.unseen, describer.doubtful)


class _Described(NamedTuple):
    value: Any
    text: str
    guards: tuple[Guard, ...]


# Each new call describes the dtypes, enums and functions among its arguments.
_described: dict[int, _Described] = {}
_formerly_described: dict[int, _Described] = {}
_MOST_DESCRIBED = 256


def _remember(table: dict[int, _Described], value: Any, text: str, describer: FunctionDescriber) -> None:
    if describer.complete and type(value) not in (tuple, list, dict, set):
        if len(table) >= _MOST_DESCRIBED:
            table.clear()
        watched = (*describer.guards.values(), *describer.checks.values())
        table[id(value)] = _Described(value, text, watched)


def describe(value: Any) -> str:
    """Text that is equal for equal values and tells `1`, `1.0` and `True` apart."""
    if type(value) in PLAIN:
        return repr(value)
    if type(value).__module__ == "numpy" and isinstance(value, (numbers.Integral, float)):  # a size is a size
        return repr(int(value) if isinstance(value, numbers.Integral) else float(value))
    known = _described.get(id(value))
    if known is not None and hold(known.guards):
        return known.text
    describer = FunctionDescriber()
    text = describer.text(value)
    if not describer.complete and UNRESOLVED not in text:
        text = describer.unresolved(text)
    _remember(_described, value, text, describer)
    return text


def guards_of(value: Any) -> list[Guard]:
    """These hold until the value's contents, or anything that its functions read, is edited."""
    if type(value) in PLAIN:
        return []
    describer = FunctionDescriber()
    describer.text(value)
    return list(describer.guards.values())


def former_text(value: Any) -> str | None:
    """The first release's text for the value, unless that left something out."""
    if type(value) in PLAIN:
        return repr(value)
    known = _formerly_described.get(id(value))
    if known is not None and hold(known.guards):
        return known.text
    describer = FunctionDescriber()
    describer.text(value)
    if describer.unseen:
        return None
    text = former.describe(value)
    _remember(_formerly_described, value, text, describer)
    return text
