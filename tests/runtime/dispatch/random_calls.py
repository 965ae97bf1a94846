"""Kernels with random signatures, and random calls of them."""

import collections
import dataclasses
import enum
import linecache

import torch
import triton
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

Pair = collections.namedtuple("Pair", "first second")
Swapped = collections.namedtuple("Swapped", "second first")


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Size(enum.IntEnum):
    ONE = 1
    EVEN = 16
    ODD = 17


@dataclasses.dataclass(frozen=True)
class Record:
    value: object


class Subclass(torch.Tensor):
    pass


class Shifted(torch.Tensor):
    """Its memory is not where torch thinks."""

    def data_ptr(self):
        return super().data_ptr() + 4


class Buffer:
    def __init__(self, address, dtype):
        self.address, self.dtype = address, dtype

    def data_ptr(self):
        return self.address


@triton.jit
def doubled(x):
    return x * 2


@triton.jit
def tripled(x):
    return x * 3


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
    tl.bfloat16,
    torch.float16,
    *Colour,
    Size.ONE,
    doubled,
    tripled,
    (doubled, Colour.RED),
    2**70 + 1,
]
MADE_ANEW = [Record, tl.constexpr, lambda value: Pair(value, 2), lambda value: Swapped(value, 2)]
RUNTIME_CONSTANTS = [tl.constexpr(1), tl.constexpr(True), tl.constexpr(2)]
DEFAULTS = ["None", "1", "True", "1.0", "16", "17"]
ANNOTATED = {
    "tl.int32": [0, 1, 16, -1, 2**31 - 1, -(2**31), True],
    "tl.int64": [0, 1, 16, -1, 2**31, 2**63 - 1, -(2**63)],
    "tl.int8": [0, 1, 16, 127, -128],
    "tl.int16": [0, 1, -1, 2**15 - 1, -(2**15)],
    "tl.uint8": [0, 1, 255],
    "tl.uint16": [0, 1, 2**16 - 1],
    "tl.uint32": [0, 1, 2**32 - 1],
    "tl.uint64": [0, 1, 2**63, 2**64 - 1],
    "tl.int1": [True, False],
    "tl.float32": FLOATS,
    "tl.float64": FLOATS,
    "tl.float16": [1.0, 0.1, -65504.0, 1e-7, 3],
    "tl.bfloat16": [1.0, 0.1, -3e38, 3],
}


def _tensors():
    bases = [
        torch.zeros(64, dtype=dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int8)
    ]
    views = [base[start:] for base in bases for start in (0, 1, 8, 16)]
    return [*views, torch.empty(0), torch.nn.Parameter(bases[0]), torch.zeros(4, dtype=torch.bool)]


TENSORS = _tensors()


def _pointer(random):
    tensor = random.choice(TENSORS).detach()
    dtype = random.choice([tl.int16, tl.float16, torch.float16])
    return random.choice(
        [
            tensor.as_subclass(Subclass),
            tensor.as_subclass(Shifted),
            triton.reinterpret(tensor, dtype),
            Buffer(random.choice([0, 2**45, 2**45 + 8]), dtype),
        ]
    )


def _descriptor(random):
    rank, padding = random.randint(1, 3), random.choice(["zero", "nan"])
    base = random.choice(TENSORS[:12:4])
    shape, strides = (
        random.choice([[1, 2, 8], [1, 4, 3]])[-rank:],
        random.choice([[64, 8, 1], [16, 16, 1]])[-rank:],
    )
    block = [random.choice([8, 16]) for _ in range(rank)]
    if random.random() < 0.3:
        swizzle = random.choice([0, 32]) if block[-1] * base.element_size() >= 32 else 0
        layout = gl.NVMMASharedLayout(swizzle, 8 * base.element_size(), rank)
        return GluonDescriptor(base, shape, strides, block, layout, padding)
    return TensorDescriptor(base, random.choice([list, tuple, torch.Size])(shape), strides, block, padding)


def _runtime_value(random, family, depth=0):
    if family == "tuple" and depth < 2:
        items = [_runtime_value(random, _family(random), depth + 1) for _ in range(random.randrange(3))]
        named = len(items) == 2 and random.random() < 0.4
        return random.choice([Pair, Swapped])(*items) if named else tuple(items)
    if family in ("pointer", "descriptor"):
        return {"pointer": _pointer, "descriptor": _descriptor}[family](random)
    pools = {"tensor": TENSORS, "integer": INTEGERS, "float": FLOATS}
    return random.choice(
        pools.get(family, [None, True, False, 0, 1, 1.0, 16, 17, *Size, doubled, *RUNTIME_CONSTANTS])
    )


def _family(random):
    return random.choice(
        ["tensor", "tensor", "integer", "integer", "float", "tuple", "other", "pointer", "descriptor"]
    )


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
            constant = random.choice(CONSTANTS)
            return random.choice(MADE_ANEW)(constant) if random.random() < 0.3 else constant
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
        annotation = random.choice([*[None] * 20, *["tl.constexpr"] * 8, "tl.const", *ANNOTATED])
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
