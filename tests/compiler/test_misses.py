"""`strict` and `sealed` launch a stored binary that assumes less, and otherwise say what differs."""

import collections
import itertools
import json
import os
import random
import shutil
import struct
import types
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune import CacheMissError, configure
from cachetune._triton import assumptions, frontend, loaded
from cachetune.compiler import builds
from cachetune.core import Binary, settings
from cachetune.core.records import Access, Failure, FailureKind
from cachetune.runtime.dispatch import native
from cachetune.runtime.plain import Plain
from cachetune.store import entries, open_store, transfer
from cachetune.tools.cli.main import main
from tests import kernels
from tests._triton.test_compiles import variant
from tests.kernels import covering

X = torch.zeros(2048)
Strides = collections.namedtuple("Strides", "row column")


@triton.jit
def strided(x, n, strides, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(x + tl.program_id(0) * strides[0] + index * strides[1], 1.0, index < n)


@triton.constexpr_function
def from_outside():
    return int(os.environ["STORED_VALUE"])


@triton.jit
def keyed_on_ir(x, n):
    tl.store(x + n, from_outside())


@triton.jit
def rounds(x, n):
    tl.store(x, (n - 4) // 2)


def launcher(function, grid=(1,)):
    """As in a new process."""
    return Plain(function).launcher.dispatcher.bind(grid)


def pretend_stored(made, failure=None):
    key, _ = frontend.binary_key(made)
    open_store().put_binary(Binary(key, "config", {}, b"code", Access(), 0.0, failure), b"")


def served(made):
    with configure(mode="sealed"):
        return builds.submit(made, "config", settings.current()).variant


def nothing_compiled(counted):
    return counted.compiles + counted.jit_compiles == 0


@pytest.mark.parametrize("mode", ["strict", "sealed"])
def test_a_binary_that_assumes_less_serves_every_size(simulated, counted, warned, mode):
    simulated.compiles = True
    launcher(kernels.bump)(X.clone(), 1000, 3)
    counted.reset()
    configure(mode=mode)
    for n, step in [(1024, 3), (1, 16), (1000, 1), (1, 1)]:
        x = X.clone()
        launcher(kernels.bump, covering(n))(x, n, step)
        assert x.tolist() == [step] * n + [0] * (2048 - n)
    assert nothing_compiled(counted) and warned() == []


def test_a_tuned_kernels_winner_serves_another_size(simulated, counted):
    simulated.compiles, simulated.cost = True, lambda config: 1 / config["BLOCK"]
    cachetune.autotune(kernels.blocks(16, 32), [])(kernels.bump)[covering(100)](X.clone(), 100)
    counted.reset()
    configure(mode="sealed")
    kernel, x = cachetune.autotune(kernels.blocks(16, 32), [])(kernels.bump), X.clone()
    kernel[covering(64)](x, 64)
    assert (x.sum(), kernel.best_config.kwargs, counted.compiles) == (64, {"BLOCK": 32}, 0)
    with pytest.raises(CacheMissError, match="sealed mode: bump has no stored winner"):
        kernel[covering(64)](x.half(), 64)


def test_a_generated_kernel_is_served_with_fewer_promises_kept(simulated, counted):
    simulated.compiles = True
    promises = types.SimpleNamespace(divisible_by_16=(0, 1), equal_to_1=(2,))
    meta = {"signature": {0: "*fp32", 1: "i32", 2: "i32"}, "configs": [promises]}
    cachetune.cached_autotune(kernels.blocks(64), meta)(kernels.bump).run(X.clone(), 7, 3, grid=(1,))
    counted.reset()
    configure(mode="strict")
    x = X.clone()
    cachetune.cached_autotune(kernels.blocks(64), meta)(kernels.bump).run(x, 32, 1, grid=(1,))
    assert (x.sum(), counted.compiles, counted.binary_hits) == (32, 0, 1)


def test_the_flag_that_a_miss_names_covers_it(driver, tmp_path, counted):
    work, bundle = str(tmp_path / "work.jsonl"), str(tmp_path / "warm.zip")
    with configure(dir=tmp_path / "recorded"), cachetune.record(work):
        launcher(kernels.bump)(X, 1024)

    def deployed(*flags):
        assert main(["precompile", work, "--target", "sm_90", *flags]) == 0
        assert main(["export", bundle, "--winners-only"]) == 0
        return configure(dir=tmp_path / f"empty{len(flags)}", mounts=[bundle], mode="sealed")

    with deployed(), pytest.raises(CacheMissError) as miss:
        launcher(kernels.bump)(X, 1000)
    with deployed(*str(miss.value).split("`")[1].split()[2:]):
        counted.reset()
        assert list(launcher(kernels.bump)(X, 1000).src.attrs) == [(0,)]
    assert nothing_compiled(counted)


def test_other_modes_compile_the_exact_binary(driver):
    launcher(kernels.bump)(X, 1000)
    configure(mode="frozen")
    assert (1,) in launcher(kernels.bump)(X, 1024).src.attrs


@pytest.mark.parametrize("target", [90, "gfx942"])
def test_it_takes_the_one_that_assumes_most_and_never_one_that_assumes_more(target):
    chance = random.Random(1)
    huge = torch.empty(2**30, device="meta")
    choices = itertools.product([X, X[1:], huge], [1, 7, 32, 2**40], [1, 7, 32], [1, 7])
    calls = [variant(strided, x, n, Strides(*rest), 16, target=target) for x, n, *rest in choices]
    stored = chance.sample(calls, 12)
    for each in stored:
        pretend_stored(each)

    def assumed(made):
        return set(assumptions.assumed_by(made))

    outcomes = collections.Counter()
    for call in chance.sample(calls, 30):
        wide = call.signature["n"] == "i64"
        fitting = [s for s in stored if assumed(s) <= assumed(call) and (s.signature["n"] == "i64") == wide]
        outcomes[min(2, len(fitting))] += 1
        if not fitting:
            with pytest.raises(CacheMissError):
                served(call)
            continue
        found = served(call)
        assert found.key_parts in [each.key_parts for each in fitting]
        assert len(assumed(found)) == max(len(assumed(each)) for each in fitting)
    assert len(outcomes) == 3


def test_one_that_no_gpu_can_hold_is_passed_over():
    pretend_stored(variant(kernels.bump, X, 32, 7, 16), Failure(FailureKind.RESOURCES, "too large"))
    pretend_stored(general := variant(kernels.bump, X, 7, 7, 16))
    assert served(variant(kernels.bump, X, 32, 32, 16)).key_parts == general.key_parts


def test_a_binary_that_is_keyed_on_its_ir_serves_too(monkeypatch):
    monkeypatch.setenv("STORED_VALUE", "3")
    pretend_stored(general := variant(keyed_on_ir, X, 7))
    assert "ir" in frontend.binary_key(general)[0].parts
    assert [served(variant(keyed_on_ir, X, n)).key_parts for n in (1, 16)] == [general.key_parts] * 2
    monkeypatch.setenv("STORED_VALUE", "4")
    with pytest.raises(CacheMissError):
        served(variant(keyed_on_ir, X, 16))


def test_a_mounted_bundle_serves(tmp_path):
    pretend_stored(general := variant(kernels.bump, X, 7, 7, 16))
    transfer.export_bundle(open_store(), tmp_path / "warm.zip")
    configure(dir=tmp_path / "empty", mounts=[tmp_path / "warm.zip"])
    assert served(variant(kernels.bump, X, 32, 1, 16)).key_parts == general.key_parts


@pytest.fixture
def remote(tmp_path):
    """Gives the path of `bump`'s signatures there."""
    pytest.importorskip("fsspec")
    configure(remote=f"file://{tmp_path}/remote")
    return tmp_path / "remote/v1/signatures" / entries.kernel_id("bump")


def test_a_remote_serves_in_few_requests(remote, tmp_path, monkeypatch):
    pretend_stored(general := variant(strided, X, 7, (7, 16) * 10, 16))
    pretend_stored(variant(strided, X, 7, (7,) * 20, 16))
    configure(dir=tmp_path / "another machine")
    reads, read = [], open_store().remote.read
    monkeypatch.setattr(open_store().remote, "read", lambda name: reads.append(name) or read(name))
    assert served(variant(strided, X, 16, (16,) * 20, 16)).key_parts == general.key_parts
    assert len(reads) <= 4


def test_a_remotes_binaries_explain_a_miss(remote, tmp_path):
    pretend_stored(variant(kernels.bump, X, 1024, 1, 16))
    configure(dir=tmp_path / "another machine")
    with pytest.raises(
        CacheMissError, match=r"n is a multiple of 16 and that step is 1.*--vary n --vary step"
    ):
        served(variant(kernels.bump, X, 1000, 2, 16))


def test_signatures_of_format_1_are_read(remote, tmp_path):
    pretend_stored(general := variant(kernels.bump, X, 7, 1, 16))
    shutil.copy(Path(__file__).parents[1] / "fixtures/signatures-1.json", remote)
    configure(dir=tmp_path / "another machine")
    assert served(variant(kernels.bump, X, 32, 1, 16)).key_parts == general.key_parts


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"format": 1, "binaries": [3, {"signature": "", "attributes": "x="}]}']
)
def test_damaged_signatures_are_a_miss_until_the_next_write(remote, tmp_path, text):
    remote.parent.mkdir(parents=True)
    remote.write_text(text)
    with pytest.raises(CacheMissError):
        served(variant(kernels.bump, X, 32, 1, 16))
    pretend_stored(general := variant(kernels.bump, X, 7, 1, 16))
    configure(dir=tmp_path / "another machine")
    assert served(variant(kernels.bump, X, 32, 1, 16)).key_parts == general.key_parts


