"""Binaries go onto the GPU before their first launch, which then loads nothing."""

import dataclasses

import pytest
import torch

import cachetune
from cachetune import CachetuneError, configure
from cachetune.compiler import builds
from cachetune.core import Key, settings
from cachetune.runtime.backends.gpu import Gpu
from cachetune.runtime.preload import Preloaded, preload
from cachetune.store import entries, open_store, transfer
from tests import kernels
from tests._triton.test_compiles import variant
from tests.compiler.test_misses import X, launcher


def build(function, *arguments, **options):
    return builds.submit(variant(function, *arguments, **options), "config", settings.current()).binary()


@pytest.fixture
def gpu(driver, monkeypatch):
    """With `loads()`: how many modules the driver has been given since the test began."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    count = driver.variable("modules_loaded")
    before = count.value
    driver.loads = lambda: count.value - before
    return driver


@pytest.fixture
def bundle(driver, tmp_path):
    """Two binaries for this GPU, and three for others or for another toolchain."""
    ours = build(kernels.bump, X, 7, 7, 16)
    build(kernels.mark, X, 7, 16)
    for part, text in (("target", "sm_80"), ("toolchain", "triton 1.0"), ("environment", "A=1")):
        key = Key({**ours.key.parts, part: text})
        open_store().put_binary(dataclasses.replace(ours, key=key, code=ours.code + text.encode()), b"")
    transfer.export_bundle(open_store(), tmp_path / "warm.zip")
    configure(dir=tmp_path / "empty", mounts=[tmp_path / "warm.zip"], mode="sealed")
    return tmp_path / "warm.zip"


def test_launches_use_the_modules_that_it_loaded(bundle, gpu, warned):
    assert cachetune.preload() == preload(bundle, str(bundle)) == Preloaded(2, ())
    assert gpu.loads() == 2
    launches = gpu.last.count
    launcher(kernels.bump)(X, 7, 7)
    launcher(kernels.bump)(X, 16, 1)
    launcher(kernels.mark)(X, 7, 16)
    assert (gpu.loads(), gpu.last.count, warned()) == (2, launches + 3, [])


def test_kernels_can_be_chosen(bundle, gpu, warned):
    assert (preload(kernels="bu*").loaded, gpu.loads()) == (1, 1)
    assert preload(kernels=["other"]).loaded == 0 and "no binary was found for sm_90" in warned()[0]


def test_the_setting_loads_the_mounts_at_the_first_launch(bundle, gpu):
    launcher(kernels.bump)(X, 7, 7)
    assert gpu.loads() == 1
    configure(preload=True)
    launcher(kernels.bump)(X, 7, 7)
    assert gpu.loads() == 2


def test_what_is_damaged_or_refused_is_named_and_the_rest_loads(gpu, fresh_store, warned, monkeypatch):
    sound, torn, refused, large = (build(kernels.mark, X, 7, block) for block in (1, 2, 3, 4))
    torn_name = entries.name_of(torn)
    (fresh_store / "v1" / torn_name).write_bytes(b"torn")
    open_store().put_binary(dataclasses.replace(refused, code=b"no cubin"), b"")
    load = gpu.preload

    def short_of_memory(binary):
        if binary.key == large.key:
            raise MemoryError("out of memory")
        return load(binary)

    monkeypatch.setattr(gpu, "preload", short_of_memory)
    done = preload(fresh_store)
    assert (done.loaded, len(done.skipped)) == (1, 3)
    [warning] = warned()
    assert f"{torn_name} in {fresh_store}: its checksum" in warning
    assert f"mark ({refused.key.digest[:12]}): the driver cannot load it" in warning
    assert f"mark ({large.key.digest[:12]}): out of memory" in warning
    assert sound.key.digest[:12] not in warning


def test_a_gpu_on_which_triton_loads_gives_a_warning(bundle, gpu, warned, monkeypatch):
    monkeypatch.setattr(type(gpu), "preload", Gpu.preload)
    assert preload().loaded == 0 and "Triton loads the binaries" in warned()[0]


def test_bad_paths_are_refused_before_anything_is_loaded(bundle, gpu, tmp_path):
    (tmp_path / "text").write_text("no zip")
    for path in (tmp_path / "missing.zip", tmp_path / "text", tmp_path):
        with pytest.raises(CachetuneError, match=f"cannot preload {path}"):
            preload(bundle, path)
    with configure(mounts=[]), pytest.raises(ValueError, match="name a bundle"):
        preload()
    assert gpu.loads() == 0


def test_the_interpreter_loads_nothing(fresh_store):
    build(kernels.mark, X, 7, 16)
    configure(backend="interpreter")
    assert preload(fresh_store) == Preloaded(0, ())


@pytest.mark.gpu
def test_a_new_process_loads_no_module_after_it(script, fresh_store):
    launcher(kernels.bump)(torch.zeros(16, device="cuda"), 7, 3)
    text = """
        import sys, torch, cachetune
        from cachetune.runtime.backends.driver import Driver
        from tests import kernels
        cachetune.install()
        print(cachetune.preload(sys.argv[1]).loaded)
        Driver.load = None
        x = torch.zeros(16, device="cuda")
        kernels.bump[(1,)](x, 16, 3)
        print(x.sum().item())
    """
    assert script(text, fresh_store, CACHETUNE_MODE="sealed").stdout.split() == ["1", "48.0"]
