import dataclasses
import json
import zipfile

import pytest

from cachetune.core.records import AS_CALLED, Failure, FailureKind, Trial, Tuning
from cachetune.store import bundle, entries, manage
from cachetune.store.bundle import BundleError
from cachetune.store.transfer import Transferred, export_bundle, import_bundle
from tests.store.samples import (
    STAGES,
    as_newer,
    binary,
    binary_key,
    fill,
    incidents,
    make_store,
    path_of,
    snapshot,
    tuning,
    winner_key,
)

TUNING = entries.name_of(tuning())


@pytest.fixture
def archive(tmp_path):
    export_bundle(fill(make_store(tmp_path / "source")), tmp_path / "warm.zip")
    return tmp_path / "warm.zip"


def exported(store, tmp_path, **filters):
    export_bundle(store, tmp_path / "part.zip", **filters)
    mounted = make_store(tmp_path / "empty", mounts=(tmp_path / "part.zip",))
    return {each.record.key for each in manage.list_entries(mounted)}


def test_import_restores_an_export_and_is_safe_to_repeat(store, archive):
    assert import_bundle(store, archive) == Transferred(1, 1, 1)
    assert import_bundle(store, archive) == Transferred(unchanged=3)
    assert store.get_tuning(winner_key()) == tuning() and store.get_stages(binary_key().digest) == STAGES
    assert "differs in constants" in store.explain_miss(binary_key(1))


def test_the_same_entries_give_the_same_bytes(store, archive, tmp_path):
    import_bundle(store, archive)
    store.put_incidents(incidents())
    export_bundle(store, tmp_path / "again.zip")
    assert (tmp_path / "again.zip").read_bytes() == archive.read_bytes()
    with zipfile.ZipFile(archive) as opened:
        assert {info.date_time for info in opened.infolist()} == {(1980, 1, 1, 0, 0, 0)}


def test_filters(store, tmp_path):
    loser, unaligned, edited = binary(128), binary(attributes="none"), binary(source="s2")
    other = {"kernel": "mul", "source": "m", "target": "sm_80"}
    named = dataclasses.replace(binary(**other), config="first built for another config")
    fill(store).put_tuning(tuning(**other))
    for each in (loser, unaligned, edited, named):
        store.put_binary(each, b"")
    mul = {winner_key(**other), named.key}
    assert exported(store, tmp_path, kernels=["m*"]) == exported(store, tmp_path, targets=["sm_80"]) == mul
    assert exported(store, tmp_path, winners_only=True) == {*mul, winner_key(), binary_key(), unaligned.key}
    assert len(exported(store, tmp_path)) == 7


def test_import_merges_two_tunings_of_a_key(store, archive):
    extra = Trial("BLOCK=8", {"BLOCK": 8}, 0.1)
    earlier = dataclasses.replace(
        tuning(created=1.0), trials=(extra,), decisions={"list": "x", "b": "BLOCK=8"}
    )
    store.put_tuning(earlier)
    import_bundle(store, archive)
    merged = store.get_tuning(winner_key())
    assert merged.trials == (*tuning().trials, extra)
    assert merged.decisions == {"list": "BLOCK=64", "b": "BLOCK=8"}
    store.put_tuning(dataclasses.replace(earlier, created=5000.0, provisional=True))
    import_bundle(store, archive)
    assert store.get_tuning(winner_key()) == tuning()


@pytest.mark.parametrize("created", [1.0, 3.0])
def test_a_config_that_verify_rejected_never_wins_a_merge(store, tmp_path, created):
    good, fast = Trial("good", {}, 2.0, samples=5), Trial("nan", {}, 1.0, samples=5)
    verdicts = (
        dataclasses.replace(good, verified=True),
        Trial("nan", {}, failure=Failure(FailureKind.MISMATCH, "NaN")),
    )
    store.put_tuning(Tuning(winner_key(), "good", verdicts, {"list": "good"}, 2.0))
    other = make_store(tmp_path / "other")
    other.put_tuning(Tuning(winner_key(), "nan", (good, fast), {"list": "nan", "more": "nan"}, created))
    export_bundle(other, tmp_path / "other.zip")
    import_bundle(store, tmp_path / "other.zip")
    merged = store.get_tuning(winner_key())
    assert (merged.winner, merged.decisions, merged.trials) == ("good", {"list": "good"}, verdicts)


def test_an_export_holds_what_is_mounted(archive, tmp_path):
    store = make_store(tmp_path / "store", mounts=(archive,))
    store.put_tuning(tuning(5))
    assert exported(store, tmp_path, winners_only=True) == {winner_key(), winner_key(5), binary_key()}


def test_an_export_of_nothing_leaves_the_old_bundle(store, archive):
    before = archive.read_bytes()
    assert export_bundle(fill(store), archive, kernels=["typo"]) == Transferred()
    assert archive.read_bytes() == before