def test_fields_that_are_not_known_in_signatures_are_ignored(remote, tmp_path):
    pretend_stored(variant(kernels.bump, X, 32, 1, 16))
    [item] = json.loads(remote.read_text())["binaries"]
    remote.write_text(json.dumps({"format": 1, "binaries": [{**item, "constants": 5, "options": []}]}))
    configure(dir=tmp_path / "another machine")
    with pytest.raises(CacheMissError, match="--vary n`"):
        served(variant(kernels.bump, X, 7, 1, 16))


def test_signatures_do_not_take_none_for_a_1(remote, tmp_path):
    pretend_stored(variant(strided, X, 32, (7, 7, None), 16))
    configure(dir=tmp_path / "another machine")
    with pytest.raises(CacheMissError, match=r"attributes: it assumes that n is a multiple.*--vary n`"):
        served(variant(strided, X, 7, (7, 7, None), 16))


def test_a_later_releases_signatures_are_left_alone(remote):
    remote.parent.mkdir(parents=True)
    remote.write_text('{"format": 2}')
    pretend_stored(variant(kernels.bump, X, 7, 1, 16))
    assert remote.read_text() == '{"format": 2}'


def test_launches_from_c_pass_what_the_stored_binary_takes(driver, counted):
    general = launcher(strided)(X, 7, (7, 7), 16)
    configure(mode="sealed")
    launch = launcher(strided)
    for n, strides in [(1, (32, 1)), (32, (1, 1)), (1, (5, 1))] * 2:
        before = native.extension.launches()
        passed = driver.passed(lambda n=n, strides=strides: launch(X, n, strides, 16))
        assert passed[:4] == [struct.pack("Q", X.data_ptr()), *(struct.pack("i", i) for i in (n, *strides))]
        assert native.extension.launches() > before
    compiled = launch(X, 1, (32, 1), 16)
    assert (compiled.hash, compiled.asm["ptx"]) == (general.hash, general.asm["ptx"])
    assert compiled.src.hash() == general.src.hash()


