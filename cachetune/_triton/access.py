"""Finds, in a kernel's IR, which arguments' memory it may read and write.

Each value is labelled with the pointer arguments that it may derive from. An operation that is
not known here counts as reading and writing whatever reaches it.
"""

import collections
import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from cachetune._triton.kernel import Kind, leaves
from cachetune.core.records import Access

_LOADED = "<loaded>"
_FOREIGN = "<foreign>"

_READS = re.compile(
    r"tt\.(load|descriptor_load|descriptor_gather)$|.*global_to_local$|.*\.buffer_load|.*tma_gather$"
)
_STORES = re.compile(r"tt\.(store|descriptor_store|descriptor_scatter)$")
_ATOMICS = re.compile(r"tt\.(atomic_rmw|atomic_cas|descriptor_reduce)$")
_HARMLESS = re.compile(
    r"(arith|math|ub|scf|cf|proton)\.|ttg\.(convert_layout|warp_)|gluon\.set_auto_layout$|"
    r"tt\.(addptr|advance|splat|unsplat|broadcast|expand_dims|reshape|trans|bitcast|cat|join|split|gather|"
    r"ptr_to_int|int_to_ptr|make_tensor_ptr|make_tensor_descriptor|call|return|print|assert|reduce|scan)"
)
_OPAQUE = ("tt.elementwise_inline_asm", "tt.extern_elementwise")
_ASM_WRITES = re.compile(r"\b(st|atom|red|cp|multimem|\w+_(store|atomic)\w*)[.\s]")


@dataclasses.dataclass
class _Operation:
    name: str
    operands: list[int]
    results: list[int]
    region: int | None
    regions: list[int]
    symbol: str | None


def _is_pointer(kind: str) -> bool:
    return "ptr<" in kind or "tensordesc" in kind


class _Graph:
    """A module's operations as plain numbers."""

    def __init__(self, module: Any) -> None:
        self.operations: list[_Operation] = []
        self.blocks: dict[int, dict[int, list[int]]] = collections.defaultdict(dict)
        self.by_region: dict[int | None, list[_Operation]] = collections.defaultdict(list)
        self.values: dict[int, Any] = {}
        module.walk(self._add)
        self.functions = {op.symbol: op.regions[0] for op in self.operations if op.name == "tt.func"}

    def _ids(self, values: Iterable[Any]) -> list[int]:
        found = [(value.id(), value) for value in values]
        self.values.update(found)
        return [number for number, _ in found]

    def _add(self, op: Any) -> None:
        name, block, region = op.get_name(), op.get_block(), None
        if block is not None and name != "builtin.module":
            region = block.get_parent().id()
            if block.id() not in self.blocks[region]:
                arguments = map(block.get_argument, range(block.get_num_arguments()))
                self.blocks[region][block.id()] = self._ids(arguments)
        if name == "tt.call":
            symbol = op.get_flat_symbol_ref_attr("callee")
        else:
            attribute = {"tt.func": "sym_name", "tt.elementwise_inline_asm": "asm_string"}.get(name)
            symbol = attribute and op.get_str_attr(attribute)
        operands = self._ids(map(op.get_operand, range(op.get_num_operands())))
        results = self._ids(map(op.get_result, range(op.get_num_results())))
        regions = [op.get_region(index).id() for index in range(op.get_num_regions())]
        self.operations.append(_Operation(name, operands, results, region, regions, symbol))
        self.by_region[region].append(self.operations[-1])

    def is_pointer(self, value: int) -> bool:
        return _is_pointer(str(self.values[value].get_type()))

    def arguments(self, region: int) -> list[int]:
        return next(iter(self.blocks[region].values()), [])

    def _returned(self, region: int, terminator: str) -> Iterator[list[int]]:
        return (op.operands for op in self.by_region[region] if op.name == terminator)

    def _matched(self, op: _Operation) -> Iterator[tuple[Sequence[int], Sequence[int]]]:
        """For calls and control flow: lists of values that flow into each other position by position."""
        if op.name == "tt.call":
            callee = self.functions[op.symbol]
            yield op.operands, self.arguments(callee)
            yield from ((values, op.results) for values in self._returned(callee, "tt.return"))
        elif op.name == "scf.for":
            for values in (op.operands[3:], *self._returned(op.regions[0], "scf.yield")):
                yield values, self.arguments(op.regions[0])[1:]
                yield values, op.results
        elif op.name == "scf.if":
            for region in op.regions:
                yield from ((values, op.results) for values in self._returned(region, "scf.yield"))
        else:
            before, after = op.regions
            for values in (op.operands, *self._returned(after, "scf.yield")):
                yield values, self.arguments(before)
            for values in self._returned(before, "scf.condition"):
                yield values[1:], self.arguments(after)
                yield values[1:], op.results

    def _nested_arguments(self, op: _Operation) -> Iterator[int]:
        for region in op.regions:
            yield from (value for block in self.blocks[region].values() for value in block)
            for inner in self.by_region[region]:
                yield from self._nested_arguments(inner)

    def flows(self, op: _Operation) -> Iterator[tuple[int, int]]:
        if op.name in ("tt.call", "scf.for", "scf.if", "scf.while"):
            for sources, targets in self._matched(op):
                yield from zip(sources, targets, strict=True)
            if op.name == "scf.for":
                yield from ((bound, self.arguments(op.regions[0])[0]) for bound in op.operands[:3])
        elif op.name.startswith("cf.") and op.region is not None:
            later = list(self.blocks[op.region].values())[1:]
            yield from ((source, target) for source in op.operands for block in later for target in block)
        elif op.name != "tt.func" and not _fetches(op):
            terminators = [last for region in op.regions for last in self.by_region[region][-1:]]
            ends = [value for last in terminators for value in last.operands]
            targets = [*op.results, *self._nested_arguments(op)]
            yield from ((source, target) for source in (*op.operands, *ends) for target in targets)


