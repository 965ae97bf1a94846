"""The stores, bundles, manifests and `.best_config` files that each release wrote still serve."""

import dataclasses
import json
import platform
import shutil
import tarfile

import pytest
import torch
import triton

import cachetune
from cachetune.tools.manifest.workload import Workload
from tests.releases.common import INSTALLED, MODULE, RELEASES, command, imported

SEARCH_COUNTERS = ("searches", "configs_timed", "compiles", "stand_ins")


class Release:
    """A copy of a release's files. The store and the `.best_config` files come only when asked for."""

    def __init__(self, source, folder, store):
        facts = json.loads((source / "release.json").read_text())
        self.triton = facts["triton"]
        self.gpu = facts["gpu"]
        self.winners = facts["winners"]
        self.store = store
        self.files = shutil.copytree(source, folder / "files", ignore=shutil.ignore_patterns("*.py"))
        self.code = folder / INSTALLED
        self.code.mkdir()
        shutil.copy(source / f"{MODULE}.py", self.code)

    def unpack_store(self):
        with tarfile.open(self.files / "store.tar.xz") as archive:
            archive.extractall(self.store, filter="data")

    def ship_best_configs(self):
        """Gives the names of their cases."""
        paths = sorted(self.files.glob("*.best_config"))
        assert paths
        for path in paths:
            shutil.copy(path, self.code)
        return [path.stem for path in paths]


def pytest_generate_tests(metafunc):
    if "name" not in metafunc.fixturenames:
        metafunc.parametrize("source", RELEASES, ids=lambda source: source.name)
        return
    cases = [
        pytest.param(source, name, id=f"{source.name}-{name}")
        for source in RELEASES
        for name in json.loads((source / "release.json").read_text())["winners"]
    ]
    metafunc.parametrize(("source", "name"), cases)


@pytest.fixture
def release(source, tmp_path, fresh_store):
    copy = Release(source, tmp_path, fresh_store)
    if triton.__version__ != copy.triton or platform.machine() != "x86_64":
        pytest.skip(f"the keys of {source.name} name the x86-64 wheel of Triton {copy.triton}")
    return copy


@pytest.fixture
def cases(release):
    with imported(release.code) as found, cachetune.configure(mode="strict"):
        yield found


@pytest.fixture
def gpu(release, simulated):
    simulated.name = release.gpu
    simulated.compiles = True
    return simulated


def launch_winner(gpu, case, winner, counted):
    """A search would not find the stored winner, as this clock makes it the slowest."""
    gpu.cost = lambda settings: 2.0 if settings == winner else 1.0
    configs = case.kernel.configs
    counted.reset()
    result = case.launch()
    assert case.kernel.best_config.all_kwargs() == winner
    assert len(configs) == 1 or configs[0].all_kwargs() != winner
    assert [name for name in SEARCH_COUNTERS if getattr(counted, name)] == []
    assert counted.store_hits == (len(configs) > 1)
    return result


def check_hit(gpu, case, winner, counted):
    gpu.launched.clear()
    out, expected = launch_winner(gpu, case, winner, counted)
    [values] = gpu.launched
    assert case.kernel.best_config.kwargs.items() <= values.items()
    assert torch.equal(out, expected)
    assert counted.binary_hits == gpu.compiles


def test_the_store_serves(release, cases, gpu, counted, name):
    release.unpack_store()
    case = cases[name]
    check_hit(gpu, case, release.winners[name], counted)
    if getattr(case.kernel, "search", None) is not None:
        # With every config timed, the winner would serve whatever the strategy's digest.
        assert len(case.kernel.configs_timings) < len(case.kernel.configs)


def test_nothing_serves_without_the_files(cases, gpu):
    for case in cases.values():
        with pytest.raises(cachetune.CacheMissError):
            case.launch()


def test_the_driver_loads_and_launches_the_binaries(release, cases, driver, counted):
    release.unpack_store()
    driver.name = release.gpu
    for name, case in cases.items():
        winner = release.winners[name]
        launches = driver.last.count
        launch_winner(driver, case, winner, counted)
        assert counted.binary_hits == 1, name
        assert driver.last.count == launches + 1, name
        assert driver.last.block[0] == 32 * winner["num_warps"], name
        assert driver.last.grid[0] == case.grid({"n": case.n, **winner})[0], name


