"""Generated kernels in manifests."""

import shutil
import sys

import torch

import cachetune
from cachetune.heuristics import grid
from tests import kernels
from tests.tools.generated import texts
from tests.tools.manifest.conftest import calls_in, search

LOOP = """
    import importlib.util, sys, torch, cachetune

    def loaded(path):
        spec = importlib.util.spec_from_file_location("generated", path)
        module = importlib.util.module_from_spec(spec)
        {registering}
        spec.loader.exec_module(module)
        return module.fill

    manifest = cachetune.Manifest("work.jsonl")
    for kernel in map(loaded, sys.argv[1:]):
        manifest.add(kernel, torch.float32, 40)
"""


def test_a_loaded_kernel_is_replayed_from_the_manifest_alone(simulated, work, command, fresh_store, counted):
    module = cachetune.load_source(texts.module())
    with cachetune.record(work):
        module.fill.run(torch.zeros(40), 40, grid=grid(40))
    del sys.modules[module.__name__]
    shutil.rmtree(fresh_store)
    done = command("precompile", work, "--target", "sm_90", "--json").data
    assert (done["compiled"], done["problems"]) == (2, [])
    search(work)
    assert counted.searches == 2


def test_a_loop_over_generated_files_records_each_kernels_own(script, work, command, tmp_path):
    paths = [tmp_path / f"{number}.py" for number in range(3)]
    for number, path in enumerate(paths):
        path.write_text(texts.module(texts.kernel(value=f"{number}.0")))
    for registering in ("", "sys.modules['generated'] = module"):
        work.unlink(missing_ok=True)
        script(LOOP.format(registering=registering), *paths)
        places = [(call["kernel"]["file"], call["kernel"]["attribute"]) for call in calls_in(work)]
        assert places == [(str(path), "fill") for path in paths]
        done = command("precompile", work, "--target", "sm_90", "--json").data
        assert (done["compiled"] + done["stored"], done["problems"]) == (6, [])


def test_a_kernel_that_only_a_loop_names_is_refused(script):
    done = script(
        """
        import torch, cachetune
        from tests import kernels

        meta = {"signature": {0: "*i32", 1: "i32"}}
        for size in (16, 32):
            kernel = cachetune.cached_autotune(kernels.blocks(size), meta)(kernels.mark)
            cachetune.Manifest("work.jsonl").add(kernel, torch.int32, 40)
        """,
        check=False,
    )
    assert "mark cannot be added to a manifest: no module or script file has it" in done.stderr


def test_a_tuner_that_has_no_name_is_precompiled_through_its_function(driver, work, command, counted):
    with cachetune.record(work), cachetune.configure(dir=work.parent / "elsewhere"):
        cachetune.cached_autotune(kernels.blocks(16, 32))(kernels.mark).run(torch.zeros(4), 4, grid=(1,))
    assert command("precompile", work, "--target", "sm_90", "--json").data["compiled"] == 2
    counted.reset()
    cachetune.cached_autotune(kernels.blocks(16, 32))(kernels.mark).run(torch.zeros(4), 4, grid=(1,))
    assert counted.compiles == 0
