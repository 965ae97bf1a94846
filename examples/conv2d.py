"""A 2-D convolution as an implicit matrix product, tuned by `conv_heuristics`.

Rows of the product are output pixels, columns are output channels, and the sum runs over input channels
and filter taps. The left matrix is never built: each tile of it is gathered from the input.

python -m examples.conv2d
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from cachetune.heuristics import conv_heuristics


# Spatial sizes only bound masks, so shapes that differ in them alone can share their binaries.
@triton.jit(
    do_not_specialize=[
        "BATCH",
        "IN_H",
        "IN_W",
        "OUT_H",
        "OUT_W",
        "stride_h",
        "stride_w",
        "padding_h",
        "padding_w",
    ]
)
def implicit_gemm(
    x, w, y,
    x_batch, x_channel, x_row, x_column,
    w_filter, w_channel, w_row, w_column,
    y_batch, y_channel, y_row, y_column,
    BATCH, IN_C, IN_H, IN_W, KERNEL_N, KERNEL_H: tl.constexpr, KERNEL_W: tl.constexpr, OUT_H, OUT_W,
    stride_h, stride_w, padding_h, padding_w, dilation_h, dilation_w, output_padding_h, output_padding_w,
    groups, group_channels, group_filters, BY_TAP: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Each tensor comes with its four strides. With `BY_TAP` a step covers channels of one tap."""
    TAPS: tl.constexpr = KERNEL_H * KERNEL_W
    # Neighbouring programs share their pixels, which then come from L2.
    filter_blocks = tl.cdiv(group_filters, BLOCK_N)
    pixel = tl.program_id(0) // filter_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    filters = tl.program_id(0) % filter_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    group = tl.program_id(1)
    image, row, column = pixel // (OUT_H * OUT_W), pixel // OUT_W % OUT_H, pixel % OUT_W
    is_pixel, is_filter = (image < BATCH)[:, None], (filters < group_filters)[None, :]
    top, left = (row * stride_h - padding_h)[:, None], (column * stride_w - padding_w)[:, None]
    x += (image * x_batch + group * group_channels * x_channel)[:, None] + top * x_row + left * x_column
    w += ((group * group_filters + filters) * w_filter)[None, :]

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    steps = TAPS * tl.cdiv(group_channels, BLOCK_K) if BY_TAP else tl.cdiv(TAPS * group_channels, BLOCK_K)
    for step in range(steps):
        if BY_TAP:
            channel = step // TAPS * BLOCK_K + tl.arange(0, BLOCK_K)
            tap = tl.full((1,), step % TAPS, tl.int32)
        else:
            k = step * BLOCK_K + tl.arange(0, BLOCK_K)
            channel, tap = k // TAPS, k % TAPS
        down, across = tap // KERNEL_W * dilation_h, tap % KERNEL_W * dilation_w
        is_channel = channel < group_channels
        rows, columns = top + down[None, :], left + across[None, :]
        inside = is_pixel & (rows >= 0) & (rows < IN_H) & (columns >= 0) & (columns < IN_W)
        x_offsets = channel * x_channel + down * x_row + across * x_column
        w_offsets = channel * w_channel + tap // KERNEL_W * w_row + tap % KERNEL_W * w_column
        inputs = tl.load(x + x_offsets[None, :], mask=inside & is_channel[None, :], other=0.0)
        weights = tl.load(w + w_offsets[:, None], mask=is_channel[:, None] & is_filter, other=0.0)
        total = tl.dot(inputs, weights, total)

    y += (image * y_batch + row * y_row + column * y_column)[:, None]
    y += ((group * group_filters + filters) * y_channel)[None, :]
    tl.store(y, total.to(y.dtype.element_ty), mask=is_pixel & is_filter)


tuned_implicit_gemm = conv_heuristics()(implicit_gemm)

Pair = int | tuple[int, int]


def _pair(value: Pair, name: str, least: int) -> tuple[int, int]:
    pair = (value, value) if isinstance(value, int) else tuple(value)
    if len(pair) != 2 or min(pair) < least:
        raise ValueError(f"{name} must be one or two whole numbers of {least} or more, not {value!r}")
    return pair


def _check(x: torch.Tensor, weight: torch.Tensor, groups: int) -> None:
    if x.dim() != 4 or weight.dim() != 4:
        raise ValueError(f"x and weight must have 4 dimensions, not {x.dim()} and {weight.dim()}")
    if x.dtype != weight.dtype or x.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise TypeError(f"x and weight must both be fp16, bf16 or fp32, not {x.dtype} and {weight.dtype}")
    if groups < 1 or weight.shape[0] % groups or weight.shape[1] * groups != x.shape[1]:
        raise ValueError(f"a weight of shape {weight.shape} and groups={groups} do not fit x of {x.shape}")


def _strides(tensor: torch.Tensor) -> list[int]:
    """An axis of size 1 may have any stride. Zero keeps the compiler sure of the alignment."""
    if sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) >= 2**31:
        raise ValueError(f"a tensor of shape {tensor.shape} is too large for the kernel's 32-bit offsets")
    return [stride * (size > 1) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def conv2d(
    x: torch.Tensor,
    weight: torch.Tensor,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    *,
    kernel=tuned_implicit_gemm,
) -> torch.Tensor:
    """`torch.nn.functional.conv2d` without a bias or gradients. The result has the memory format of `x`.

    `kernel` is `implicit_gemm` under a tuner.
    """
    _check(x, weight, groups)
    stride, padding, dilation = (
        _pair(stride, "stride", 1),
        _pair(padding, "padding", 0),
        _pair(dilation, "dilation", 1),
    )
    filters, channels, *window = weight.shape
    out = [
        (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
        for size, pad, gap, taps, step in zip(x.shape[2:], padding, dilation, window, stride, strict=True)
    ]
    if min(out) < 1:
        raise ValueError(f"the dilated filter {window} is larger than the padded input {x.shape[2:]}")
    channels_last = x.stride(1) == 1 and not x.is_contiguous()
    layout = torch.channels_last if channels_last else torch.contiguous_format
    y = torch.empty((len(x), filters, *out), dtype=x.dtype, device=x.device, memory_format=layout)

    def programs(config):
        pixel_blocks = triton.cdiv(len(x) * out[0] * out[1], config["BLOCK_M"])
        return pixel_blocks * triton.cdiv(filters // groups, config["BLOCK_N"]), groups

    kernel[programs](
        x, weight, y, *_strides(x), *_strides(weight), *_strides(y),
        *x.shape, filters, *window, *out, *stride, *padding, *dilation, 0, 0,
        groups, channels, filters // groups, channels_last and channels >= 16,
    )  # fmt: skip
    return y


def main() -> None:
    device, batch, side = ("cuda", 32, 56) if torch.cuda.is_available() else ("cpu", 1, 8)
    x = torch.randn(batch, 32, side, side, device=device).half()
    weight = (torch.randn(64, 16, 3, 3, device=device) / 12).half()
    expected = torch.nn.functional.conv2d(x.float(), weight.float(), None, 2, 1, 1, 2)
    for layout in (torch.channels_last, torch.contiguous_format):
        result = conv2d(x.to(memory_format=layout), weight.to(memory_format=layout), 2, 1, groups=2)
        torch.testing.assert_close(result.float(), expected, rtol=1e-2, atol=1e-2)
        print(f"{layout}: matches torch with {tuned_implicit_gemm.best_config}")


if __name__ == "__main__":
    main()