def test_the_bundle_serves_mounted(release, cases, gpu, counted):
    with cachetune.configure(mounts=[release.files / "bundle.zip"]):
        for name, case in cases.items():
            check_hit(gpu, case, release.winners[name], counted)


def test_the_bundle_serves_imported(release, cases, gpu, counted):
    command("import", release.files / "bundle.zip")
    for name, case in cases.items():
        check_hit(gpu, case, release.winners[name], counted)


@pytest.mark.parametrize("mounted", [True, False])
def test_its_binaries_serve_calls_that_offer_more(release, cases, gpu, counted, mounted):
    """None was built for an `n` of 1, but those of `cached_meta` assume nothing about it."""
    if not mounted:
        release.unpack_store()
    offering_more = dataclasses.replace(cases["cached_verified"], n=1)
    with cachetune.configure(mode="sealed", mounts=[release.files / "bundle.zip"] * mounted):
        check_hit(gpu, offering_more, release.winners["cached_verified"], counted)


def test_its_lines_and_new_ones_show_together_what_varies(release, cases, gpu):
    release.unpack_store()
    manifest = release.files / "manifest.jsonl"
    with cachetune.record(manifest), cachetune.configure(mode="frozen"):
        dataclasses.replace(cases["with_callee"], n=2048).launch()
    lines = [line for line in Workload([manifest]) if line.fields["name"] == "with_callee"]
    assert [(line.fields["format"], line.general) for line in lines] == [(1, ("n",)), (2, ("n",))]
    report = json.loads(command("precompile", manifest, "--path", release.code, "--target", "90", "--json"))
    assert report["problems"] == []


def test_best_config_files_serve_beside_binaries(release, cases, gpu, counted):
    release.unpack_store()
    shutil.rmtree(release.store / "v1" / "tunings")
    for name in release.ship_best_configs():
        check_hit(gpu, cases[name], release.winners[name], counted)


def test_best_config_files_serve_without_a_store(release, cases, gpu, counted):
    gpu.compiles = False
    for name in release.ship_best_configs():
        check_hit(gpu, cases[name], release.winners[name], counted)


def test_load_cached_autotuning_reads_the_files(release, cases):
    for name in release.ship_best_configs():
        configs = cases[name].kernel.configs
        path = release.code / f"{name}.best_config"
        found = cachetune.load_cached_autotuning(path, cachetune.hash_configs(configs), configs)
        assert found.all_kwargs() == release.winners[name]


def test_precompile_from_meta_finds_the_binaries(release, cases, counted):
    release.unpack_store()
    kernel = cases["cached_meta"].kernel
    kernel.precompile(warm_cache_only_with_cc=90)
    assert counted.compiles == 0
    assert counted.binary_hits == len(kernel.configs)


@pytest.mark.parametrize("manifest", ["manifest.jsonl", "manifest-with-path.jsonl"])
def test_precompile_has_nothing_to_build(release, manifest):
    release.unpack_store()
    path = release.files / manifest
    report = json.loads(command("precompile", path, "--path", release.code, "--target", "90", "--json"))
    assert report["calls"] == len(path.read_text().splitlines())
    assert report["stored"] > 0
    assert report["compiled"] == report["failed"] == report["too_large"] == 0
    assert report["problems"] == []


def test_tune_has_nothing_to_search(release, monkeypatch):
    monkeypatch.setenv("CACHETUNE_BACKEND", "interpreter")
    release.unpack_store()
    report = json.loads(command("tune", release.files / "manifest.jsonl", "--path", release.code, "--json"))
    assert report["calls"] == report["stored"] == len(release.winners)
    assert report["tuned"] == report["skipped"] == 0


def test_recording_again_adds_no_line(release, cases, gpu):
    release.unpack_store()
    gpu.executes = False
    manifest = release.files / "manifest.jsonl"
    fresh = release.files / "fresh.jsonl"
    before = manifest.read_text()
    with cachetune.record(manifest), cachetune.record(fresh):
        for case in cases.values():
            case.launch()
    assert manifest.read_text() == before
    assert len(fresh.read_text().splitlines()) == len(cases)
