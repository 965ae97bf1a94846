"""Tells whether a variant that is passed a 1 at run time computes what the one with a constant 1 does.

Triton makes an argument of 1 a Python integer, which follows other rules than an `i32`: `(n - 4) // 2` rounds
down and not towards zero, an int8 tensor times `n` stays int8, and a kernel can ask which of the two it has.
"""

import re
from collections.abc import Collection

from triton._C.libtriton import ir, passes

from cachetune._triton import assumptions, frontend, stages, toolchain
from cachetune._triton.assumptions import Assumption, Fact
from cachetune._triton.kernel import Variant, compiler_backend
from cachetune.core import ConfigFailure

_HEADER = re.compile(r"tt\.func public .*\{$", re.MULTILINE)
_CONSTANT = re.compile(r" *(%[\w-]+) = arith\.constant (.*)")
_VALUE = re.compile(r"%[\w-]+")


def _arguments(kind: str) -> int:
    """How many the IR has for a value. A descriptor comes with its shape and its strides."""
    if kind.startswith("tensordesc"):
        block = kind.partition("[")[2].partition("]")[0]
        return 1 + 2 * len(block.split(","))
    return int(kind != "constexpr")


def _with_ones(text: str, variant: Variant, ones: set[assumptions.Path]) -> str:
    """The IR with constants in the place of these arguments."""
    [header] = _HEADER.findall(text)
    edited, constants, position = header, "", 0
    for path, kind, _ in assumptions.run_time_values(variant):
        if path in ones:
            edited = re.sub(rf"%arg{position}: i32(, )?", "", edited).replace(", )", ")")
            constants += f"\n%arg{position} = arith.constant 1 : i32"
        position += _arguments(kind)
    return text.replace(header, edited + constants)


def _with_constants_inline(text: str) -> str:
    """Constants get their places and names in the order of folding, and each function uses names anew."""
    constants: dict[str, str] = {}
    lines = []
    for line in text.splitlines():
        constant = _CONSTANT.fullmatch(line)
        if constant is None:
            lines.append(_VALUE.sub(lambda found: constants.get(found[0], found[0]), line))
        else:
            constants[constant[1]] = constant[2]
    return "\n".join(lines)


def _folded(variant: Variant, ones: set[assumptions.Path]) -> str:
    """A digest of the IR after constants have been folded. Raises `ConfigFailure`."""
    context = stages.new_context(compiler_backend(variant.target))
    text = stages.read(frontend.lower(variant).text, context).str_nodebug()
    module = stages.read(_with_ones(text, variant, ones), context)
    manager = ir.pass_manager(context)
    (passes.gluon if variant.kernel.gluon else passes.common).add_inliner(manager)
    for add in (passes.common.add_canonicalizer, passes.common.add_cse, passes.common.add_symbol_dce):
        add(manager)
    if toolchain.VERSION < (3, 6):
        manager.run(module)
    else:
        manager.run(module, "fold")
    return frontend.ir_digest(_with_constants_inline(module.str_nodebug()))


def may_drop(variant: Variant, dropped: Collection[Assumption]) -> bool:
    """Whether the IRs are the same once these ones are folded in. Other assumptions change no meaning."""
    ones = [each for each in dropped if each.fact is Fact.ONE]
    if not ones:
        return True
    try:
        general = _folded(assumptions.without(variant, ones), {each.path for each in ones})
    except ConfigFailure:
        return False
    try:
        return general == _folded(variant, set())
    except ConfigFailure:  # as with `n.to(tl.int64)`, so there is nothing to differ from
        return True
