"""Kernels with random signatures, and random calls of them."""

import collections
import dataclasses
import linecache

import torch
import triton
import triton.language as tl

Pair = collections.namedtuple("Pair", "first second")

_EDGES = [0, 1, 16, 2**8, 2**31, 2**32, 2**63, 2**64]
INTEGERS = sorted(
    {
        n
        for edge in _EDGES
        for step in (-16, -1, 0, 1)
        for n in (edge + step, -edge + step)
        if -(2**63) <= n < 2**64
    }
)
FLOATS = [0.0, -0.0, 1.0, 0.1, -2.5, 1e300, 1e-320, float("inf"), float("nan")]
CONSTANTS = [
    1,
    True,
    1.0,
    0,
    False,
    0.0,
    -0.0,
    None,
    "1",
    "",
    "é",
    2**70,
    (1,),
    (True,),
    (1, 2),
    ((1,), 2),
    tl.float16,
]
DEFAULTS = ["None", "1", "True", "1.0", "16", "17"]
ANNOTATED = {
    "tl.int32": [0, 1, 16, -1, 2**31 - 1, -(2**31), True],
    "tl.int64": [0, 1, 16, -1, 2**31, 2**63 - 1, -(2**63)],
    "tl.uint32": [0, 1, 2**32 - 1],
    "tl.int1": [True, False],
    "tl.float32": FLOATS,
    "tl.float64": FLOATS,
    "tl.float16": [1.0, 0.5],
}


def _tensors():
    bases = [
        torch.zeros(64, dtype=dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int8)
    ]
    views = [base[start:] for base in bases for start in (0, 1, 8, 16)]
    return [*views, torch.empty(0), torch.nn.Parameter(bases[0]), torch.zeros(4, dtype=torch.bool)]


TENSORS = _tensors()


def _runtime_value(random, family, depth=0):
    if family == "tuple" and depth < 2:
        items = [_runtime_value(random, _family(random), depth + 1) for _ in range(random.randrange(3))]
        return Pair(*items) if len(items) == 2 and random.random() < 0.2 else tuple(items)
    pools = {"tensor": TENSORS, "integer": INTEGERS, "float": FLOATS}
    return random.choice(pools.get(family, [None, True, False, 0, 1, 1.0, 16, 17]))


def _family(random):
    return random.choice(["tensor", "tensor", "integer", "integer", "float", "tuple", "other"])


@dataclasses.dataclass
class Parameter:
    name: str
    annotation: str | None
    default: str | None
    family: str

    def source(self):
        return (
            self.name
            + (f": {self.annotation}" if self.annotation else "")
            + (f" = {self.default}" if self.default else "")
        )

    def value(self, random):
        if self.annotation == "tl.constexpr":
            return random.choice(CONSTANTS)
        if self.annotation == "tl.const":
            return random.choice(TENSORS)
        if self.annotation:
            return random.choice(ANNOTATED[self.annotation])
        return _runtime_value(random, self.family if random.random() < 0.8 else _family(random))


def jit(source, **options):
    """The kernel that this source defines under the name `kernel`."""
    filename, namespace = f"<generated {hash(source)}>", {"tl": tl, "__name__": "generated"}
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(**options)(namespace["kernel"])


def random_kernel(random):
    """A jitted function and its parameters."""
    count, parameters = random.randint(1, 5), []
    required = random.randint(0, count)
    for position, name in enumerate(random.sample(["a", "b", "n", "s", "X", "self_"], count)):
        annotation = random.choice([*[None] * 12, *["tl.constexpr"] * 5, "tl.const", *ANNOTATED])
        if position >= required and annotation != "tl.constexpr":
            annotation = None
        default = random.choice(DEFAULTS) if position >= required else None
        parameters.append(Parameter(name, annotation, default, _family(random)))
    options = {
        option: [p.name for p in parameters if random.random() < 0.25]
        for option in ("do_not_specialize", "do_not_specialize_on_alignment")
    }
    return jit(f"def kernel({', '.join(p.source() for p in parameters)}):\n    pass\n", **options), parameters


def random_calls(random, parameters, count):
    """Each call changes one value of the one before, so that many differ in a single respect."""
    values = {parameter.name: parameter.value(random) for parameter in parameters}
    for _ in range(count):
        changed = random.choice(parameters)
        values[changed.name] = changed.value(random)
        split = random.randint(0, len(parameters))
        named = [p.name for p in parameters[split:] if not p.default or random.random() < 0.6]
        random.shuffle(named)
        keywords = {name: values[name] for name in named}
        if random.random() < 0.1:
            keywords["num_warps"] = random.choice([2, 4])
        yield [values[p.name] for p in parameters[:split]], keywords