def _fetches(op: _Operation) -> bool:
    return bool(_READS.match(op.name) or _ATOMICS.match(op.name))


def _pointer_owners(signature: Mapping[str, Kind]) -> list[str]:
    """For each pointer among the flattened arguments, its parameter's name."""
    flat = [(name, leaf) for name, kind in signature.items() for leaf in leaves(kind)]
    return [name for name, leaf in flat if leaf.startswith(("*", "tensordesc"))]


def _reach(edges: Mapping[int, list[int]], starts: Iterable[int]) -> set[int]:
    reached: set[int] = set()
    pending = list(starts)
    while pending:
        value = pending.pop()
        if value not in reached:
            reached.add(value)
            pending += edges.get(value, ())
    return reached


def _loads(op: _Operation) -> bool:
    return _fetches(op) or op.name == "ttg.local_load"


def _addresses(op: _Operation) -> list[int]:
    """The operands through which it may reach memory."""
    if _HARMLESS.match(op.name):
        return []
    return op.operands[:1] if _STORES.match(op.name) or _ATOMICS.match(op.name) else op.operands


def _steering(graph: _Graph, op: _Operation) -> list[int]:
    """The operands that decide where it reaches, or what runs next."""
    if op.name in ("scf.if", "scf.condition", "cf.cond_br", "tt.assert"):
        return op.operands[:1]
    if op.name == "scf.for":
        return op.operands[:3]
    if op.name in ("tt.store", "tt.atomic_rmw", "tt.descriptor_store", "tt.descriptor_reduce"):
        return [op.operands[0], *op.operands[2:]]  # all but the value
    if op.name == "tt.gather":
        return op.operands[1:]
    reaches_memory = not _HARMLESS.match(op.name) and any(map(graph.is_pointer, op.operands))
    return op.operands if reaches_memory else []


