"""Generated modules. Each has a mark of its own, since a process imports a text only once."""

import itertools

_marks = itertools.count()

KERNEL = """
@cachetune.cached_autotune(
    [triton.Config({{"XBLOCK": size}}) for size in {sizes}],
    meta={{"signature": {{0: "*fp32", 1: "i32"}}}},
    filename=__file__,
)
@triton.jit
def {name}(out, xnumel, XBLOCK: tl.constexpr):
    index = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)
    tl.store(out + index, {value}, index < xnumel)
"""
HEADER_LINES, KERNEL_LINES = 4, 10


def kernel(name="fill", value="1.0", sizes=(16, 32)):
    return KERNEL.format(name=name, value=value, sizes=sizes)


def module(*kernels):
    header = f"# {next(_marks)}\nimport cachetune\nimport triton\nimport triton.language as tl\n"
    return header + "".join(kernels or [kernel()])