def manifest(**changes):
    return lambda members: {"manifest.json": json.dumps({**json.loads(members["manifest.json"]), **changes})}


FAULTS = {
    "not in its manifest": lambda members: {"../escape": b"x"},
    "not the name of an entry": manifest(entries={"../../escape": "add"}),
    "has format 2": manifest(format=2),
    "lists no entries": manifest(entries=[]),
    "no manifest": lambda members: {"manifest.json": None},
    "is missing": lambda members: {f"v1/{TUNING}": None},
    "checksum": lambda members: {f"v1/{TUNING}": members[f"v1/{TUNING}"] + b"x"},
    "another key": lambda members: {f"v1/{TUNING}": entries.encode(tuning(5))},
    "reads up to 1": lambda members: {f"v1/{TUNING}": as_newer(tuning())},
    "max_size is": lambda members: {f"v1/{TUNING}": bytes(2**21)},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_archive_is_refused_whole(archive, tmp_path, fault):
    with zipfile.ZipFile(archive) as opened:
        members = {name: opened.read(name) for name in opened.namelist()}
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as opened:
        for name, data in {**members, **FAULTS[fault](members)}.items():
            if data is not None:
                opened.writestr(name, data)
    before = snapshot(tmp_path)
    with pytest.raises(BundleError, match=f"refusing .*{fault}"):
        import_bundle(make_store(tmp_path / "store", max_size=2**20), archive)
    assert snapshot(tmp_path) == before


def test_no_flipped_byte_of_an_archive_gives_a_wrong_entry_or_a_stray_error(archive):
    sound, refused = archive.read_bytes(), 0
    for place in range(len(sound)):
        archive.write_bytes(sound[:place] + bytes([sound[place] ^ 0xFF]) + sound[place + 1 :])
        try:
            assert bundle.MountedBundle(archive).read(TUNING) in (None, entries.encode(tuning()))
        except OSError:
            refused += 1
    assert refused >= len(entries.encode(tuning()))


def test_missing_paths_are_named(store, tmp_path):
    with pytest.raises(BundleError, match=r"absent\.zip: No such file"):
        import_bundle(store, tmp_path / "absent.zip")
    with pytest.raises(BundleError, match=r"cannot write .*No such file"):
        export_bundle(fill(store), tmp_path / "absent/warm.zip")


@pytest.mark.parametrize("mount", ["source", "warm.zip"])
def test_mounts_are_read_after_the_local_store_and_never_changed(archive, tmp_path, mount):
    before = snapshot(tmp_path)
    store = make_store(tmp_path / "store", mounts=(tmp_path / mount,))
    assert store.get_binary(binary_key()) == binary()
    assert list(store.nearby_tunings(winner_key(5))) == [tuning()]
    assert "differs in constants" in store.explain_miss(binary_key(1))
    assert manage.verify(store) == manage.Verified(3, 0, ())
    assert snapshot(tmp_path) == before
    store.put_tuning(tuning(winner="BLOCK=128"))
    assert store.get_tuning(winner_key()).winner == "BLOCK=128"
    path_of(store, tuning()).write_bytes(b"")
    assert store.get_tuning(winner_key()) == tuning()


def test_each_bad_mount_is_one_warning(archive, tmp_path, said):
    (tmp_path / "junk.zip").write_text("junk")
    store = make_store(tmp_path / "store", mounts=(tmp_path / "absent", tmp_path / "junk.zip", archive))
    assert store.get_tuning(winner_key()) and store.get_binary(binary_key())
    assert len(said) == len(manage.verify(store).problems) == 2


def test_winners_only_keeps_what_runs_without_a_search(store, tmp_path):
    plain = dataclasses.replace(binary(kernel="plain", source="p"), config=AS_CALLED)
    pinned, other_pinned, untuned = binary(128), binary(128, attributes="none"), binary(256)
    for each in (plain, pinned, other_pinned, untuned):
        store.put_binary(each, b"")
    export_bundle(store, tmp_path / "before.zip")
    store.keep(pinned)
    store.keep(binary(512))  # not stored, as the interpreter's are not
    wanted = {plain.key, pinned.key, other_pinned.key}
    assert exported(store, tmp_path, winners_only=True) == wanted
    export_bundle(store, tmp_path / "after.zip")
    for order in (("before", "after"), ("after", "before")):
        other = make_store(tmp_path / order[0])
        for name in order:
            import_bundle(other, tmp_path / f"{name}.zip")
        assert exported(other, tmp_path, winners_only=True) == wanted
    mounting = make_store(tmp_path / "mounting", mounts=(tmp_path / "before.zip",))
    mounting.keep(untuned)
    assert exported(mounting, tmp_path, winners_only=True) == {plain.key, untuned.key}
