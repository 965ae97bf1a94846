"""Workers give the code that `triton.compile` gives, and the IR tells which arguments are written."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import cachetune
from cachetune._triton import frontend, hooks, toolchain
from cachetune._triton.kernel import Kernel, compiler_backend
from cachetune.compiler import builds
from cachetune.core import devices, settings
from tests import kernels
from tests.gluon_kernels import gluon_bump

F32, F16, I64 = torch.zeros(64, 32), torch.zeros(64, 32).half(), torch.zeros(4, dtype=torch.int64)
TILES = TensorDescriptor.from_tensor(F32, [16, 32])


def variant(function, *args, target=90, **options):
    kernel, parsed = Kernel(function), devices.parse_target(target)
    values = dict(zip(kernel.parameters, args, strict=True))
    return kernel.variant(parsed, kernel.specialize(parsed, values), values, options)


@triton.jit
def library_call(pair, n):
    tl.store(pair[1], libdevice.tanh(tl.load(pair[0] + n)) + tl.target_info.cuda_capability_geq(9, 0))


@pytest.mark.parametrize(
    "make",
    [
        lambda: variant(kernels.matmul, F16, F16, F32, 64, 64, 64, 64, 32, num_stages=4),
        lambda: variant(kernels.add, F32, F32, F32, 7, 128, target=80, num_warps=2, enable_fp_fusion=False),
        lambda: variant(kernels.add, F32, F32, F32, 1, 128, target="gfx942"),
        lambda: variant(library_call, (F32, F32), 3),
        lambda: variant(kernels.double_tiles, TILES, TILES, 16),
        lambda: variant(gluon_bump, F32, 256, 2, num_warps=2),
    ],
    ids=["matmul", "sm_80", "gfx942", "libdevice", "descriptors", "gluon"],
)
def test_a_worker_gives_tritons_machine_code(make, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    made = make()
    ours = builds.submit(made, "config", settings.current()).binary()
    with frontend.aimed_at(target := compiler_backend(made.target).target):
        theirs = triton.compile(made.source(), target=target, options=vars(made.options))
    assert ours.code == theirs.kernel
    assert ours.metadata.keys() == theirs.metadata._asdict().keys()
    assert [ours.metadata[name] for name in ("shared", "num_warps")] == [
        theirs.metadata.shared,
        theirs.metadata.num_warps,
    ]


@triton.jit
def put(pointer, value):
    tl.store(pointer, value)


@triton.jit
def through_a_callee_and_a_loop(a, b, c, n):
    for _ in range(n):
        put(c, tl.load(a))
        a += 1
        c += 1


@triton.jit
def through_a_branch(a, b, c, n):
    if n == 5:
        return
    target = b if n > 2 else c
    while n > 0:
        tl.store(target + tl.load(a).to(tl.int32), 1.0)
        target += 1
        n -= 1


@triton.jit
def through_an_integer(a, b, c, n):
    tl.atomic_add((b.to(tl.int64) + 4).to(tl.pointer_type(tl.float32)), 1.0)


@triton.jit
def through_a_descriptor(a, b, c, n):
    tiles = tl.make_tensor_descriptor(c, [64, 32], [32, 1], [16, 32])
    tiles.store([0, 0], tl.make_tensor_descriptor(b, [64, 32], [32, 1], [16, 32]).load([0, 0]))


@triton.jit
def through_assembly(a, b, c, n):
    tl.inline_asm_elementwise("st.global.u32 [$1], 0; mov.u32 $0, 0;", "=r,l", [b], tl.int32, False, 1)


@triton.jit
def through_a_table(a, b, c, n):
    tl.store(tl.load(a).to(tl.pointer_type(tl.float32)), 1.0)


@triton.jit
def through_a_number(a, b, c, n):
    tl.store(n.to(tl.int64).to(tl.pointer_type(tl.float32)), 1.0)


@triton.jit
def reading_through_a_table(a, b, c, n):
    tl.store(c, tl.load(tl.load(a).to(tl.pointer_type(tl.float32))))


@pytest.mark.parametrize(
    ("function", "reads", "writes", "indirect"),
    [
        (through_a_callee_and_a_loop, "a", "c", False),
        (through_a_branch, "a", "bc", False),
        (through_an_integer, "b", "b", False),
        (through_a_descriptor, "b", "c", False),
        (through_assembly, "b", "b", False),
        (through_a_table, "a", "", True),
        (through_a_number, "", "", True),
        (reading_through_a_table, "a", "c", False),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_reads_and_writes_are_found(function, reads, writes, indirect):
    found = frontend.lower(variant(function, I64, F32, F32, 7)).access
    assert (found.reads, found.writes, found.indirect) == (tuple(reads), tuple(writes), indirect)


def test_writes_are_found_in_tuples_descriptors_and_gluon():
    assert frontend.lower(variant(library_call, (F32, F32), 3)).access.writes == ("pair",)
    assert frontend.lower(variant(kernels.double_tiles, TILES, TILES, 16)).access.writes == ("target",)
    assert frontend.lower(variant(gluon_bump, F32, 256, 2, num_warps=2)).access.writes == ("x",)


def test_a_stored_binary_serves_as_tritons_compiled_kernel(driver):
    compiled = cachetune.cached_autotune(kernels.blocks(64))(kernels.add)[(1,)](F32, F32, F32, 64)
    assert isinstance(compiled, triton.compiler.CompiledKernel) and compiled.metadata.target.arch == 90
    assert {"ttir", "ttgir", "llir", "ptx", "cubin"} <= compiled.asm.keys() and compiled.packed_metadata[
        0
    ] == 4
    assert compiled.launch_metadata((1, 1, 1), 0, F32, F32, F32, 64, 64).get()["name"] == "add"


def test_the_dispatcher_passes_what_the_kernel_declares(driver):
    kernel = cachetune.cached_autotune(kernels.blocks(64))(kernels.add)
    pointer = F32.data_ptr().to_bytes(8, "little")
    assert driver.passed(lambda: kernel[(1,)](F32, F32, F32, 7)) == [
        *[pointer] * 3,
        b"\7\0\0\0",
        bytes(8),
        bytes(8),
    ]


def test_launch_hooks_that_are_added_later_hear_of_each_launch(driver, monkeypatch):
    kernel, heard = cachetune.cached_autotune(kernels.blocks(64))(kernels.add), []
    for _ in range(2):
        kernel[(1,)](F32, F32, F32, 64)
    launches = driver.last.count
    monkeypatch.setattr("cachetune.runtime.backends.gpu.raw_stream", lambda index: 0)
    triton.knobs.runtime.launch_enter_hook.add(heard.append)
    try:
        for _ in range(2):
            kernel[(1,)](F32, F32, F32, 64)
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(heard.append)
    assert [metadata.get()["name"] for metadata in heard] == ["add"] * 2
    assert driver.last.count == launches + 2


def test_this_release_is_known_and_an_unknown_one_uses_tritons_compiler(
    simulated, monkeypatch, caplog, tmp_path, counted
):
    assert toolchain.is_known() and not hooks.needs_own_compiler()
    monkeypatch.setattr(toolchain, "VERSION", (4, 0))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    simulated.compiles, x = True, torch.zeros(16)
    for _ in range(2):
        cachetune.cached_autotune(kernels.blocks(16, 32))(kernels.bump)[(1,)](x, 16)
    assert x.tolist() == [2] * 16 and counted.searches == 1 and len(list(tmp_path.rglob("*.cubin"))) == 2
    assert caplog.text.count("is newer than any") == 1
