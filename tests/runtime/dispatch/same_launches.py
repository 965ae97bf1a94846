"""Makes each kind of call with stock Triton and under `install()`, and compares what the driver gets."""

import dataclasses
import sys
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

import cachetune
from benchmarks import call_kinds
from cachetune.runtime.dispatch import native
from tests.doubles import under_triton


def first_tile(tiles, out):
    tl.store(out, tl.sum(tiles.load([0] * len(tiles.shape)).to(tl.float32)))


def gluon_rows(tiles, out):
    gl.store(out, tiles.shape[0])


CALLS = {
    **call_kinds.CALLS,
    "line": "first_tile[(3, 2)](line, out)",
    "box padded with NaN": "first_tile[(1, 2, 3)](box, out)",
    "bytes": "first_tile[(1,)](small_bytes, out)",
    "rounded": "first_tile[(1,)](rounded, out)",
    "Gluon": "gluon_rows[(1,)](laid_out(), out)",
    "16 blocks in a cluster": "plain[(3, 2)](x, y, out, n, BLOCK=4096, num_ctas=16, launch_pdl=True)",
}
WITHOUT_MAPS = [
    "two host descriptors, pre_hook",
    "line",
    "box padded with NaN",
    "rounded",
]


def more_data():
    half = torch.zeros(5, 48, 128, dtype=torch.bfloat16)[:, :40, :72]
    rounded = TensorDescriptor.from_tensor(torch.zeros(64, 32), [8, 32])
    if "round_f32_to_tf32" in vars(rounded):
        rounded = dataclasses.replace(rounded, round_f32_to_tf32=True)
    return {
        "line": TensorDescriptor.from_tensor(torch.zeros(1000, dtype=torch.float64), [64]),
        "box": TensorDescriptor.from_tensor(half, [1, 16, 64], padding="nan"),
        "small_bytes": TensorDescriptor.from_tensor(torch.zeros(7, 16, dtype=torch.int8), [8, 16]),
        "rounded": rounded,
        "laid_out": lambda: GluonDescriptor.from_tensor(half[0], [16, 64], gl.NVMMASharedLayout(128, 16, 2)),
    }


def seen(gpu, kind, names):
    """All that the driver and the allocator get from a warm call, and whether C sent it."""
    asked, scratch = [], names["r0"]
    triton.set_allocator(lambda *request: asked.append(request) or scratch)
    for _ in range(3):
        eval(CALLS[kind], names)
    before = sum(native.extension.launches()) if native.extension else 0
    parameters, last = gpu.passed(lambda: eval(CALLS[kind], names)), gpu.last
    shape = (list(last.grid), list(last.block), last.shared, last.stream, bytes(last.attributes))
    from_c = native.extension is not None and sum(native.extension.launches()) == before + 2
    return (parameters, shape, asked), from_c


def main(capability):
    folder = Path.cwd()
    gpu = under_triton.plug_in(folder, capability)
    data = {**call_kinds.data("cpu"), **more_data()}

    def names():
        more = {"first_tile": triton.jit(first_tile), "gluon_rows": gluon.jit(gluon_rows)}
        return {**data, **call_kinds.new_kernels([4], folder), **more}

    kinds, stock, ours, heard = list(CALLS) if capability >= 90 else WITHOUT_MAPS, names(), names(), []
    expected = {kind: seen(gpu, kind, stock)[0] for kind in kinds}
    cachetune.install()
    for kind in kinds:
        from_c = native.extension is not None and kind != "pre-run hook"
        assert seen(gpu, kind, ours) == (expected[kind], from_c), kind
    triton.knobs.runtime.launch_exit_hook.add(lambda metadata: heard.append(metadata.get()["name"]))
    for kind in kinds:
        assert seen(gpu, kind, ours) == (expected[kind], False), kind
    assert len(heard) == 5 * len(kinds)
    if native.extension is not None:
        programs = [
            each._cachetune.launcher.loaded().programs for each in (ours["tiled_hooked"], ours["first_tile"])
        ]
        assert not any(program.compiled._run for each in programs for program in each.values())
    print(len(kinds))


if __name__ == "__main__":
    main(int(sys.argv[1]))
