import contextlib
import dataclasses
import functools
import http.server
import os
import signal
import sys
import threading
import types

import pytest

from cachetune.core import settings
from cachetune.store import entries, locks, remote
from cachetune.store.remote import redact
from cachetune.tools.cli import doctor
from tests.store import proxies, servers
from tests.store.samples import STAGES, as_newer, binary, binary_key, fill, make_store, tuning, winner_key
from tests.store.servers import SECRET
from tests.store.test_locks import is_free
from tests.watching import together, wait_until

TUNING = entries.name_of(tuning())


def everything_known(store):
    return store.get_tuning(winner_key(), lambda _: False)


@pytest.fixture
def valkey(tmp_path):
    pytest.importorskip("redis")
    with servers.valkey(tmp_path) as started:
        yield started


@pytest.fixture
def admin(valkey):
    with pytest.importorskip("redis").Redis.from_url(valkey[1]) as client:
        yield client


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    s3fs = pytest.importorskip("s3fs")
    folder = tmp_path_factory.mktemp("s3")
    with servers.seaweedfs(folder) as (process, endpoint), pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            patch.delenv(name)
        variables = {
            "ENDPOINT_URL": endpoint,
            "ACCESS_KEY_ID": servers.ACCESS_KEY,
            "SECRET_ACCESS_KEY": SECRET,
            "DEFAULT_REGION": "us-east-1",
            "EC2_METADATA_DISABLED": "true",
            "CONFIG_FILE": os.devnull,
            "SHARED_CREDENTIALS_FILE": os.devnull,
        }
        for name, value in variables.items():
            patch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()
        filesystem = s3fs.S3FileSystem(endpoint_url=endpoint)
        filesystem.mkdir("cache")
        yield process, "s3://cache"
        s3fs.S3FileSystem.clear_instance_cache()


@pytest.fixture
def with_rights(s3, monkeypatch):
    """`with_rights("GetObject", ...)` limits the S3 clients that are made after it."""
    endpoint = os.environ["AWS_ENDPOINT_URL"]
    with contextlib.ExitStack() as stack:
        yield lambda *rights: monkeypatch.setenv(
            "AWS_ENDPOINT_URL", stack.enter_context(proxies.s3_policy(endpoint, rights))
        )


@pytest.fixture
def sftp(tmp_path, monkeypatch):
    pytest.importorskip("fsspec")
    pytest.importorskip("paramiko")
    monkeypatch.setenv("HOME", str(tmp_path))  # paramiko would offer the user's own keys
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    with servers.sftp(tmp_path) as started:
        yield started


@pytest.fixture(params=["valkey", "s3", "sftp"])
def server(request, tmp_path):
    process, url = request.getfixturevalue(request.param)
    return process, f"{url}/{tmp_path.name}" if request.param != "valkey" else url


@pytest.fixture
def machine(tmp_path):
    """Makes stores with a long timeout: a new SeaweedFS holds writes for about 15 s."""
    return lambda name, url, **more: make_store(tmp_path / name, remote=url, **{"remote_timeout": 30, **more})


def test_a_remote_hit_fills_the_local_store(server, machine, tmp_path, said):
    fill(machine("a", server[1]))
    for store in (machine("b", server[1]), make_store(tmp_path / "b")):
        assert store.get_tuning(winner_key()) == tuning() and store.get_binary(binary_key()) == binary()
        assert store.get_stages(binary_key().digest) == STAGES and store.get_tuning(winner_key(5)) is None
    assert machine("b", server[1]).remote.probe() is None and said == []


def test_the_remote_is_asked_when_the_local_winner_is_for_another_list(server, machine):
    ours = fill(machine("a", server[1]))
    theirs = dataclasses.replace(tuning(created=1.0), decisions={"longer": "BLOCK=64"})
    machine("b", server[1]).put_tuning(theirs)
    assert ours.get_tuning(winner_key()) == tuning()
    found = ours.get_tuning(winner_key(), lambda each: "longer" in each.decisions)
    assert found.decisions.keys() == {"list", "longer"} and ours.get_tuning(winner_key()) == found


