"""Every knob of Triton's compiler is in a key, or is known to need no place there."""

import inspect
import os
import re

import pytest
import triton
from triton import knobs

from cachetune._triton import frontend, hooks, toolchain
from cachetune.compiler import builds
from cachetune.core import settings
from tests import kernels
from tests._triton.test_compiles import F16, F32, variant

GROUPS = ("compilation", "language", "nvidia", "amd", "runtime")
SWITCHES = {name for _, name in (*toolchain.LISTED_KNOBS, *toolchain.UNLISTED_KNOBS)}
SWITCHES |= {"fp32_default", "default_fp_fusion"}
FILES = {"ptxas", "ptxas_blackwell", "codegen_path", "swap_mir"}
IN_OPTIONS = {"libdevice_path", "ptxas_options", "fpsan_homomorphic_casts", "instrumentation_mode", "debug"}
NOT_STORED = {"override", "dump_ir", "always_compile", "use_ir_loc"}
NO_CODE = {
    *("allow_non_constexpr_globals", "front_end_debugging", "store_binary_only", "mock_ptx_version"),
    *("dump_amdgcn", "dump_nvptx", "dump_ptxas_log", "cuobjdump", "nvdisasm", "libcuda_path", "libhip_path"),
    *("interpret", "listener", "jit_cache_hook", "jit_post_compile_hook", "add_stages_inspection_hook"),
    *("launch_enter_hook", "launch_exit_hook", "kernel_load_start_hook", "kernel_load_end_hook"),
    "kernel_unload_hook",
}
CLASSIFIED = SWITCHES | FILES | IN_OPTIONS | NOT_STORED | NO_CODE

PRESENT = {
    name: getattr(knobs, group)
    for group in GROUPS
    for name, value in vars(type(getattr(knobs, group))).items()
    if not name.startswith("_") and not inspect.isfunction(value)
}
TEXTS = {"fp32_default": "tf32x3", "override_arch": "sm80", "dump_mir": "folder"}


def present(names):
    return sorted(names & PRESENT.keys())


def variable_of(name):
    return vars(type(PRESENT[name]))[name].key


def other_value(name):
    return TEXTS.get(name) or (0 if getattr(PRESENT[name], name) else 1)


def test_each_knob_is_classified():
    assert "use_buffer_ops" in PRESENT
    assert not PRESENT.keys() - CLASSIFIED, "if one changes code, `toolchain.environment` has to show it"


def test_the_backends_read_no_other_variable():
    reads = re.compile(r"""(?:getenv\w*\(|environ\.get\(|environ\[)\s*["'](\w+)""")
    sources = [*toolchain.ROOT.glob("backends/*/compiler.py"), *toolchain.ROOT.glob("compiler/*.py")]
    found = {name for source in sources for name in reads.findall(source.read_text())}
    assert len(sources) > 2 and found <= {"DISABLE_LLVM_OPT", "LLVM_IR_ENABLE_DUMP", "LLVM_ENABLE_TIMING"}


def test_where_nothing_is_set_the_key_has_nothing(script):
    unset = "import os; [os.environ.pop(name) for name in list(os.environ) if name.startswith('TRITON_')]\n"
    assert (
        script(unset + "from cachetune._triton import toolchain as t; print(t.environment())").stdout == "\n"
    )


@pytest.mark.parametrize("name", present(SWITCHES))
def test_a_switchs_variable_changes_the_key(name, monkeypatch):
    before = toolchain.environment()
    monkeypatch.setenv(variable_of(name), str(other_value(name)))
    assert toolchain.environment() != before


@pytest.mark.parametrize("name", present(SWITCHES))
def test_so_does_the_knob_without_its_variable(name, monkeypatch):
    before = toolchain.environment()
    monkeypatch.setitem(vars(PRESENT[name]), name, other_value(name))
    assert toolchain.environment() != before


def test_a_knob_that_sets_its_variable_has_the_variables_key(monkeypatch):
    with knobs.amd.scope():
        knobs.amd.use_buffer_ops, knobs.amd.scalarize_packed_fops = False, True
        by_knob = toolchain.environment()
    monkeypatch.setenv("AMDGCN_USE_BUFFER_OPS", "0")
    monkeypatch.setenv("AMDGCN_SCALARIZE_PACKED_FOPS", "true")
    assert toolchain.environment() == by_knob


def test_a_switch_that_is_spelled_out_as_off_keeps_the_key(monkeypatch):
    before = toolchain.environment()
    monkeypatch.setenv("AMDGCN_SCALARIZE_PACKED_FOPS", "0")
    assert toolchain.environment() == before


@pytest.mark.parametrize("name", present(NOT_STORED))
def test_these_keep_binaries_out_of_the_store(name, monkeypatch):
    monkeypatch.setenv(variable_of(name), "1")
    assert hooks.needs_own_compiler()


@pytest.mark.parametrize(
    ("name", "by_knob"),
    [*((name, by_knob) for name in present(FILES) for by_knob in (0, 1)), ("LLVM_PASS_PLUGIN_PATH", 0)],
)
def test_a_file_counts_by_its_content(name, by_knob, monkeypatch, tmp_path):
    def key(place, content):
        (file := tmp_path / place / "kernel.txt").parent.mkdir()
        file.write_text(content)
        path = os.fspath(file.parent if name == "swap_mir" else file)
        if by_knob:
            monkeypatch.setitem(vars(PRESENT[name]), name, path)
        else:
            monkeypatch.setenv(variable_of(name) if name in PRESENT else name, path)
        return toolchain.environment()

    assert toolchain.environment() != key("a", "one") == key("b", "one") != key("c", "two")


@triton.jit
def scaled_product(a, out):
    at = triton.language.arange(0, 32)[:, None] * 32 + triton.language.arange(0, 32)[None, :]
    tile = triton.language.load(a + at)
    product = triton.language.dot(tile, tile)
    triton.language.store(out + at, product * product + product * 3.0)


def test_scalarized_code_is_another_binary(monkeypatch):
    def binary():
        made = variant(scaled_product, F16, F32, target="gfx942", num_warps=1)
        return builds.submit(made, "config", settings.current()).binary()

    packed = binary()
    monkeypatch.setenv("AMDGCN_SCALARIZE_PACKED_FOPS", "1")
    scalar = binary()
    assert scalar.code != packed.code and scalar.key.differences(packed.key) == ["environment"]


def test_another_libdevice_is_another_binary(monkeypatch, tmp_path):
    def key():
        return frontend.binary_key(variant(kernels.add, F32, F32, F32, 7, 128))[0]

    before = key()
    (tmp_path / "libdevice.bc").write_text("other")
    monkeypatch.setenv("TRITON_LIBDEVICE_PATH", str(tmp_path / "libdevice.bc"))
    assert key().differences(before) == ["options"]


def test_a_worker_adds_no_ptxas_options_of_its_own(script):
    """Triton makes the variable an option's default when it is imported, as a worker does later."""
    program = """
        import os
        import cachetune
        from cachetune.compiler import builds
        from cachetune.core import settings
        from tests import kernels
        from tests._triton.test_compiles import F32, variant

        os.environ["PTXAS_OPTIONS"] = "--no-such-option"
        builds.submit(variant(kernels.add, F32, F32, F32, 7, 64), "config", settings.current()).wait()
        del os.environ["PTXAS_OPTIONS"]
        build = builds.submit(variant(kernels.add, F32, F32, F32, 7, 128), "config", settings.current())
        print(build.binary().metadata["ptx_options"])
    """
    assert script(program).stdout == "None\n"
