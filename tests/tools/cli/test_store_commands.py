import errno
import shutil

import pytest

import cachetune
from cachetune.core.keys import Key
from cachetune.core.records import Access, Binary, Failure, FailureKind, Incidents, Trial, Tuning, pack_stages
from cachetune.store import entries, open_store
from cachetune.tools.cli import doctor
from tests.store import samples


def fill(kernel, target="sm_90", sizes=(1024, 128)):
    store, base = open_store(), {"kernel": kernel, "source": "s"}
    binaries = {
        config: Binary(
            Key({**base, "target": target, "constants": config}), config, {}, b"code", Access(), 1.0
        )
        for config in ("BLOCK=32", "BLOCK=64")
    }
    for binary in binaries.values():
        store.put_binary(binary, pack_stages({"ttir": "module"}))
    trials = (
        Trial("BLOCK=32", {}, 0.004, binary=binaries["BLOCK=32"].key.digest),
        Trial("BLOCK=64", {}, 0.002, binary=binaries["BLOCK=64"].key.digest),
        Trial("BLOCK=7", {}, failure=Failure(FailureKind.FRONT_END, "not a power of 2")),
    )
    for n in sizes:
        key = Key({**base, "gpu": "H100", "key.n": str(n)})
        store.put_tuning(Tuning(key, "BLOCK=64", trials, {}, 1.0))
    return key


def test_ls_shows_winners_and_targets(command):
    empty = command("ls")
    assert empty.code == 0 and "empty" in empty.out and command("ls", "--json").data == []
    fill("add")
    fill("mul", "sm_80")
    _, first, second = command("ls", "a*").out.splitlines()
    assert all(text in first for text in ("add", "sm_90 (2)", "H100", "n=128", "2.0", "BLOCK=64"))
    assert "n=1024" in second
    assert [kernel["binaries"] for kernel in command("ls", "--json").data] == [{"sm_90": 2}, {"sm_80": 2}]


def test_show_ranks_trials_and_gives_failures(command):
    open_store().put_incidents(
        Incidents(fill("add", sizes=[8]), {"BLOCK=9": Failure(FailureKind.CRASH, "bad address")})
    )
    rows = [line for line in command("show", "add").out.splitlines() if "BLOCK=" in line]
    notes = ["winner", "4.0", "not a power of 2", "bad address"]
    assert all(note in row for note, row in zip(notes, rows, strict=True))
    assert command("show", "add", "--json").data["searches"][0]["trials"][0]["ms"] == 0.002


@pytest.mark.parametrize("name", ["ls", "show", "why"])
def test_an_unknown_kernel_is_an_error(command, name):
    fill("add")
    result = command(name, "sub")
    assert result.code == 1 and "sub" in result.err


def test_rows_that_would_look_alike_say_how_they_differ(command):
    for dtype in ("fp16", "fp32"):
        open_store().put_tuning(samples.tuning(dtypes=f"x: *{dtype}, out: *fp32"))
        open_store().put_binary(samples.binary(signature=f"x: *{dtype}, n: i32"), b"")
    assert "n=1024 [x: *fp16]" in command("ls").out
    for words in (["show", "add"], ["inspect", "add"], ["inspect", "add", "sm_90"]):
        result = command(*words)
        assert all(f"BLOCK=64 [x: *{dtype}]" in result.out + result.err for dtype in ("fp16", "fp32"))