def test_read_only_use_writes_nothing_and_keeps_later_local_results(server, machine):
    writer, reader = fill(machine("a", server[1])), machine("b", server[1], remote_read_only=True)
    reader.put_tuning(later := tuning(created=2000.0))
    assert reader.get_binary(binary_key()) and everything_known(reader) == later
    assert everything_known(writer) == tuning()


def test_damage_on_the_remote_is_repaired_and_newer_entries_stay(server, machine, said):
    other, store = machine("a", server[1]).remote, machine("b", server[1])
    other.write(entries.name_of(binary()), b"junk")
    other.write(TUNING, as_newer(tuning()))
    assert store.get_binary(binary_key()) is store.get_tuning(winner_key()) is None
    assert machine("c", server[1]).get_binary(binary_key()) is None and len(said) == 2
    fill(store)
    assert machine("c", server[1]).get_binary(binary_key()) == binary()
    assert other.read(TUNING) == as_newer(tuning())


def test_a_silent_remote_costs_one_wait_and_one_warning(server, machine, said, monkeypatch):
    process, url = server
    store = machine("a", url, remote_timeout=0.3)
    process.send_signal(signal.SIGSTOP)
    try:
        assert store.get_tuning(winner_key()) is None
        monkeypatch.setattr(store.remote, "_client", lambda: pytest.fail("asked again"))
        with store.lock(winner_key(), wait=5) as held:
            assert held and everything_known(fill(store)) == tuning()
    finally:
        process.send_signal(signal.SIGCONT)
    assert len(said) == 1 and "no answer in 0.3 s" in said[0] and SECRET not in said[0]


def test_a_remote_that_falls_silent_costs_one_wait_and_lets_the_process_end(server, spawn, tmp_path):
    code = """
store = fill(make_store(sys.argv[1], remote=sys.argv[2], remote_timeout=30))
store.remote._timeout = 0.3
print("connected", flush=True)
sys.stdin.readline()
print(store.get_tuning(winner_key(5)), store.remote.trouble())
"""
    client = spawn(code, tmp_path / "a", server[1])
    assert client.stdout.readline() == "connected\n"
    server[0].send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, server[0].pid, os.WSTOPPED)
    try:
        printed = client.communicate("\n", timeout=45)[0]
    finally:
        server[0].send_signal(signal.SIGCONT)
    assert printed.startswith("None a read failed") and "no answer in 0.3 s" in printed


def test_threads_share_a_remote(server, machine, said):
    shared = machine("a", server[1]).remote

    def write_and_read(number):
        for turn in range(3):
            data = bytes([number, turn]) * 50_000
            shared.write(f"threads/{number}", data)
            assert shared.read(f"threads/{number}") == data

    together(4, write_and_read)
    assert said == []


@pytest.mark.parametrize(("seconds", "asked"), [(4.0, 2), (0.4, 50)])
def test_a_remote_that_is_slow_but_never_times_out_is_dropped(machine, said, monkeypatch, seconds, asked):
    reads = []
    monkeypatch.setattr(remote, "time", types.SimpleNamespace(monotonic=lambda: seconds * len(reads)))
    monkeypatch.setattr(remote, "_make_client", lambda *_: types.SimpleNamespace(get=reads.append))
    store = machine("a", "mock://slow", remote_timeout=5)
    assert not any(store.get_binary(binary_key(block)) for block in range(50))
    assert (len(reads), len(said)) == (asked, asked < 50)


def test_a_forked_child_can_use_the_remote(server, spawn, tmp_path, machine):
    code = """
store = fill(make_store(sys.argv[1], remote=sys.argv[2], remote_timeout=30))
if os.fork() == 0:
    store.put_tuning(tuning(5))
    os._exit(0)
os.wait()
"""
    assert spawn(code, tmp_path / "a", server[1]).wait() == 0
    assert machine("b", server[1]).get_tuning(winner_key(5)) == tuning(5)


