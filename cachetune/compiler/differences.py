"""How a stored binary differs from the variant that a call needs, argument by argument."""

import dataclasses
import re
from collections.abc import Mapping

from cachetune._triton import assumptions
from cachetune._triton.assumptions import Assumption, Fact
from cachetune._triton.kernel import Variant, by_name

_INTEGER = re.compile(r"[iu](8|16|32|64)")
_CLAIMS = {  # by whether it is about a pointer
    (Fact.ONE, False): "is 1",
    (Fact.DIVISIBLE, False): "is a multiple of 16",
    (Fact.DIVISIBLE, True): "is aligned to 16 bytes",
    (Fact.SMALL, True): "has a storage of less than 2 GiB",
}
_MOST_SHOWN = 6


@dataclasses.dataclass
class Differences:
    unused: list[Assumption] = dataclasses.field(default_factory=list)
    """What the call offers and the binary does not assume."""
    unmet: list[Assumption] = dataclasses.field(default_factory=list)
    """What the binary assumes and the call does not offer."""
    unequal: list[str] = dataclasses.field(default_factory=list)
    """Types, constexprs and options, in words."""

    def __str__(self) -> str:
        claims = [f"{each.name} {_CLAIMS.get((each.fact, each.of_pointer))}" for each in self.unmet]
        found = self.unequal[:_MOST_SHOWN]
        if claims:
            found.append(f"it assumes that {' and that '.join(claims)}, which is not so in this call")
        return "; ".join(found)

    def advice(self) -> str:
        if self.unequal or any(each.fact is Fact.SMALL for each in self.unmet):
            return "Record a call like this one, and precompile it."
        flags = " ".join(dict.fromkeys(f"--vary {each.parameter}" for each in self.unmet))
        return f"`cachetune precompile {flags}` builds one that does not."


def _terms(text: str, separator: str = "=") -> dict[str, str]:
    """A part of a key, by name."""
    pieces = re.split(rf"(?:^|, )([\w\[\]]+){separator}", text)
    return dict(zip(pieces[1::2], pieces[2::2], strict=True))


def _kinds(variant: Variant, parts: Mapping[str, str]) -> list[str]:
    """The types of the run-time arguments, with tuples flattened."""
    signature = _terms(parts.get("signature", ""), ": ")
    kinds: list[str] = []
    for name in variant.kernel.runtime_names:
        text = signature.get(name, "")
        kinds += re.findall("'([^']*)'", text) if text.endswith(")") else [text]
    return kinds


def _unequal(name: str, ours: str, theirs: str) -> str:
    return f"{name} is {ours[:60]} in this call and {theirs[:60]} there"


def between(variant: Variant, stored: Mapping[str, str]) -> Differences | None:
    """`None` if their arguments do not line up. It reads a key's text, so it can propose and never prove."""
    ours = variant.key_parts
    paths = [path for path, _, _ in assumptions.run_time_values(variant)]
    our_kinds, their_kinds = _kinds(variant, ours), _kinds(variant, stored)
    if not len(paths) == len(our_kinds) == len(their_kinds):
        return None
    names = by_name(list(variant.signature), {path: path for path in paths})
    our_values, their_values = _terms(ours["constants"]), _terms(stored.get("constants", ""))
    marks = _terms(stored.get("attributes", ""))
    offered = assumptions.assumed_by(variant)
    ones = {each.name for each in offered if each.fact is Fact.ONE}
    found, assumed = Differences(), []
    for (name, path), our_kind, their_kind in zip(names.items(), our_kinds, their_kinds, strict=True):
        our_text = our_values.pop(name, our_kind)
        their_text = their_values.pop(name, "1") if their_kind == "constexpr" else their_kind
        facts = [fact for mark, fact in assumptions.ATTRIBUTES.items() if mark in marks.get(name, "")]
        if their_text == "1" and (name in ones or _INTEGER.fullmatch(our_kind)):
            facts = [Fact.ONE]
        elif their_text != ("i32" if name in ones else our_text):
            found.unequal.append(_unequal(name, our_text, their_text))
        assumed += [Assumption(path, name, fact, their_kind.startswith("*")) for fact in facts]
    our_values |= _terms(ours["options"])
    their_values |= _terms(stored.get("options", ""))
    for name, text in our_values.items():
        if their_values.get(name, text) != text:
            found.unequal.append(_unequal(name, text, their_values[name]))
    found.unused = [each for each in offered if each not in assumed]
    found.unmet = [each for each in assumed if each not in offered]
    return found
