import dataclasses
import errno
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachetune.core.records import Miss, pack_stages
from cachetune.core.settings import Settings
from cachetune.store import entries, manage, neighbours, open_store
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


def failing(code):
    def fail(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    return fail


def test_a_moved_store_gives_back_what_was_put(store, tmp_path, said):
    fill(store).put_incidents(incidents())
    moved = make_store((tmp_path / "store").rename(tmp_path / "moved"))
    assert moved.get_tuning(winner_key()) == tuning()
    assert moved.get_binary(binary_key()) == binary()
    assert moved.has_binary(binary_key()) and not moved.has_binary(binary_key(32))
    assert moved.get_stages(binary_key().digest) == STAGES
    assert moved.get_incidents(winner_key()) == incidents()
    moved.drop_incidents(winner_key())
    assert moved.get_incidents(winner_key()) is None
    assert said == []


def test_reading_creates_nothing(store, tmp_path):
    assert store.get_tuning(winner_key()) is store.get_binary(binary_key()) is None
    assert list(store.nearby_tunings(winner_key())) == []
    assert store.explain_miss(winner_key()) == "no winner is stored for add"
    store.drop_incidents(winner_key())
    assert manage.prune(store) == manage.Pruned(0, 0)
    assert manage.verify(store) == manage.Verified(0, 0, ())
    assert snapshot(tmp_path) == {}


def test_stores_are_cached_by_the_settings_that_matter(tmp_path):
    first = open_store(Settings(dir=tmp_path))
    assert open_store(Settings(dir=tmp_path, mode="strict")) is first
    assert open_store(Settings(dir=tmp_path, max_size=5)) is not first


def test_a_hit_loads_no_heavy_module(store, spawn):
    code = """
store = make_store(sys.argv[1])
assert store.get_tuning(winner_key()) and store.get_binary(binary_key())
print(sorted({"torch", "triton", "filelock", "redis", "fsspec", "cachetune.store.bundle"} & set(sys.modules)))
"""
    assert spawn(code, fill(store).local.label).stdout.read() == "[]\n"


def test_reads_and_ordinary_writes_scan_no_folder(store, monkeypatch):
    fill(store)
    monkeypatch.setattr(os, "scandir", lambda path: pytest.fail(f"scanned {path}"))
    store.put_tuning(tuning(5))
    store.put_binary(binary(5), b"")
    assert store.get_tuning(winner_key(5)) and store.get_binary(binary_key(5))


def test_nearby_tunings_are_the_nearest_of_the_family(store, monkeypatch):
    monkeypatch.setattr(neighbours, "MAX_RELATED", 2)
    for each in (tuning(16), tuning(512), tuning(4096), tuning(1000, gpu="A100")):
        store.put_tuning(each)
    assert list(store.nearby_tunings(winner_key(1000))) == [tuning(512), tuning(4096)]


def test_a_miss_is_explained_by_the_nearest_entry(store):
    fill(store).put_tuning(tuning(8, source="s0"))
    store.put_binary(binary(32, source="s0"), b"")
    assert store.explain_miss(winner_key(gpu="A100")).endswith(
        "winner differs in gpu (now A100, stored H100)"
    )
    assert store.explain_miss(binary_key(target="sm_80")).endswith("in target (now sm_80, stored sm_90)")
    assert store.explain_miss(binary_key(kernel="mul")) == "no binary is stored for mul"
    assert store.explain_miss(winner_key()) == "a winner is stored for this very key"


def test_an_explanation_shows_where_long_values_part(store):
    store.put_tuning(tuning(dtypes="fp32," * 50 + "fp16"))
    text = store.explain_miss(winner_key(dtypes="fp32," * 50 + "bf16\x1b"))
    assert "bf16\\x1b" in text and "fp16" in text and len(text) < 200


def test_only_the_latest_miss_of_a_kernel_is_kept(store):
    store.note_miss(winner_key(1), "first")
    store.note_miss(winner_key(2), "second")
    assert [(miss.key, miss.reason) for miss in manage.latest_misses(store)] == [(winner_key(2), "second")]


DAMAGE = {
    "empty": lambda data: b"",
    "cut short": lambda data: data[:-1],
    "doubled": lambda data: data * 2,
    "not UTF-8": lambda data: b"\xff\xfe\x80" * 50,
    "other JSON": lambda data: b"[1, 2]",
    "flipped byte": lambda data: data[:-1] + bytes(byte ^ 1 for byte in data[-1:]),
    "flipped format": lambda data: data.replace(b" 1\n", b" 3\n", 1),
    "another entry": lambda data: entries.encode(binary(7)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_one_warning_and_a_miss_until_the_next_write(store, tmp_path, said, damage):
    fill(store).put_incidents(incidents())
    for path, data in snapshot(tmp_path).items():
        if path.is_file():
            path.write_bytes(DAMAGE[damage](data))
    assert store.get_tuning(winner_key()) is store.get_incidents(winner_key()) is None
    assert store.get_binary(binary_key()) is store.get_stages(binary_key().digest) is None
    assert not store.has_binary(binary_key()) and list(store.nearby_tunings(winner_key())) == []
    fill(store).put_incidents(incidents())
    assert store.get_binary(binary_key()) == binary()
    assert manage.verify(store) == manage.Verified(4, 0, ())
    assert len(said) == 1 and "damaged" in said[0]


def test_a_pipe_in_place_of_an_entry_is_a_miss(store):
    path = path_of(fill(store), tuning())
    path.unlink()
    os.mkfifo(path)
    assert store.get_tuning(winner_key()) is None
    assert fill(store).get_tuning(winner_key()) == tuning()


def test_a_newer_entry_is_left_alone(store, said):
    path = path_of(fill(store), tuning())
    path.write_bytes(as_newer(tuning()))
    assert store.get_tuning(winner_key()) is None
    store.put_tuning(tuning())
    assert manage.verify(store, repair=True) == manage.Verified(2, 1, ())
    manage.prune(store, max_size=0, older_than=0)
    assert path.read_bytes() == as_newer(tuning())
    assert len(said) == 1 and "newer" in said[0]


@pytest.mark.parametrize(
    ("call", "code"), [("mkdir", errno.EROFS), ("fsync", errno.ENOSPC), ("replace", errno.EDQUOT)]
)
def test_a_failed_write_is_one_warning_and_leaves_no_file(store, tmp_path, said, monkeypatch, call, code):
    monkeypatch.setattr(os, call, failing(code))
    with store.lock(winner_key(), wait=1) as held:
        store.put_tuning(tuning())
        store.put_tuning(tuning(2))
    assert held and len(said) == 1 and os.strerror(code) in said[0]
    assert not any(path.is_file() for path in snapshot(tmp_path))


def test_a_disk_that_fills_midway_keeps_the_old_entry(store, spawn, tmp_path):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
make_store(sys.argv[1]).put_binary(binary(size=100_000), b"")
"""
    fill(store)
    before = snapshot(tmp_path)
    assert spawn(code, store.local.label).wait() == 0
    assert snapshot(tmp_path) == before


def test_busy_clean_up_and_stale_handles_are_survived(store, monkeypatch, said):
    monkeypatch.setattr(os, "unlink", failing(errno.EBUSY))
    for _ in range(2):
        with store.lock(winner_key(), wait=0) as held:
            assert held
            fill(store).drop_incidents(winner_key())
    answers = iter([failing(errno.ESTALE), os.open, failing(errno.ENOENT), *[failing(errno.ESTALE)] * 2])
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", lambda *arguments: next(answers)(*arguments))
        assert [store.get_tuning(winner_key()) for _ in range(3)] == [tuning(), None, None]
    assert len(said) == 1 and manage.verify(store) == manage.Verified(3, 0, ())


def test_a_record_that_json_cannot_hold_is_a_warning(store, said):
    store.put_binary(dataclasses.replace(binary(), metadata={"odd": object()}), b"")
    assert not store.has_binary(binary_key()) and "JSON cannot hold" in said[0]


def test_a_kill_at_any_point_of_a_write_leaves_the_old_entry_or_the_new(store, spawn):
    code = """
import itertools, signal
store, old, new = make_store(sys.argv[1]), binary(size=10), binary(size=50_000)
seen = set()
for fatal in itertools.count():
    store.put_binary(old, b"")
    if (child := os.fork()) == 0:
        calls = itertools.count()
        def die(frame, event, function):
            if event == "c_return" and next(calls) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(die)
        store.put_binary(new, b"")
        os._exit(0)
    finished = os.waitpid(child, 0)[1] == 0
    seen.add([old, new].index(store.get_binary(old.key)))
    if finished:
        break
print(sorted(seen), fatal > 50)
"""
    assert spawn(code, store.local.label).stdout.read() == "[0, 1] True\n"
    assert manage.verify(store) == manage.Verified(1, 0, ())


def test_threads_write_at_once(store, said):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: store.put_binary(binary(n % 20), pack_stages(STAGES)), range(200)))
    assert manage.verify(store) == manage.Verified(40, 0, ()) and said == []


@pytest.mark.parametrize("name", ["../../escape", "/tmp/escape", "a\0b", "x" * 5000, "\udc80\n"])
def test_no_name_leads_outside_the_store(store, tmp_path, name):
    store.put_tuning(tuning(kernel=name))
    store.put_binary(binary(kernel=name), b"")
    store.note_miss(winner_key(kernel=name), name)
    assert store.get_tuning(winner_key(kernel=name)) == tuning(kernel=name)
    assert path_of(store, Miss(winner_key(kernel=name), "", 0)).is_file()
    assert store.get_stages(name) is None
    assert os.listdir(tmp_path) == ["store"] and os.listdir(tmp_path / "store") == ["v1"]


@pytest.mark.parametrize(
    ("shared", "umask", "modes"), [(False, 0o000, {0o700, 0o600}), (True, 0o077, {0o2770, 0o660})]
)
def test_permissions_do_not_follow_the_umask(tmp_path, shared, umask, modes):
    store = make_store(tmp_path / "store", group_shared=shared)
    previous = os.umask(umask)
    try:
        with fill(store).lock(winner_key(), wait=0):
            assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == modes
    finally:
        os.umask(previous)