def test_tritons_launcher_is_built_for_the_stored_binary(driver, monkeypatch):
    launcher(kernels.bump)(X, 7, 7)
    configure(mode="sealed")
    compiled, launches = launcher(kernels.bump)(X, 1, 1), []

    class Active:
        def launcher_cls(self, source, metadata):
            return lambda *arguments: launches.append((source.signature, source.constants, arguments[10:]))

    monkeypatch.setattr(loaded, "driver", types.SimpleNamespace(active=Active()))
    loaded.launcher(compiled, int)((1, 1, 1), 0, {"x": X, "n": 1, "step": 1, "BLOCK": 16})
    assert launches == [
        ({"x": "*fp32", "n": "i32", "step": "i32", "BLOCK": "constexpr"}, {(3,): 16}, (1, 1, 16))
    ]


@pytest.mark.parametrize(
    ("arguments", "options", "expected"),
    [
        ((X, 1000, (64, 1), 16), {}, "n is a multiple of 16, which.*`cachetune precompile --vary n`"),
        (
            (X, 1, (64, 2), 16),
            {},
            r"n is a multiple of 16 and that strides\[1\] is 1.*--vary n --vary strides`",
        ),
        ((X[1:], 64, (64, 1), 16), {}, "x is aligned to 16 bytes.*--vary x"),
        ((X, 2**40, (64, 1), 16), {}, "n is i64 in this call and i32 there.*Record a call"),
        ((X.half(), 64, (64, 1), 16), {}, r"x is \*fp16 in this call and \*fp32 there"),
        ((X, 64, (64, 1), 32), {}, "constants: BLOCK is 32 in this call and 16 there. Record"),
        ((X, 64, (64, 1), 16), {"num_warps": 2}, "num_warps is 2 in this call and 4 there"),
        ((X, 64, (64, 1, 5), 16), {}, "differs in .*signature"),
        ((X, 64, (64, 1), 16), {"target": 80}, r"target \(now sm_80, stored sm_90"),
    ],
)
def test_a_miss_says_what_differs(arguments, options, expected):
    pretend_stored(variant(strided, X, 1024, (64, 1), 16))
    pretend_stored(variant(strided, X.double(), 7, (7, 7), 128))
    with pytest.raises(CacheMissError, match=f"sealed mode: strided has no stored binary.*{expected}"):
        served(variant(strided, *arguments, **options))