def test_a_dead_remote_and_a_wrong_password_are_told_without_secrets(valkey, machine, said):
    process, url = valkey
    wrong = fill(machine("a", url.replace(SECRET, SECRET + "x")))
    assert wrong.remote.probe() == "AuthenticationError"
    process.kill()
    process.wait()
    dead = machine("b", url)
    assert is_free(dead) and everything_known(fill(dead)) == tuning()
    assert len(said) == 2 and SECRET not in f"{said} {dead.remote.label} {dead.remote.probe()}"


def test_a_remote_that_refuses_writes_is_still_read(valkey, admin, machine, said):
    fill(machine("a", valkey[1]))
    admin.execute_command("ACL", "SETUSER", "default", "-set")
    store = machine("b", valkey[1])
    store.put_tuning(tuning(5))
    assert store.get_tuning(winner_key()) == tuning() and len(said) == 1


def test_requests_to_redis(valkey, admin, machine):
    store = machine("a", valkey[1])
    store.get_tuning(winner_key())
    fill(store).get_tuning(winner_key())
    machine("b", valkey[1]).get_binary(binary_key())
    counts = admin.info("commandstats")
    assert (counts["cmdstat_get"]["calls"], counts["cmdstat_set"]["calls"]) == (3, 4)


def test_configs_with_one_signature_share_its_requests(valkey, admin, machine):
    store = fill(machine("a", valkey[1]))
    admin.config_resetstat()
    store.put_binary(binary(block=128), b"")
    counts = admin.info("commandstats")
    assert "cmdstat_get" not in counts and counts["cmdstat_set"]["calls"] == 1


def test_requests_to_s3(s3, machine, monkeypatch):
    system = pytest.importorskip("s3fs").S3FileSystem
    calls, call = [], system._call_s3
    monkeypatch.setattr(
        system, "_call_s3", lambda self, name, *a, **k: calls.append(name) or call(self, name, *a, **k)
    )
    store = machine("a", "s3://cache/counted")
    store.get_tuning(winner_key())
    fill(store).get_tuning(winner_key())
    machine("b", "s3://cache/counted").get_binary(binary_key())
    miss = hit = ["get_object"]
    winner_stages_and_binary = ["put_object"] * 3
    signatures = ["get_object", "put_object"]
    assert calls == miss + winner_stages_and_binary + signatures + hit


def test_without_the_right_to_list_a_missing_key_is_a_miss(with_rights, machine, said):
    with_rights("GetObject", "PutObject")
    first, second = (machine(name, "s3://cache/unlisted") for name in "ab")
    assert first.get_tuning(winner_key()) is second.get_tuning(winner_key()) is None
    assert "denied the read" in second.remote.trouble()
    fill(first)
    assert second.get_tuning(winner_key()) == tuning() and second.get_binary(binary_key()) == binary()
    assert second.signatures.of("add") and second.remote.trouble() is None and said == []


def test_with_the_right_to_list_a_denied_read_is_no_miss(with_rights, machine, said):
    with_rights("ListBucket", "PutObject")
    fill(machine("a", "s3://cache/unreadable"))
    store = machine("b", "s3://cache/unreadable")
    assert store.get_tuning(winner_key(5)) is store.get_tuning(winner_key()) is None
    assert len(said) == 1 and "a read failed" in said[0] and "access is denied" in said[0]


def test_doctor_tells_the_right_to_read_from_the_right_to_list(with_rights, tmp_path):
    def finding(*rights, **given):
        with_rights(*rights)
        folder = tmp_path / "-".join([*rights, *given])
        with settings.configure(dir=folder, remote="s3://cache/probed", **given):
            return doctor._remote()

    for status, detail in (finding("GetObject", "PutObject", remote_read_only=True), finding("GetObject")):
        assert status == "note" and "cannot tell" in detail
    assert finding("PutObject") == ("fail", "s3://cache/probed: the credentials may write but not read")
    assert finding("GetObject", "PutObject") == finding("GetObject") == ("ok", "s3://cache/probed answers")