@pytest.mark.parametrize(
    "words",
    [
        ["export", "b.zip", "--kernel", "add", "--kernel", "typo"],
        ["export", "b.zip", "--target", "sm_89"],
        ["prune", "--kernel", "typo"],
    ],
)
def test_a_filter_that_fits_nothing_is_an_error(command, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    fill("add")
    result = command(*words)
    assert result.code == 1 and words[-1] in result.err and not (tmp_path / "b.zip").exists()


def test_a_bundle_is_not_read_as_a_manifest(command, tmp_path):
    fill("add")
    command("export", tmp_path / "all.zip")
    result = command("precompile", tmp_path / "all.zip", "--target", "sm_90")
    assert result.code == 1 and result.err.count("\n") == 1 and "not a manifest" in result.err


def test_why_names_the_part_that_differs(command):
    key = Key({**fill("add").parts, "gpu": "A100"})
    assert "no miss" in command("why").out
    open_store().note_miss(key, open_store().explain_miss(key))
    assert "gpu (now A100, stored H100)" in command("why", "add").out
    assert command("why", "--json").data[0]["parts"] == key.parts


def test_stored_text_cannot_steer_the_terminal(command):
    open_store().note_miss(fill("[red]a\x1b[2J\nb"), "\x1b[2J")
    for words in (["ls"], ["show", "*"], ["why"]):
        out = command(*words).out
        assert "\x1b" not in out and r"[red]a\x1b[2J\nb" in out


def test_export_filters_and_import_merges(command, tmp_path):
    fill("add")
    fill("mul", "sm_80")
    bundle, other = tmp_path / "warm.zip", tmp_path / "other"
    assert command("export", bundle, "--kernel", "nothing").code == 1
    done = command("export", bundle, "--target", "80", "--winners-only", "--json")
    assert done.data == {"winners": 2, "binaries": 1}
    assert "2 winners and 1 binary" in command("--dir", other, "import", bundle).out
    assert command("import", bundle, "--dir", other, "--json").data["unchanged"] == 3
    assert [kernel["kernel"] for kernel in command("ls", "--dir", other, "--json").data] == ["mul"]
    bundle.write_bytes(bundle.read_bytes()[:-30])
    refused = command("import", bundle)
    assert refused.code == 1 and "refusing" in refused.err and refused.err.count("\n") == 1


def test_verify_fails_until_repaired(command, fresh_store):
    fill("add")
    assert command("verify").code == 0
    (damaged := next(fresh_store.glob("v1/binaries/*/*"))).write_bytes(b"junk")
    found = command("verify")
    assert found.code == 1 and damaged.name in found.out
    assert command("verify", "--repair").code == 0
    assert command("verify", "--json").data["problems"] == []


def test_repair_keeps_entries_that_merely_cannot_be_read(command, monkeypatch, tmp_path):
    def unreadable(path, limit):
        raise OSError(errno.EIO, "Input/output error")

    fill("add")
    before = command("verify").out
    with monkeypatch.context() as patch:
        patch.setattr("cachetune.store.files.read", unreadable)
        assert command("verify", "--repair").code == 1
    assert command("verify").out == before
    assert "no store at" in command("verify", "--dir", tmp_path / "typo").err


def test_prune_removes_only_what_it_is_told_to(command):
    fill("add")
    fill("mul")
    assert command("prune", "--json").data["entries"] == 0
    assert command("prune", "--older-than", "1d", "--json").data["entries"] == 0
    command("prune", "--kernel", "add")
    assert [kernel["kernel"] for kernel in command("ls", "--json").data] == ["mul"]
    with pytest.raises(SystemExit, match="2"):
        command("prune", "--older-than", "30")
    command("prune", "--max-size", "0")
    assert command("ls", "--json").data == []


def test_doctor_compiles_and_reports_what_is_broken(command, tmp_path, monkeypatch):
    def statuses(result):
        return {finding["check"]: finding["status"] for finding in result.data}

    healthy = command("doctor", "--json")
    assert healthy.code == 0 and statuses(healthy)["compiler"] == "ok", healthy
    (tmp_path / "file").touch()
    monkeypatch.setenv("CACHETUNE_MOOD", "strict")
    with cachetune.configure(dir=tmp_path / "file/store", mounts=[tmp_path / "file"]):
        broken = command("doctor", "--json")
    assert broken.code == 1
    assert [statuses(broken)[check] for check in ("store", "mounts", "settings")] == ["fail", "fail", "note"]
    with cachetune.configure(mounts=[tmp_path]):
        assert statuses(command("doctor", "--json"))["mounts"] == "fail"


def test_an_export_of_winners_names_the_kernels_that_have_none(command, tmp_path, fresh_store):
    fill("add"), fill("mul")
    shutil.rmtree(fresh_store / "v1/tunings" / entries.kernel_id("mul"))
    done = command("export", tmp_path / "warm.zip", "--winners-only", "--kernel", "add")
    assert (done.code, done.err) == (0, "")
    done = command("export", tmp_path / "none.zip", "--winners-only", "--kernel", "mul")
    assert done.code == 1 and "no binary of mul is a winner's" in done.err and "empty" not in done.err
    assert command("export", tmp_path / "all.zip").err == ""


def test_slips_get_a_hint(command, tmp_path):
    fill("add")
    assert "cachetune table export" in command("export", tmp_path / "t.json").err
    assert "CACHETUNE_MOUNTS" in command("ls", tmp_path / "t.json").err
    assert "is a folder, not a manifest" in command("tune", tmp_path).err


def test_doctor_finds_damage_within_a_mount(command, tmp_path, fresh_store):
    fill("add")
    (damaged := next(fresh_store.glob("v1/binaries/*/*"))).write_bytes(b"junk")
    assert doctor._mounts() == ("ok", "none")
    with cachetune.configure(dir=tmp_path / "node", mounts=[fresh_store]):
        status, detail = doctor._mounts()
    assert status == "fail" and damaged.name in detail
