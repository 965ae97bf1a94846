import json
from pathlib import Path

import pytest

from cachetune.store import best_config_file

BARE = {"XBLOCK": 64, "configs_hash": "h", "note": 'a "[[[" \\'}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kernel.best_config"


def blocks(path, identity):
    return [entry["XBLOCK"] for entry in best_config_file.read(path, identity)]


def test_the_path_replaces_the_last_extension():
    assert best_config_file.path_for("a.b/k.c.py") == Path("a.b/k.c.best_config")
    assert best_config_file.path_for(Path("a.b/k")) == Path("a.b/k.best_config")


def test_each_identity_and_list_keeps_its_latest_winner(path, said):
    assert blocks(path, "a") == []
    for identity, listed, block in [("a", "h", 1), ("b", "h", 2), ("a", "other", 3), ("a", "h", 4)]:
        best_config_file.write(
            path, identity, {"XBLOCK": block, "configs_hash": listed, "cachetune": {"mine": 7}}
        )
    assert [blocks(path, each) for each in ("a", "b", "c", None)] == [[4, 3], [2], [], [4, 3, 2]]
    assert json.loads(path.read_text())["XBLOCK"] == 4
    assert best_config_file.read(path, "b")[0]["cachetune"] == {"mine": 7, "identity": "b", "format": 1}
    assert list(path.parent.iterdir()) == [path] and said == []


def test_the_oldest_winners_make_room(path, monkeypatch):
    monkeypatch.setattr(best_config_file, "MAX_ENTRIES", 3)
    for n in range(5):
        best_config_file.write(path, str(n), {"XBLOCK": n})
    assert blocks(path, None) == [4, 3, 2]


def test_concurrent_writers_all_keep_their_winners(path, spawn):
    code = """
from cachetune.store import best_config_file
for n in range(10):
    best_config_file.write(Path(sys.argv[1]), f"{os.getpid()} {n}", {"XBLOCK": n})
"""
    assert [each.wait() for each in [spawn(code, path) for _ in range(4)]] == [0] * 4
    assert len(blocks(path, None)) == 40


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_files_as_people_save_them_read_the_same(path, encoding):
    path.write_bytes(json.dumps(BARE, indent="\t", sort_keys=True).replace("\n", "\r\n").encode(encoding))
    assert best_config_file.read(path, "anyone") == [BARE]


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "Expecting value"),
        (b"[1]", "not a JSON object"),
        (b'{"a": "\x80"}', "decode"),
        (b'{"cachetune": 1}', "no format"),
        (b'{"cachetune": {"format": 1, "identity": "a", "others": [3]}}', "no format"),
        (b"[" * 500_000, "more than 32 deep"),
        (b" " * 2**20 + b"{}", "larger than 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_one_warning_and_is_repaired(path, said, data, reason):
    path.write_bytes(data)
    assert blocks(path, "a") == blocks(path, None) == []
    best_config_file.write(path, "a", BARE)
    assert blocks(path, "a") == [64] and len(said) == 1 and reason in said[0]


def test_a_newer_file_is_left_alone(path, said):
    path.write_text(text := '{"XBLOCK": 1, "cachetune": {"format": 2}}')
    assert blocks(path, None) == []
    best_config_file.write(path, "a", BARE)
    assert path.read_text() == text and len(said) == 1


def test_a_failed_write_is_one_warning(path, said):
    path.touch()
    best_config_file.write(path / "a.best_config", "a", BARE)
    best_config_file.write(path / "b.best_config", "a", BARE)
    assert len(said) == 1 and "cannot write" in said[0]