def test_threads_read_side_by_side_from_a_driver_that_blocks(machine, monkeypatch):
    memory = pytest.importorskip("fsspec.implementations.memory")
    meeting, answers = threading.Barrier(4), set()
    monkeypatch.setattr(memory.MemoryFileSystem, "cat_file", lambda *args: b"%d" % meeting.wait(20))
    shared = machine("a", "memory://side-by-side", remote_timeout=300).remote
    together(4, lambda number: answers.add(shared.read(f"threads/{number}")))
    assert answers == {b"0", b"1", b"2", b"3"}


@pytest.mark.parametrize(
    ("variable", "cause"), [("ACCESS_KEY_ID", "access key is unknown"), ("SECRET_ACCESS_KEY", "key is wrong")]
)
def test_wrong_s3_credentials_are_named(with_rights, machine, monkeypatch, said, variable, cause):
    with_rights("GetObject", "PutObject")
    monkeypatch.setenv(f"AWS_{variable}", "mistaken")
    store = machine("a", "s3://cache/refused")
    assert cause in store.remote.probe() and store.get_tuning(winner_key()) is None
    assert len(said) == 1 and cause in said[0] and "mistaken" not in said[0]


def test_a_missing_bucket_is_named_and_never_made(s3, machine, said):
    """SeaweedFS makes a bucket that an administrator writes to."""
    store = machine("a", "s3://absent/prefix")
    assert store.remote.probe() == "its bucket does not exist"
    fill(store)
    assert len(said) == 1 and "its bucket does not exist" in said[0]
    assert pytest.importorskip("s3fs").S3FileSystem().ls("", refresh=True) == ["cache"]


def test_machines_that_make_one_folder_at_once_both_write(sftp, machine, monkeypatch, said):
    client = pytest.importorskip("paramiko").SFTPClient
    mkdir = client.mkdir

    def after_another_machine(*arguments):
        mkdir(*arguments)
        mkdir(*arguments)

    monkeypatch.setattr(client, "mkdir", after_another_machine)
    fill(machine("a", f"{sftp[1]}/shared"))
    assert machine("b", f"{sftp[1]}/shared").get_tuning(winner_key()) == tuning() and said == []


def test_a_wrong_sftp_password_is_told_without_secrets(sftp, machine, said):
    store = fill(machine("a", sftp[1].replace(SECRET, SECRET + "x") + "/shared"))
    assert store.remote.probe() == "AuthenticationException"
    assert len(said) == 1 and SECRET not in said[0]


@pytest.fixture
def start_holder(valkey, spawn, tmp_path, monkeypatch):
    """This process gets the holder's times, but for a heartbeat that is slower, which leaves it slack."""
    code = """
from cachetune.store import locks
locks.HEARTBEAT_SECONDS, locks.SILENCE_SECONDS = 0.05, float(sys.argv[3])
with make_store(sys.argv[1], remote=sys.argv[2]).lock(winner_key(), wait=5) as held:
    print(held, flush=True)
    sys.stdin.readline()
"""

    def start(silence, url=valkey[1]):
        monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.6)
        monkeypatch.setattr(locks, "SILENCE_SECONDS", silence)
        holder = spawn(code, tmp_path / "holder", url, silence)
        assert holder.stdout.readline() == "True\n"
        return holder

    return start


def test_a_lease_excludes_other_machines_until_released(valkey, admin, machine, said):
    other = machine("b", valkey[1])
    with machine("a", valkey[1]).lock(winner_key(), wait=0) as held:
        assert held and not is_free(other) and not is_free(other)
    assert is_free(other) and admin.keys() == said == []


def test_a_killed_holder_frees_its_lease_before_it_expires(valkey, machine, start_holder):
    start_holder(silence=3600).kill()
    assert is_free(machine("b", valkey[1]), wait=30)


@pytest.mark.parametrize("channels", ["allchannels", "resetchannels"])
def test_a_lease_lasts_while_renewed_and_no_longer(valkey, admin, machine, start_holder, said, channels):
    admin.execute_command("ACL", "SETUSER", "default", channels)
    holder, store = start_holder(silence=1), machine("b", valkey[1])
    assert not is_free(store, wait=1.5)
    holder.send_signal(signal.SIGSTOP)
    assert is_free(store, wait=30) and said == []


