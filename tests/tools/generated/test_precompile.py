"""`precompile(kernels)`, and `cachetune precompile` on generated files."""

import faulthandler
import io
import os
import sys
import time

import pytest
import torch
import triton

import cachetune
from cachetune import load_source, precompile
from cachetune.heuristics import grid
from cachetune.tools.generated import lowering
from tests import kernels
from tests.tools.generated import texts

FIRST_STORE = texts.HEADER_LINES + texts.KERNEL_LINES


@pytest.fixture(params=[1, 4], ids=["in the caller", "in forks"])
def jobs(request):
    with cachetune.configure(jobs=request.param):
        yield


def many(count, **keywords):
    return [texts.kernel(f"fill_{number}", f"{number}.0", **keywords) for number in range(count)]


def test_a_call_finds_what_was_precompiled(jobs, simulated, counted):
    module = load_source(texts.module(*many(8), texts.kernel("twin", "0.0")))
    done = precompile(module, simulated.target.arch)
    assert (done.kernels, done.compiled, done.problems, counted.compiles) == (9, 16, (), 16)
    again = precompile([module.fill_0, module.fill_1, module.fill_1], "sm_90")
    assert (again.kernels, again.compiled, again.stored) == (2, 0, 4)
    simulated.compiles = True
    out = torch.zeros(40)
    module.fill_7.run(out, 40, grid=grid(40))
    assert (out.unique().tolist(), counted.compiles) == ([7.0], 16)


@pytest.mark.parametrize("closed", [False, True], ids=["none", "closed"])
def test_a_process_without_stderr_can_precompile(monkeypatch, closed):
    stream = io.StringIO()
    stream.close()
    module = load_source(texts.module(*many(1, sizes=(16,))))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream if closed else None)
        done = precompile(module, 90)
    assert (done.compiled, done.problems) == (1, ())


def test_for_this_gpu_a_kernel_with_a_winner_needs_only_that(jobs, driver, command):
    module = load_source(texts.module(*many(8)))
    module.fill_0.run(torch.zeros(40), 40, grid=grid(40))
    done = precompile(module)
    assert (done.compiled, done.stored) == (14, 1)


def test_a_kernel_that_does_not_compile_is_named_with_its_line(jobs, warned):
    broken, partly = texts.kernel("broken", "missing"), texts.kernel("partly", sizes=(16, 24))
    module = load_source(texts.module(broken, partly, *many(7, sizes=(16,))))
    done = precompile([module], 90)
    [problem] = done.problems
    assert problem.startswith(f"{module.__file__}, line {FIRST_STORE}: broken: ") and "missing" in problem
    assert (done.kernels, done.compiled, warned()) == (9, 7, [f"cachetune: {problem}"])


@pytest.mark.parametrize(
    ("fate", "reason"), [(os.abort, "process died"), (lambda: time.sleep(60), "over 5 s")]
)
def test_a_front_end_that_dies_or_hangs_costs_one_kernel(monkeypatch, fate, reason):
    lower = lowering.Lowering._kernel

    def fated(self, tuner):
        if tuner.fn.__name__ == "fill_0":
            faulthandler.disable()
            fate()
        return lower(self, tuner)

    monkeypatch.setattr(lowering.Lowering, "_kernel", fated)
    with cachetune.configure(jobs=2, compile_timeout=5):
        done = precompile(load_source(texts.module(*many(4, sizes=(16,)))), 90)
    [problem] = done.problems
    assert "fill_0" in problem and reason in problem
    assert done.compiled == 3


def test_a_heuristic_that_raises_costs_one_kernel(jobs):
    heuristic = "@triton.heuristics({'num_warps': lambda values: 4 // values['xnumel']})\n@triton.jit"
    raising = texts.kernel("raising").replace("@triton.jit", heuristic)
    done = precompile(load_source(texts.module(raising, *many(7, sizes=(16,)))), 90)
    [problem] = done.problems
    assert "raising: ZeroDivisionError" in problem and done.compiled == 7


