"""The installed Triton decides which targets there are."""

import subprocess

import pytest
import torch

import cachetune
from cachetune._triton import targets, toolchain
from cachetune.compiler import builds
from cachetune.core import Target, devices, settings
from cachetune.store import open_store
from tests import kernels
from tests._triton.test_compiles import F16, F32, variant

SINCE = {"sm_107": (3, 9), "gfx1250": (3, 6), "gfx1103": (3, 5)}


@pytest.mark.parametrize(
    ("target", "marks"),
    [
        ("sm_107", [".target sm_107a", "tcgen05.mma"]),
        ("gfx1250", ["gfx1250", ".wavefront_size: 32"]),
        ("gfx1103", ["gfx1103", ".wavefront_size: 32"]),
    ],
)
def test_a_target_outside_the_table_is_compiled(target, marks):
    if SINCE[target] > toolchain.VERSION:
        pytest.skip("this Triton lacks it")
    made = variant(kernels.matmul, F16, F16, F32, 64, 64, 64, 64, 32, target=target)
    binary = builds.submit(made, "config", settings.current()).binary()
    stages = open_store().get_stages(binary.key.digest)
    assembly = stages.get("ptx") or stages["amdgcn"]
    assert binary.code.startswith(b"\x7fELF") and binary.key.parts["target"] == target
    assert [mark for mark in marks if mark not in assembly] == []
    assert binary.metadata["warp_size"] == made.target.warp_size == 32


@pytest.mark.parametrize(
    "target", ["sm_99", "gfx943", *(name for name, since in SINCE.items() if since > toolchain.VERSION)]
)
def test_a_target_that_this_triton_lacks_is_refused(target, counted, capfd):
    tuner = cachetune.cached_autotune(kernels.blocks(4), {"signature": {0: "*i32", 1: "i32"}})(kernels.mark)
    with pytest.raises(
        ValueError, match=rf"target {target}: Triton 3\.\d+.* cannot compile for it \(.*{target}"
    ):
        tuner.precompile(target)
    assert counted.compiles == 0 and "error" not in capfd.readouterr().err


def test_a_compiler_that_does_not_work_is_not_held_against_the_target(monkeypatch, tmp_path):
    (ptxas := tmp_path / "ptxas").write_text(
        '#!/bin/sh\n[ "$1" = --version ] && echo "release 12.8" && exit\n'
        'echo "sm_90 sm_87: no disk" >&2; exit 1\n'
    )
    ptxas.chmod(0o755)
    monkeypatch.setenv("TRITON_PTXAS_PATH", str(ptxas))
    monkeypatch.setenv("TRITON_PTXAS_BLACKWELL_PATH", str(ptxas))
    assert targets._objection.__wrapped__(Target("cuda", 87)) is None


def test_the_question_is_asked_without_the_programs_start_up_hooks(monkeypatch, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "sm_99" in targets._objection.__wrapped__(Target("cuda", 99))
    assert not (tmp_path / "ran").exists()


def test_common_targets_and_the_gpu_that_is_here_start_no_process(monkeypatch):
    here = devices.facts_for(Target("cuda", 131))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_read_gpu", lambda index: here)
    monkeypatch.setattr(devices, "targets_here", set())
    monkeypatch.setattr(subprocess, "run", lambda *args, **options: pytest.fail("Triton was asked"))
    for target in (devices.current_facts(0).target, Target("cuda", 90), Target("hip", "gfx942", 64)):
        targets.require(target)
