"""Finds the arguments that hold the addresses which a kernel writes through."""

from cachetune._triton import access, frontend, hooks, stages
from cachetune._triton.kernel import Variant, compiler_backend


def of(variant: Variant) -> list[set[str]]:
    """For each way in which it makes such an address, the parameters whose numbers may go into that."""
    if not variant.kernel.compilable or variant.options.ir_override or hooks.needs_own_compiler():
        return [access.possible_tables(variant.signature)]  # the IR is not to be had, or is not what runs
    context = stages.new_context(compiler_backend(variant.target))
    return access.tables(stages.read(frontend.lower(variant).text, context), variant.signature)