def test_a_generated_package_may_import_its_own_parts(command, tmp_path):
    folder = tmp_path / "generated_package" / "inner"
    folder.mkdir(parents=True)
    for each in (folder, folder.parent):
        (each / "__init__.py").touch()
    (folder.parent / "helpers.py").write_text("import triton\n@triton.jit\ndef two():\n    return 2.0\n")
    (folder / "kernel.py").write_text(
        texts.module("from ..helpers import two\n", texts.kernel(value="two()"))
    )
    done = command("precompile", folder, "--target", "sm_90", "--json")
    assert (done.data["compiled"], done.data["problems"]) == (2, [])


def test_what_has_no_signature_is_named():
    with pytest.raises(TypeError, match="Manifest"):
        precompile([triton.autotune(kernels.blocks(16), [])(kernels.add)], 90)
    with pytest.raises(TypeError, match="'text'"):
        precompile("text", 90)
    [problem] = precompile([cachetune.cached_autotune(kernels.blocks(16))(kernels.add)], 90).problems
    assert "add: ValueError: precompile needs the signature" in problem
    assert precompile([], 90).kernels == 0


def test_without_a_gpu_or_a_target_it_only_finds_mistakes():
    with cachetune.configure(backend="interpreter"):
        done = precompile(load_source(texts.module(texts.kernel(), texts.kernel("broken", "missing"))))
    assert (done.kernels, done.compiled, len(done.problems)) == (2, 0, 1)


def test_progress_is_shown(monkeypatch, caplog):
    monkeypatch.setattr("cachetune.tools.manifest.report._LINE_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", io.StringIO())
    precompile(load_source(texts.module(*many(2, sizes=(16,)))), 90)
    assert caplog.messages == ["cachetune: 1 kernels done, of 2", "cachetune: 2 kernels done, of 2"]


@pytest.mark.parametrize("count", [1, 9], ids=["few files", "many files"])
def test_the_command_takes_files_and_folders_and_goes_on_after_mistakes(command, tmp_path, count):
    folder = tmp_path / "out [1]"
    (folder / "deep" / ".hidden").mkdir(parents=True)
    for number, kernel in enumerate(many(count, sizes=(16,))):
        (folder / "deep" / f"{number}.py").write_text(texts.module(kernel))
    (folder / "deep" / ".hidden" / "no.py").write_text("import triton; 1 / 0")
    (folder / "unrelated.py").write_text("raise SystemExit(1)")
    (folder / "torn.py").write_text("import triton\n\ndef torn(:\n")
    mixed = texts.module(
        texts.kernel("empty", sizes=()), texts.kernel("broken", "missing"), texts.kernel("ok", "0.5")
    )
    (tmp_path / "mixed.py").write_bytes(b"\xef\xbb\xbf" + mixed.replace("\n", "\r\n").encode())
    paths = [folder, tmp_path / "mixed.py", tmp_path / "absent.py"]
    done = command("precompile", *paths, "--target", "sm_90", "--target", "sm_80", "-j", "2", "--json")
    assert (done.code, done.data["kernels"], done.data["compiled"]) == (1, count + 2, 2 * (count + 2))
    problems = sorted(done.data["problems"])
    assert [problem.removeprefix(f"{tmp_path}/").split(": ")[:2] for problem in problems] == [
        ["absent.py", "FileNotFoundError"],
        [f"mixed.py, line {FIRST_STORE + texts.KERNEL_LINES}", "broken"],
        ["mixed.py, line 6", "ValueError"],
        ["out [1]/torn.py, line 3", "SyntaxError"],
    ]


def test_the_command_says_when_there_is_no_kernel(command, tmp_path):
    done = command("precompile", tmp_path, "--target", "sm_90")
    assert done.code == 1 and "no generated kernel" in done.err
    assert "are for manifests" in command("precompile", tmp_path, "--ray", "auto").err
