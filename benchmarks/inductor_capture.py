"""The pointwise and reduction kernels that Inductor writes for ResNet-50 and a transformer block.

Each region is compiled and run forward and backward with its Triton kernels replaced by recorders, so
that nothing is built or tuned yet. Regions are separate so that they can be compiled side by side.
"""

from __future__ import annotations

import dataclasses
import re
from typing import Any
from unittest import mock

import torch
from torch import nn

RESNET_BATCH = 32
RESNET_REGIONS = {  # the children of ResNet-50 that a region holds, and the channels and side of its input
    "resnet50.stage1": (("conv1", "bn1", "relu", "maxpool", "layer1"), 3, 224),
    "resnet50.stage2": (("layer2",), 256, 56),
    "resnet50.stage3": (("layer3",), 512, 28),
    "resnet50.stage4": (("layer4", "avgpool"), 1024, 14),
}
REGIONS = (*RESNET_REGIONS, "transformer")


@dataclasses.dataclass(frozen=True)
class Buffer:
    """A tensor argument, as a kernel sees it: `numel` elements from its address on."""

    dtype: torch.dtype
    offset: int
    numel: int


@dataclasses.dataclass
class Kernel:
    region: str
    name: str
    source: str
    arguments: tuple[Any, ...] = ()
    calls: int = 0

    def run(self, *arguments: Any, stream: int) -> None:
        """Stands in for the launch, and notes its arguments."""
        self.arguments = tuple(map(_describe, arguments))
        self.calls += 1

    @property
    def generator(self) -> str:
        return re.search(r"@triton_heuristics\.(\w+)", self.source)[1]

    @property
    def size_hints(self) -> str:
        return re.search(r"size_hints=(\{.*?\})", self.source)[1]

    def random_arguments(self, device: str) -> list[Any]:
        """The same values in every process."""
        random = torch.Generator(device).manual_seed(0)
        return [_fill(a, random) if isinstance(a, Buffer) else a for a in self.arguments]


def _describe(argument: Any) -> Any:
    if not isinstance(argument, torch.Tensor):
        return argument
    stored = argument.untyped_storage().nbytes() // argument.element_size()
    return Buffer(argument.dtype, argument.storage_offset(), stored - argument.storage_offset())


def _fill(buffer: Buffer, random: torch.Generator) -> torch.Tensor:
    """Activations of both signs, positive fp32 (it holds variances and counts), and indices in range."""
    tensor = torch.empty(buffer.offset + buffer.numel, dtype=buffer.dtype, device=random.device)
    if buffer.dtype == torch.float32:
        tensor.uniform_(0.5, 1.5, generator=random)
    elif buffer.dtype.is_floating_point:
        tensor.normal_(generator=random)
    elif buffer.dtype == torch.bool:
        tensor.bernoulli_(generator=random)
    else:
        tensor.zero_()
    return tensor[buffer.offset :]


class TransformerBlock(nn.Module):
    """Pre-norm self-attention and MLP, with the softmax written out so that Inductor generates it."""

    def __init__(self, width: int = 1024, heads: int = 16) -> None:
        super().__init__()
        self.heads = heads
        self.attention_input = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.attention_output = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.attention_input(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        weights = torch.softmax(q * q.shape[-1] ** -0.5 @ k.transpose(-2, -1), dim=-1)
        x = x + self.attention_output((weights @ v).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


def _model(region: str, device: str) -> tuple[nn.Module, torch.Tensor]:
    if region == "transformer":
        return TransformerBlock().to(device), torch.randn(8, 512, 1024, device=device, requires_grad=True)
    import torchvision

    children, channels, side = RESNET_REGIONS[region]
    resnet = torchvision.models.resnet50()
    model = nn.Sequential(*(getattr(resnet, child) for child in children))
    images = torch.randn(RESNET_BATCH, channels, side, side, device=device)
    images = images.contiguous(memory_format=torch.channels_last)
    if channels > 3:  # inside the network, activations are in bf16 and need gradients
        images = images.bfloat16().requires_grad_()
    return model.to(device, memory_format=torch.channels_last), images


def capture(region: str, device: str = "cuda") -> list[Kernel]:
    """The kernels of one training step of `region`, under bf16 autocast."""
    from torch._inductor import config
    from torch._inductor.async_compile import AsyncCompile

    kernels: list[Kernel] = []

    def record(_: AsyncCompile, name: str, source: str, *args: Any, **kwargs: Any) -> Kernel:
        kernels.append(Kernel(region, name, source))
        return kernels[-1]

    model, inputs = _model(region, device)
    uncached = config.patch(compile_threads=1, fx_graph_cache=False, autotune_local_cache=False)
    with mock.patch.object(AsyncCompile, "triton", record), uncached:
        with torch.autocast(device, torch.bfloat16):
            output = torch.compile(model, dynamic=False)(inputs)
        with torch.autograd.set_multithreading_enabled(False):  # the patches may hold for this thread only
            output.backward(torch.ones_like(output))
    return [kernel for kernel in kernels if kernel.calls]