def test_a_plain_kernel_raises_if_sealed_and_compiles_with_one_warning_if_strict(driver, counted, warned):
    launches = driver.last.count
    with configure(mode="sealed"), pytest.raises(CacheMissError, match="no binary is stored for bump"):
        launcher(kernels.bump)(X, 16)
    assert nothing_compiled(counted) and driver.last.count == launches
    configure(mode="strict")
    for n in (16, 7):
        launcher(kernels.bump)(X, n)
    [warning] = warned()
    assert "strict mode: compiling bump" in warning and driver.last.count == launches + 2


def test_a_1_that_changes_the_result_is_not_passed_at_run_time():
    pretend_stored(general := variant(rounds, X, 7))
    assert served(variant(rounds, X, 16)).key_parts == general.key_parts
    with pytest.raises(CacheMissError, match=r"constant of the 1 in n.*Record a call"):
        served(variant(rounds, X, 1))


def test_sealed_refuses_what_only_tritons_own_compiler_can_do(driver, counted, monkeypatch):
    launcher(kernels.bump)(X, 16)
    counted.reset()
    monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
    configure(mode="sealed")
    with pytest.raises(CacheMissError, match="TRITON_ALWAYS_COMPILE"):
        launcher(kernels.bump)(X, 16)
    assert nothing_compiled(counted)


@pytest.mark.gpu
def test_a_binary_that_assumes_less_runs_by_every_path(counted):
    launcher(kernels.bump)(torch.zeros(64, device="cuda")[1:], 7, 3)
    counted.reset()
    configure(mode="sealed")
    launch = launcher(kernels.bump, (4,))
    for n, step in [(1, 1), (32, 1), (1, 16), (7, 3)]:
        x = torch.zeros(64, device="cuda")
        for _ in range(3):
            compiled = launch(x, n, step)
        compiled[(4, 1, 1)](x, n, step, 16)
        assert x.tolist() == [4 * step] * n + [0] * (64 - n)
    assert nothing_compiled(counted)