class _Labelled:
    """A kernel's values with their labels. Raises `ValueError` or `KeyError` for IR that it cannot follow."""

    def __init__(self, graph: _Graph, entry: str, signature: Mapping[str, Kind]) -> None:
        self._graph = graph
        self._labels: dict[int, set[str]] = collections.defaultdict(set)
        self._forward: dict[int, list[int]] = collections.defaultdict(list)
        self.backward: dict[int, list[int]] = collections.defaultdict(list)
        for op in graph.operations:
            for source, target in graph.flows(op):
                self._forward[source].append(target)
                self.backward[target].append(source)
        parameters = graph.arguments(graph.functions[entry])
        for value, name in zip(filter(graph.is_pointer, parameters), _pointer_owners(signature), strict=True):
            self._spread([value], name)
        # A 64-bit argument can hold an address, as a loaded value can.
        self.wide = {value for value in parameters if str(graph.values[value].get_type()) == "i64"}
        loaded = {result for op in graph.operations if _loads(op) for result in op.results}
        self.made = set(filter(graph.is_pointer, loaded))
        """The pointers that are no argument's, where they first appear."""
        self._spread(self.wide | (loaded - self.made), _LOADED)
        for op in graph.operations:
            if op.name == "tt.int_to_ptr" and (not self.of(op.operands) or _LOADED in self.of(op.operands)):
                self.made.add(op.results[0])
        self._spread(self.made, _FOREIGN)

    def _spread(self, starts: Iterable[int], label: str) -> None:
        for value in _reach(self._forward, starts):
            self._labels[value].add(label)

    def of(self, values: Iterable[int]) -> set[str]:
        return {label for value in values for label in self._labels[value]}

    def loaded_from(self, values: set[int]) -> set[str]:
        """The labels of the addresses from which these values were loaded."""
        loads = [op for op in self._graph.operations if _loads(op) and not values.isdisjoint(op.results)]
        return self.of(op.operands[0] for op in loads) - {_LOADED}

    def writes_blindly(self, op: _Operation) -> bool:
        """Whether it is assembly that writes, and is given no pointer."""
        writes = op.name in _OPAQUE and _ASM_WRITES.search(op.symbol or "")
        return bool(writes) and self.of(op.operands) <= {_LOADED}


def everything(signature: Mapping[str, Kind], indirect: bool) -> Access:
    """What to assume when the IR cannot be read."""
    names = tuple(dict.fromkeys(_pointer_owners(signature)))
    return Access(names, names, indirect)


def from_source(signature: Mapping[str, Kind], sources: Iterable[str]) -> Access:
    """Without any IR: a kernel may make addresses if it gets 64-bit integers and casts to a pointer."""
    cast = re.compile(rf"pointer_type|\bpi32_t\b|\.to\(({'|'.join(signature)})\.dtype\)")
    return everything(signature, bool(re.search("[iu]64", str(signature)) and any(map(cast.search, sources))))


def analyse(module: Any, signature: Mapping[str, Kind]) -> Access:
    """`module` is the front end's output for a kernel of this signature."""
    graph = _Graph(module)
    try:
        labelled = _Labelled(graph, module.get_entry_func_name(), signature)
    except (ValueError, KeyError):
        return everything(signature, any(op.name == "tt.int_to_ptr" for op in graph.operations))
    reads: set[str] = set()
    writes: set[str] = set()
    for op in graph.operations:
        reached = {_FOREIGN} if op.operands and labelled.writes_blindly(op) else labelled.of(_addresses(op))
        if not _STORES.match(op.name):
            reads |= reached
        if not _READS.match(op.name):
            writes |= reached
    read_names = tuple(name for name in signature if name in reads)
    written_names = tuple(name for name in signature if name in writes)
    decisive = _reach(labelled.backward, [value for op in graph.operations for value in _steering(graph, op)])
    sources = labelled.loaded_from(decisive)
    steering = tuple(name for name in signature if name in sources or _FOREIGN in sources)
    return Access(read_names, written_names, _FOREIGN in writes, steering)


def possible_tables(signature: Mapping[str, Kind]) -> set[str]:
    """The parameters that are 64-bit integers, or point to them."""
    return {name for name, kind in signature.items() if re.search("[iu]64", str(kind))}


def tables(module: Any, signature: Mapping[str, Kind]) -> list[set[str]]:
    """For each address that it makes and writes through, the parameters whose numbers may go into it."""
    graph = _Graph(module)
    try:
        labelled = _Labelled(graph, module.get_entry_func_name(), signature)
    except (ValueError, KeyError):
        return [possible_tables(signature)]
    writers = [op for op in graph.operations if not _READS.match(op.name)]
    written_through = _reach(labelled.backward, [value for op in writers for value in _addresses(op)])
    origins = [[pointer] for pointer in labelled.made & written_through]
    origins += [op.operands for op in writers if op.operands and labelled.writes_blindly(op)]
    wide = {name for name, kind in signature.items() if {"i64", "u64"}.intersection(leaves(kind))}
    found = []
    for origin in origins:
        inputs = _reach(labelled.backward, origin)
        names = labelled.loaded_from(inputs) | (wide if inputs & labelled.wide else set())
        # A table that is itself found through a table could be any argument.
        found.append(possible_tables(signature) if _FOREIGN in names else names)
    return found
