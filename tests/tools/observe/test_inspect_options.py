"""Every option of the NVIDIA backend can be tuned or set, and is part of the binary's key."""

import json
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia.compiler import CUDAOptions

import cachetune
from cachetune.core.records import Binary
from cachetune.store import manage, open_store
from cachetune.tools.cli.main import main

META = {"signature": {"x": "*fp32"}}
DEFAULTS = vars(CUDAOptions())
OTHER_VALUES = {
    "num_warps": 2,
    "num_ctas": 2,
    "num_stages": 5,
    "maxnreg": 64,
    "min_shared_mem": 4096,
    "cluster_dims": (2, 1, 1),
    "ptx_version": 86,
    "ptx_options": "--opt-level=1",
    "supported_fp8_dtypes": ("fp8e5",),
    "deprecated_fp8_dot_operand_dtypes": ("fp8e5",),
    "default_dot_input_precision": "ieee",
    "allowed_dot_input_precisions": ("ieee",),
    "arch": "sm90",
}
TRITONS_OWN = {"backend_name", "warp_size", "instrumentation_mode", "max_num_imprecise_acc_default"}
"""Triton sets these itself, from the target and the profiler."""


@triton.jit
def fused(x):
    offsets = tl.arange(0, 256)
    values = tl.load(x + offsets)
    tl.store(x + offsets, values * values + values)


def binaries():
    return [each.record for each in manage.list_entries(open_store()) if isinstance(each.record, Binary)]


def precompile(space, capability=90):
    cachetune.cached_autotune(space, META)(fused).precompile(capability)


def test_every_option_reaches_the_compiler_and_the_key():
    names = sorted(DEFAULTS.keys() - TRITONS_OWN - {"extern_libs", "ir_override"})
    precompile([triton.Config({})], 100)
    [plain] = binaries()
    values = {name: OTHER_VALUES.get(name, not plain.metadata[name]) for name in names}
    precompile([cachetune.Space(**{name: [value]})[0] for name, value in values.items()], 100)
    changed = [binary for binary in binaries() if binary.key != plain.key]
    for name, value in json.loads(json.dumps(values)).items():
        assert [binary.metadata[name] for binary in changed].count(value) >= 1, name
        assert plain.metadata[name] != value, name
    assert len(changed) == len(names)


def test_files_are_keyed_by_their_content(tmp_path):
    precompile([triton.Config({})])
    [plain] = binaries()
    ptx, override = open_store().get_stages(plain.key.digest)["ptx"], tmp_path / "fused.ptx"
    for text in (ptx, ptx.replace("fma.rn", "fma.rz")):
        override.write_text(text)
        precompile(cachetune.Space(ir_override=str(override)))
    assert len({binary.key for binary in binaries()}) == 3
    assert len({binary.code for binary in binaries()}) >= 2
    library, libdevice = tmp_path / "mine.bc", Path(dict(DEFAULTS["extern_libs"])["libdevice"]).read_bytes()
    for content in (libdevice, libdevice + bytes(4)):
        library.write_bytes(content)
        precompile(cachetune.Space(extern_libs=[{"mine": str(library)}]))
    assert len({binary.key for binary in binaries()}) == 5


def test_an_option_of_the_call_changes_the_code_and_both_keys(simulated, counted):
    simulated.compiles, simulated.executes = True, False
    kernel = cachetune.autotune(cachetune.Space(num_warps=[1, 2]), key=[])(fused)
    for fusion in (True, False):
        kernel[(1,)](torch.ones(256), enable_fp_fusion=fusion)
    assert (counted.searches, len(binaries())) == (2, 4)
    for binary in binaries():
        ptx = open_store().get_stages(binary.key.digest)["ptx"]
        assert ("fma.rn" in ptx) == binary.metadata["enable_fp_fusion"]


def test_a_ptxas_failure_shows_its_reason_and_no_ptx(simulated, capfd, caplog):
    simulated.compiles, simulated.executes = True, False
    space = cachetune.Space(ptx_options=[None, "--no-such-flag"])
    cachetune.autotune(space, key=[])(fused)[(1,)](torch.ones(256))
    with pytest.raises(cachetune.NoViableConfigError) as raised:
        precompile(space[1:])
    during_search = "".join(capfd.readouterr()) + caplog.text
    assert main(["inspect", "fused", "ptx_options='--no-such-flag'"]) == 0
    for text in (str(raised.value), during_search, capfd.readouterr().out):
        assert "Unknown option '-no-such-flag'" in text
        assert ".entry" not in text and len(text) < 2000