def test_a_holder_that_can_no_longer_listen_keeps_its_lease_while_it_renews(
    valkey, admin, machine, start_holder
):
    holder, store = start_holder(silence=3600), machine("b", valkey[1])
    admin.execute_command("ACL", "SETUSER", "default", "-subscribe")
    assert admin.client_kill_filter(_type="pubsub") == 1
    assert not is_free(store, wait=2)
    holder.kill()
    assert is_free(store, wait=30)


def test_a_holder_whose_connections_are_dropped_listens_again(valkey, admin, machine, start_holder):
    with proxies.balancer(valkey[1]) as (url, forget):
        holder, store = start_holder(silence=3600, url=url), machine("b", valkey[1])
        forget()
        assert not is_free(store, wait=1)
        wait_until(admin.pubsub_channels, 30)
        holder.send_signal(signal.SIGSTOP)  # as in a long pause, which now only its listening outlasts
        assert not is_free(store, wait=2)
        holder.send_signal(signal.SIGCONT)
        holder.communicate("\n")
        assert admin.keys() == []


def test_a_connection_that_was_dropped_while_idle_is_made_again(valkey, machine, said):
    with proxies.balancer(valkey[1]) as (url, forget):
        store = fill(machine("a", url))
        forget()
        assert store.remote.read(TUNING) == entries.encode(tuning()) and said == []


@pytest.mark.parametrize("scheme", ["file", "memory"])
def test_a_folder_can_be_a_remote(machine, tmp_path, scheme):
    pytest.importorskip("fsspec")
    fill(machine("a", f"{scheme}://{tmp_path}/shared"))
    assert machine("b", f"{scheme}://{tmp_path}/shared").get_tuning(winner_key()) == tuning()


def test_a_web_server_can_be_a_read_only_remote(machine, tmp_path, said):
    pytest.importorskip("fsspec")
    pytest.importorskip("aiohttp")
    fill(make_store(tmp_path / "site"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with proxies.serving(handler) as port:
        store = machine("b", f"http://127.0.0.1:{port}/site", remote_read_only=True)
        assert store.get_tuning(winner_key(5)) is None
        assert store.get_tuning(winner_key()) == tuning() and said == []


@pytest.mark.parametrize("url", ["s3://", "s3:///cache"])
def test_an_s3_url_without_a_bucket_is_refused(s3, machine, url):
    assert machine("a", url).remote.probe() == "it names no bucket"


@pytest.mark.parametrize(
    ("url", "cause"),
    [(SECRET, "needs a scheme"), (f"nonsense://{SECRET}@x", "unknown"), ("redis://x", "cachetune[redis]")],
)
def test_an_unusable_url_is_one_warning(machine, said, monkeypatch, url, cause):
    pytest.importorskip("fsspec")
    monkeypatch.setitem(sys.modules, "cachetune.store.redis_client", None)
    assert everything_known(fill(machine("a", url))) == tuning()
    assert len(said) == 1 and cause in said[0] and SECRET not in said[0]


@pytest.mark.parametrize("secret", ["hunter2", "hun/ter2", "hun@ter2", "hun?ter2", "hun#ter2", "hun://ter2"])
@pytest.mark.parametrize(
    "url",
    [
        "redis://user:{}@host:1/0",
        "redis://host/0?password={}",
        "redis://host:1,password={}",
        "redis://host/0&password={}",
    ],
)
def test_secrets_are_cut_from_urls(url, secret):
    shown = redact(url.format(secret))
    assert shown.startswith("redis://") and "hun" not in shown and "ter2" not in shown


@pytest.mark.parametrize(
    ("url", "shown"),
    [("redis://user:hunter2", "redis://..."), ("redis://[::1]:6379/0",) * 2, ("unix:///run/r.sock",) * 2],
)
def test_what_follows_a_colon_is_shown_only_if_it_is_a_port(url, shown):
    assert redact(url) == shown
