"""A small code generator: it turns a torch function into one fused Triton kernel, tuned by cachetune.

The function's inputs are contiguous fp32 matrices of one shape, or vectors with a value for each column.
It may use the operations in `ELEMENTWISE`, and `sum` and `amax` over the last axis with `keepdim=True`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.fx
import triton

import cachetune
from cachetune.heuristics import grid

ELEMENTWISE = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "truediv": "{0} / {1}",
    "neg": "-{0}",
    "exp": "tl.exp({0})",
    "relu": "tl.maximum({0}, 0.0)",
    "rsqrt": "tl.rsqrt({0})",
    "sigmoid": "tl.sigmoid({0})",
}


@dataclasses.dataclass(frozen=True)
class Reducer:
    neutral: str
    combine: str
    function: str


REDUCERS = {
    "sum": Reducer("0.0", "{0} + {1}", "tl.sum"),
    "amax": Reducer("float('-inf')", "tl.maximum({0}, {1})", "tl.max"),
}

MODULE = """\
import triton
import triton.language as tl

from cachetune.heuristics import {generator}


@{generator}(
    size_hints={size_hints},
    meta={{"signature": {signature}}},
)
@triton.jit
def {name}({parameters}):
    {body}
"""


@dataclasses.dataclass(frozen=True)
class Fused:
    """A generated kernel, callable like the function that it came from."""

    kernel: Any
    generator: str
    shapes: Sequence[torch.Size]
    output_shape: tuple[int, int]
    sizes: Sequence[int]

    def __call__(self, *inputs: torch.Tensor) -> torch.Tensor:
        if _shapes(inputs) != self.shapes:
            raise ValueError(f"this kernel was generated for the shapes {self.shapes}")
        output = inputs[0].new_empty(self.output_shape)
        self.kernel.run(*inputs, output, *self.sizes, grid=grid(self.sizes[0]))
        return output


def fuse(function: Callable[..., torch.Tensor], examples: Sequence[torch.Tensor], folder: Path) -> Fused:
    """Import a kernel for inputs shaped like `examples`, and leave its text in `<folder>/<name>.py`."""
    shapes = _shapes(examples)
    rows, columns = shapes[0]
    *nodes, output = torch.fx.symbolic_trace(function).graph.nodes
    inputs, steps = nodes[: len(shapes)], nodes[len(shapes) :]
    result = output.args[0]
    loads = {_value(node): len(shape) == 2 for node, shape in zip(inputs, shapes, strict=True)}
    reductions = [node for node in steps if _operation(node) in REDUCERS]
    if not reductions:
        generator, sizes = "pointwise", [rows * columns]
        body = _pointwise_body(loads, steps, result, columns)
    elif reductions == [result] == steps[-1:]:
        generator, sizes = "reduction", [rows, columns]
        body = _looped_body(loads, steps)
    else:
        generator, sizes = "persistent_reduction", [rows, columns]
        body = _persistent_body(loads, steps, result, columns)

    pointers = [f"{name}_ptr" for name in (*loads, "out")]
    counts = ["xnumel", "rnumel"][: len(sizes)]
    blocks = ["XBLOCK", "RBLOCK"] if generator == "reduction" else ["XBLOCK"]
    source = MODULE.format(
        generator=generator,
        size_hints=sizes,
        signature=dict(enumerate(["*fp32"] * len(pointers) + ["i32"] * len(counts))),
        name=function.__name__,
        parameters=", ".join([*pointers, *counts, *(f"{block}: tl.constexpr" for block in blocks)]),
        body="\n    ".join(body),
    )
    (folder / f"{function.__name__}.py").write_text(source)
    kernel = getattr(cachetune.load_source(source), function.__name__)
    return Fused(kernel, generator, shapes, (rows, 1 if _is_per_row(result) else columns), sizes)


def _shapes(inputs: Sequence[torch.Tensor]) -> list[torch.Size]:
    shapes = [tensor.shape for tensor in inputs]
    if not shapes or len(shapes[0]) != 2 or any(shape not in (shapes[0], shapes[0][1:]) for shape in shapes):
        raise ValueError(f"expected a matrix, then matrices like it or vectors like its rows, not {shapes}")
    if not all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in inputs):
        raise ValueError("every input must be contiguous and of dtype float32")
    return shapes


def _operation(node: torch.fx.Node) -> str:
    name = getattr(node.target, "__name__", node.target)
    if name in REDUCERS:
        if node.args[1:] != (-1,) or node.kwargs != {"keepdim": True}:
            raise ValueError(f"write this reduction as {name}(-1, keepdim=True)")
    elif name not in ELEMENTWISE or node.kwargs:
        raise ValueError(f"cannot generate code for {node.format_node()}")
    return name


def _is_per_row(node: torch.fx.Node) -> bool:
    if node.op == "placeholder":
        return False
    return _operation(node) in REDUCERS or all(map(_is_per_row, node.all_input_nodes))


def _value(operand: Any) -> str:
    return f"v_{operand.name}" if isinstance(operand, torch.fx.Node) else f"float('{operand}')"


def _loads(loads: dict[str, bool], column: str) -> list[str]:
    return [
        f"{name} = tl.load({name}_ptr + {'index' if is_matrix else column}, mask=mask, other=0.0)"
        for name, is_matrix in loads.items()
    ]


def _masked(node: torch.fx.Node) -> str:
    return f"tl.where(mask, {_value(node.args[0])}, {REDUCERS[_operation(node)].neutral})"


def _statement(node: torch.fx.Node) -> str:
    name = _operation(node)
    if name in REDUCERS:
        return f"{_value(node)} = {REDUCERS[name].function}({_masked(node)}, 1)[:, None]"
    return f"{_value(node)} = {ELEMENTWISE[name].format(*map(_value, node.args))}"


def _pointwise_body(
    loads: dict[str, bool], steps: list[torch.fx.Node], result: torch.fx.Node, columns: int
) -> list[str]:
    return [
        "index = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)",
        "mask = index < xnumel",
        *_loads(loads, f"index % {columns}"),
        *map(_statement, steps),
        f"tl.store(out_ptr + index, {_value(result)}, mask=mask)",
    ]


_ROWS = "row = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]"
_TILE = ("index = row * rnumel + column", "mask = (row < xnumel) & (column < rnumel)")


def _looped_body(loads: dict[str, bool], steps: list[torch.fx.Node]) -> list[str]:
    *before, last = steps
    reducer = REDUCERS[_operation(last)]
    loop = [
        "column = start + tl.arange(0, RBLOCK)[None, :]",
        *_TILE,
        *_loads(loads, "column + 0 * row"),
        *map(_statement, before),
        f"partial = {reducer.combine.format('partial', _masked(last))}",
    ]
    return [
        _ROWS,
        f"partial = tl.full([XBLOCK, RBLOCK], {reducer.neutral}, tl.float32)",
        "for start in range(0, rnumel, RBLOCK):",
        *(f"    {line}" for line in loop),
        f"tl.store(out_ptr + row, {reducer.function}(partial, 1)[:, None], mask=row < xnumel)",
    ]


def _persistent_body(
    loads: dict[str, bool], steps: list[torch.fx.Node], result: torch.fx.Node, columns: int
) -> list[str]:
    index, mask = ("row", "row < xnumel") if _is_per_row(result) else ("index", "mask")
    return [
        _ROWS,
        f"column = tl.arange(0, {triton.next_power_of_2(columns)})[None, :]",
        *_TILE,
        *_loads(loads, "column + 0 * row"),
        *map(_statement, steps),
        f"tl.store(out_ptr + {index}, {_value(result)}, mask={mask})",
    ]
