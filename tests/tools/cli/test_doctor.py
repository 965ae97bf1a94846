"""What `doctor` says of Triton and of launches."""

import ctypes
import importlib.machinery
import json
import types

import pytest
import torch
import triton

import cachetune
from cachetune import _torch
from cachetune.core import settings
from cachetune.runtime.backends import gpu
from cachetune.runtime.dispatch import native
from tests.doubles.driver import CURRENT_STREAM, library

_DOCTOR = """
import sys
from cachetune.tools.cli.main import main
{}
sys.exit(main(["doctor", "--json"]))
"""
_CHECKS = ["versions", "settings", "gpus", "dispatcher", "compiler", "launches"]
_CHECKS += ["store", "mounts", "tables", "remote"]


def by_check(rows):
    assert [row["check"] for row in rows] == _CHECKS
    return {row["check"]: (row["status"], row["detail"]) for row in rows}


@pytest.fixture
def doctor(command):
    return lambda: by_check(command("doctor", "--json").data)


@pytest.fixture
def adding(driver, monkeypatch):
    """The stand-in driver, with launches that do what the probe kernel does."""
    shape, pointers = [ctypes.c_uint] * 7, ctypes.POINTER(ctypes.c_void_p)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *shape, ctypes.c_void_p, pointers, ctypes.c_void_p)
    def launch(*arguments):
        total, step = arguments[-2][:2]
        address = ctypes.c_void_p.from_address(total).value
        ctypes.c_float.from_address(address).value += ctypes.c_float.from_address(step).value
        return 0

    monkeypatch.setattr(torch.version, "cuda", None)  # it gives the streams, and not torch
    functions = {name: getattr(library(), name) for name in native._DRIVER_FUNCTIONS}
    native.connect(types.SimpleNamespace(**functions | {"cuLaunchKernel": launch}), {0: CURRENT_STREAM}.get)
    yield


def check_launches_from_c(found):
    assert found["dispatcher"][0] == "ok" and "C extension is loaded" in found["dispatcher"][1]
    status, detail = found["launches"]
    assert status == "ok" and "right result; 3 of 3 warm launches went from C" in detail, detail
    assert "because" not in detail and "slower" not in str(found)


def test_it_launches_a_kernel_from_c(adding, doctor):
    check_launches_from_c(doctor())


@pytest.mark.gpu
def test_it_launches_a_kernel_from_c_on_a_gpu(script):
    check_launches_from_c(by_check(json.loads(script(_DOCTOR.format("")).stdout)))


@pytest.mark.gpu
def test_on_a_gpu_a_switch_of_tritons_is_named(script):
    found = by_check(json.loads(script(_DOCTOR.format(""), TRITON_ALWAYS_COMPILE="1").stdout))
    status, detail = found["launches"]
    assert status == "note" and "right result; 0 of 3" in detail and "TRITON_ALWAYS_COMPILE" in detail


def test_a_wrong_result_is_a_failure(driver, command):
    result = command("doctor", "--json")
    status, detail = by_check(result.data)["launches"]
    assert (result.code, status) == (1, "fail") and "gave 0 instead of 31" in detail


def test_it_says_why_launches_left_c(adding, doctor, monkeypatch):
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", lambda metadata: None)
    monkeypatch.setattr(gpu, "raw_stream", lambda device: CURRENT_STREAM)
    status, detail = doctor()["launches"]
    assert status == "note" and "right result; 0 of 3" in detail and "launch hooks are set" in detail


def test_in_the_interpreter_nothing_is_called_slower(doctor):
    cachetune.configure(backend="interpreter")
    found = doctor()
    status, detail = found["launches"]
    assert status == "note" and "right result; 0 of 3" in detail and "interpreter" in detail
    assert "slower" not in str(found)


def test_the_probe_keeps_out_of_the_users_store_and_remote(
    adding, doctor, fresh_store, tmp_path, monkeypatch
):
    monkeypatch.setenv("CACHETUNE_MODE", "sealed")
    monkeypatch.setenv("CACHETUNE_REMOTE", f"file://{tmp_path}")
    before = settings.current()
    assert doctor()["launches"][0] == "ok"
    assert settings.current() == before
    assert [path for folder in (fresh_store, tmp_path) for path in folder.rglob("*") if path.is_file()] == []


def test_a_torch_whose_tensors_c_cannot_read(driver, doctor, monkeypatch):
    monkeypatch.setattr(_torch, "tensor_access", lambda: ((0, 0, 0, 0), _torch.TensorLayout()))
    status, detail = doctor()["dispatcher"]
    assert status == "note" and "C extension is loaded, but is slower" in detail and "each tensor" in detail


def test_a_switch_of_tritons_is_named_without_a_gpu_too(doctor, monkeypatch):
    cachetune.configure(backend="interpreter")
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    status, detail = doctor()["compiler"]
    assert status == "note" and "because TRITON_ALWAYS_COMPILE is set" in detail


def test_rocm(driver, doctor, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    status, detail = doctor()["dispatcher"]
    assert status == "note" and "slower" in detail and "ROCm" in detail


@pytest.mark.parametrize(
    ("start", "words"),
    [
        ('sys.modules["cachetune.runtime.dispatch._dispatch"] = None', ["not built", "C compiler"]),
        (
            "import cachetune.runtime.dispatch as package; package.__path__.insert(0, '.')",
            ["cannot be imported", "file too short", "C compiler"],
        ),
        ("sys._is_gil_enabled = lambda: False", ["without the GIL", "PYTHON_GIL=1"]),
    ],
)
def test_it_says_why_the_extension_is_not_loaded(script, tmp_path, start, words):
    (tmp_path / f"_dispatch{importlib.machinery.EXTENSION_SUFFIXES[0]}").write_text("cut off")
    found = by_check(json.loads(script(_DOCTOR.format(start)).stdout))
    status, detail = found["dispatcher"]
    assert status == "note" and "C extension is loaded" not in detail
    assert all(each in detail for each in ["slower", *words]), detail
    assert "right result; 0 of 3" in found["launches"][1] and words[0] in found["launches"][1]


@pytest.mark.parametrize(
    ("package", "words"),
    [
        ("raise ModuleNotFoundError(name='triton')", "Triton is not installed"),
        ("__version__ = '3.4.0'", "Triton 3.4.0, and cachetune needs 3.5"),
        ("raise OSError('libtriton.so is cut off')", "cannot be imported: OSError: libtriton.so is cut off"),
    ],
)
def test_a_triton_that_cannot_serve_is_one_finding(script, tmp_path, package, words):
    (tmp_path / "triton.py").write_text(package)
    result = script(_DOCTOR.format(""), check=False)
    found = by_check(json.loads(result.stdout))
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert [check for check, (status, _) in found.items() if status == "fail"] == ["versions"]
    assert words in found["versions"][1] and result.stdout.count(words) == 1
    assert found["launches"] == ("note", "not checked: see versions")
