"""What the tests of narrow floats share: torch's idea of each type, and kernels made from a line of text."""

import dataclasses
import functools
import linecache

import torch
import triton
import triton.language as tl

import cachetune


@dataclasses.dataclass(frozen=True)
class Kind:
    dtype: tl.dtype
    in_torch: torch.dtype
    scale: float = 1.0

    @property
    def bits(self):
        return torch.int16 if self.dtype.is_bf16() else torch.int8

    def every_code(self):
        limits = torch.iinfo(self.bits)
        return torch.arange(limits.min, limits.max + 1).to(self.bits)

    def numbers(self, codes):
        numbers = codes.view(self.in_torch).double() * self.scale
        return torch.where(codes == -128, -0.0, numbers) if self.dtype.is_fp8e4b15() else numbers

    def codes(self, numbers):
        """torch's rounding, but for a number too large for fp8, which becomes the largest."""
        numbers = numbers / self.scale
        if self.dtype.is_fp8():
            largest = torch.finfo(self.in_torch).max
            stays = numbers.isinf() & self.dtype.is_fp8e5()
            numbers = torch.where(stays, numbers, numbers.clamp(-largest, largest))
        if self.dtype.is_fp8e4b15():
            numbers = torch.where(numbers.isnan(), 1.75 / self.scale, numbers)
        return numbers.to(self.in_torch).view(self.bits)

    def rounded(self, numbers):
        return self.numbers(self.codes(numbers))

    def pointer(self, codes):
        if self.dtype.is_fp8e4b15():
            return triton.reinterpret(codes, self.dtype)
        return codes.view(self.in_torch)


KINDS = {
    "bf16": Kind(tl.bfloat16, torch.bfloat16),
    "fp8e4nv": Kind(tl.float8e4nv, torch.float8_e4m3fn),
    "fp8e5": Kind(tl.float8e5, torch.float8_e5m2),
    "fp8e4b8": Kind(tl.float8e4b8, torch.float8_e4m3fnuz),
    "fp8e5b16": Kind(tl.float8e5b16, torch.float8_e5m2fnuz),
    # torch lacks it. It is e4m3fnuz with another bias, and with a negative zero in the place of NaN.
    "fp8e4b15": Kind(tl.float8e4b15, torch.float8_e4m3fnuz, 2.0**-7),
}


def same(found, expected, tolerance=0.0):
    found, expected = found.double().flatten(), expected.double().flatten()
    return found.shape == expected.shape and bool(
        torch.isclose(found, expected, tolerance, 0, equal_nan=True).all()
    )


@functools.cache
def launcher(source):
    """Launches the function `kernel` of this text, as one program."""
    name = f"<kernel {hash(source)}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope = {"triton": triton, "tl": tl, "__name__": __name__}
    exec(compile(source, name, "exec"), scope)
    return cachetune.autotune([triton.Config({})], [])(scope["kernel"])[(1,)]
