import os
import threading

from cachetune.core.records import pack_stages
from cachetune.store import manage
from cachetune.store.folder import BLOCK
from tests.store.samples import STAGES, binary, binary_key, fill, make_store, path_of, tuning, winner_key


def age(store, record, when):
    os.utime(path_of(store, record), (when, when))


def test_the_least_recently_used_binaries_go_before_any_winner(tmp_path):
    store = make_store(tmp_path, max_size=10 * BLOCK)
    store.put_tuning(tuning())
    age(store, tuning(), 1)
    for n in range(9):
        store.put_binary(binary(n), b"")
        age(store, binary(n), 100 + n)
    store.get_binary(binary_key(0))
    store.put_binary(binary(9), b"")
    assert [n for n in range(10) if store.has_binary(binary_key(n))] == [0, 4, 5, 6, 7, 8, 9]
    assert store.get_tuning(winner_key()) == tuning()


def test_winners_go_only_when_they_alone_are_too_many(tmp_path):
    store = make_store(tmp_path, max_size=5 * BLOCK)
    for n in range(5):
        store.put_tuning(tuning(n))
        age(store, tuning(n), 100 + n)
    store.put_binary(binary(), b"")
    assert len(list(store.nearby_tunings(winner_key()))) == 5 and not store.has_binary(binary_key())
    store.put_tuning(tuning(5))
    assert [n for n in range(6) if store.get_tuning(winner_key(n))] == [2, 3, 4, 5]


def test_a_lost_count_is_redone(tmp_path):
    for n in range(20):
        make_store(tmp_path).put_binary(binary(n), b"")
    (tmp_path / "v1/usage").unlink()
    store = fill(make_store(tmp_path, max_size=10 * BLOCK))
    assert 0 < manage.size(store) <= 10 * BLOCK


def test_readers_see_whole_entries_or_none_during_eviction(tmp_path, said):
    store, wrong, done = make_store(tmp_path, max_size=8 * BLOCK), [], threading.Event()

    def read():
        while not done.wait(0.001):
            wrong.extend(n for n in range(20) if store.get_binary(binary_key(n)) not in (None, binary(n)))

    reader = threading.Thread(target=read)
    reader.start()
    for n in range(100):
        store.put_binary(binary(n % 20), pack_stages(STAGES))
    done.set()
    reader.join()
    assert wrong == said == [] and manage.size(store) <= 8 * BLOCK


def test_prune_by_kernel_age_and_size(store):
    fill(store).put_tuning(tuning(kernel="mul"))
    store.put_binary(binary(32), pack_stages(STAGES))
    assert manage.prune(store, kernels=["m*"], older_than=3600).entries == 0
    assert manage.prune(store, kernels=["m*"]) == manage.Pruned(1, BLOCK)
    age(store, binary(32), 1)
    assert manage.prune(store, older_than=3600).entries == 2
    assert [each.record for each in manage.list_entries(store)] == [tuning(), binary()]
    assert manage.prune(store, max_size=BLOCK).entries == 2
    assert [each.record for each in manage.list_entries(store)] == [tuning()]


def test_prune_clears_old_litter_and_nothing_foreign(store, tmp_path):
    scratch = tmp_path / "store/v1/tmp"
    fill(store)
    for name in (".cachetune-old.tmp", ".cachetune-new.tmp", "notes.txt"):
        (scratch / name).touch()
        if "new" not in name:
            os.utime(scratch / name, (1, 1))
    manage.prune(store, max_size=0)
    assert sorted(os.listdir(scratch)) == [".cachetune-new.tmp", "notes.txt"]
    assert os.listdir(tmp_path / "store/v1/by-kernel") == os.listdir(tmp_path / "store/v1/tunings") == []


def test_verify_names_damage_and_repair_removes_it(store):
    path = path_of(fill(store), binary())
    path.write_bytes(b"junk")
    (problem,) = manage.verify(store).problems
    assert str(path).endswith(problem.name) and "checksum" in problem.reason and path.exists()
    assert manage.verify(store, repair=True).problems[0].removed
    assert manage.verify(store) == manage.Verified(2, 0, ())
