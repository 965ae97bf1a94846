"""The floats that NumPy lacks, bf16 and the fp8 types: from their bits to numbers and back."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]
Rounding = Callable[[Array], Array]


@dataclasses.dataclass(frozen=True)
class Format:
    """A code is a value's bits. `largest` and `infinity` are codes without the sign."""

    width: int
    mantissa: int
    bias: int
    largest: int
    nan: int
    infinity: int | None = None
    saturates: bool = True

    @property
    def sign(self) -> int:
        return 1 << (self.width - 1)

    @functools.cached_property
    def values(self) -> Array:
        """The value of each code, as float64."""
        codes = np.arange(self.sign)
        exponent, fraction = np.divmod(codes, 1 << self.mantissa)
        steps = np.where(exponent > 0, fraction + (1 << self.mantissa), fraction)
        positive = steps * 2.0 ** (np.maximum(exponent, 1) - self.bias - self.mantissa)
        positive[codes > self.largest] = np.nan
        positive[codes == self.infinity] = np.inf
        values = np.concatenate([positive, -positive])
        if self.nan == self.sign:
            values[self.nan] = np.nan
        return values

    def encode(self, numbers: Array, rounding: Rounding = np.rint) -> Array:
        """The codes of these numbers, each rounded once."""
        numbers = _as_float64(numbers)
        size = np.abs(numbers)
        lowest = 1 - self.bias
        exponent = np.frexp(np.maximum(size, 2.0**lowest))[1] - 1
        steps = rounding(np.ldexp(size, self.mantissa - exponent))
        codes = (exponent - lowest) * (1 << self.mantissa) + steps
        stays_finite = self.saturates or rounding is np.trunc
        codes = np.fmin(codes, self.largest if stays_finite else self.largest + 1)
        if self.infinity is not None:
            codes = np.where(np.isinf(size), self.infinity, codes)
        negative = np.signbit(numbers)
        if self.nan == self.sign:  # there is no negative zero
            negative = negative & (codes > 0)
        codes = np.where(np.isnan(size), self.nan, codes + negative * self.sign)
        return codes.astype(f"uint{self.width}")


FORMATS = {
    "bf16": Format(16, mantissa=7, bias=127, largest=0x7F7F, nan=0x7FFF, infinity=0x7F80, saturates=False),
    "fp8e4nv": Format(8, mantissa=3, bias=7, largest=0x7E, nan=0x7F),
    "fp8e5": Format(8, mantissa=2, bias=15, largest=0x7B, nan=0x7F, infinity=0x7C),
    "fp8e4b8": Format(8, mantissa=3, bias=8, largest=0x7F, nan=0x80),
    "fp8e5b16": Format(8, mantissa=2, bias=16, largest=0x7F, nan=0x80),
    # It has no NaN. A GPU makes 1.75 of one.
    "fp8e4b15": Format(8, mantissa=3, bias=15, largest=0x7F, nan=0x7E),
}
FP4 = Format(4, mantissa=1, bias=1, largest=0x7, nan=0x7)


def _as_float64(numbers: Array) -> Array:
    """Exact, but for long integers: their lowest bits fold into one, so that none becomes a tie."""
    if numbers.dtype not in (np.int64, np.uint64):
        return numbers.astype(np.float64)
    size = np.abs(numbers).astype(np.uint64)
    low = size % 2048
    folded = (size - low) | ((low > 0) * np.uint64(2048))
    return np.copysign(np.where(size < 2**53, size, folded).astype(np.float64), numbers)


def convert(numbers: Array, name: str, toward_zero: bool) -> Array:
    """The codes that a GPU's conversion gives. To nearest, even infinity becomes the largest fp8."""
    form = FORMATS[name]
    if name == "fp8e4b15":  # Triton's own routine, which knows one way to round
        return form.encode(np.clip(numbers, -1.75, 1.75), lambda steps: np.floor(steps + 0.5))
    if toward_zero:
        return form.encode(numbers, np.trunc)
    limit = form.values[form.largest] if form.saturates else np.inf
    return form.encode(np.clip(_as_float64(numbers), -limit, limit))


def fma(x: Array, y: Array, z: Array) -> Array:
    """x * y + z of narrow floats. An inexact sum is made odd, so that it is no tie when rounded again."""
    product = x * y
    total = product + z
    share = total - product
    lost = (product - (total - share)) + (z - share)
    inexact_and_even = (np.abs(lost) > 0) & (total.view(np.uint64) % 2 == 0)
    return np.where(inexact_and_even, np.nextafter(total, np.copysign(np.inf, lost)), total)
