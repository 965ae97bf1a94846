"""What an earlier release stored is copied to today's keys, and then outlives edits of comments."""

# ruff: noqa: F811

import errno
import json
import zipfile

import pytest
import torch

import cachetune
from cachetune._triton import former
from cachetune.core import settings
from cachetune.core.records import Binary, Tuning, pack_stages
from cachetune.store import Store, manage, open_store, transfer
from cachetune.store.folder import Folder
from tests.releases.common import MODULE, RELEASES, command, imported
from tests.releases.test_stored import check_hit, gpu, release  # noqa: F401

pytestmark = pytest.mark.parametrize("source", RELEASES, ids=lambda source: source.name)


@pytest.fixture
def start(release, gpu, counted):
    def start(*names):
        with imported(release.code) as cases, cachetune.configure(mode="strict"):
            for name in names or cases:
                check_hit(gpu, cases[name], release.winners[name], counted)

    return start


def add_comments(release):
    path = release.code / f"{MODULE}.py"
    path.write_text(path.read_text().replace("):\n", "):  # a remark\n"))


def listed():
    return [each.record for each in manage.list_entries(open_store())]


def test_copies_serve_after_an_edit_and_are_listed_once(release, start, monkeypatch, tmp_path):
    release.unpack_store()
    before = len(listed())
    start()
    records = listed()
    assert len(records) == before
    binaries = {record.key.digest for record in records if isinstance(record, Binary)}
    moved = [record for record in records if isinstance(record, Tuning) and "device" in record.key.parts]
    assert len(moved) == len(release.winners) - 1, "a kernel with one config looks up no winner"
    assert {trial.binary for tuning in moved for trial in tuning.trials} - {None} <= binaries
    assert manage.verify(open_store()).problems == ()
    bundle = tmp_path / "winners.zip"
    transfer.export_bundle(open_store(), bundle, winners_only=True)
    assert all(
        name.rpartition("/")[2] in binaries
        for name in zipfile.ZipFile(bundle).namelist()
        if "binaries" in name
    )
    add_comments(release)
    monkeypatch.setattr(former, "fingerprint", lambda function: pytest.fail("a hit needs no former key"))
    start()
    with cachetune.configure(dir=tmp_path / "empty", mounts=[bundle]):
        start()


def test_a_best_config_file_gains_todays_key(release, start, gpu, tmp_path):
    gpu.compiles = False
    names = release.ship_best_configs()
    start(*names)
    add_comments(release)
    start(*names)


@pytest.mark.parametrize("writable", [True, False])
def test_a_binary_keeps_its_stages(release, driver, monkeypatch, warned, writable):
    def refuse(*arguments):
        raise OSError(errno.EROFS, "Read-only file system")

    release.unpack_store()
    driver.name = release.gpu
    for binary in listed():
        if isinstance(binary, Binary):
            open_store().put_binary(binary, pack_stages({"ttir": "the first release's"}))
    if not writable:
        monkeypatch.setattr(Folder, "_place", refuse)
        monkeypatch.setattr(Folder, "mark", refuse)
    with imported(release.code) as cases, cachetune.configure(mode="strict"):
        case = cases["exhaustive"]
        compiled = case.kernel[case.grid](torch.zeros(case.n), torch.zeros(case.n), case.n)
    assert compiled.asm["ttir"] == "the first release's"
    assert bool(Store(settings.current()).get_stages(compiled.hash)) == writable
    assert warned() == []


def test_a_remote_serves_and_gains_the_copies(release, start, tmp_path):
    release.unpack_store()
    remote = f"file://{release.store}"
    with cachetune.configure(dir=tmp_path / "first", remote=remote):
        start("with_callee", "keyed_by_ir")
    add_comments(release)
    with cachetune.configure(dir=tmp_path / "second", remote=remote):
        start("with_callee", "keyed_by_ir")


def test_a_manifest_of_today_outlives_comments_and_is_the_fixtures(release, start):
    release.unpack_store()
    manifest = release.files / "today.jsonl"
    with cachetune.record(manifest):
        start("with_callee")
    add_comments(release)
    with cachetune.record(manifest):
        start("with_callee")
    fixture = RELEASES[0].parent / "manifest-1-digests-2.jsonl"
    assert json.loads(manifest.read_text())["id"] == json.loads(fixture.read_text())["id"]
    report = json.loads(command("precompile", fixture, "--path", release.code, "--target", "90", "--json"))
    assert (report["calls"], report["failed"], report["problems"]) == (1, 0, [])
    assert report["stored"] >= 1
