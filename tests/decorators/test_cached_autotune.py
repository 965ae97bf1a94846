"""`cached_autotune`, `CachingAutotuner` and the `.best_config` file."""

import collections
import copy
import hashlib
import json
import threading
import types

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune import CachingAutotuner, cached_autotune, hash_configs, load_cached_autotuning, unique_configs
from tests import kernels
from tests.kernels import blocks, covering

Promises = collections.namedtuple("Promises", "divisible_by_16 equal_to_1")
BY_INDEX = {
    "signature": {0: "*fp32", 1: "*fp32", 2: "*fp32", 3: "i32"},
    "constants": {},
    "configs": [Promises((0, 1, 2, 3), ())],
    "device": 0,
}
BY_NAME = {
    "signature": {"x": "*fp32", "y": "*fp32", "out": "*fp32", "n": "i32", "BLOCK": "constexpr"},
    "configs": [{(index,): [["tt.divisibility", 16]] for index in range(4)}],
    "device": types.SimpleNamespace(index=0),
}
MARK = {"signature": {0: "*i32", 1: "i32"}}


def marked(kernel):
    out = torch.zeros(1, dtype=torch.int32)
    kernel.run(out, 100, grid=(1,))
    return out.item()


def prefer(block):
    return lambda settings: 1.0 if settings["BLOCK"] == block else 2.0


@pytest.mark.parametrize("meta", [None, BY_INDEX, BY_NAME])
def test_it_tunes_once_whatever_the_sizes(device, counted, meta):
    untouched, winners = copy.deepcopy(meta), []
    kernel = CachingAutotuner(kernels.add, meta, blocks(32, 64), winners.append)
    for size in (64, 100, 1):
        x, y, out = torch.randn(3, size, device=device)
        kernel[covering(size)](x, y, out, size)
        assert torch.equal(out, x + y)
    assert counted.searches == 1 and counted.configs_timed == 2
    assert [launcher.config for launcher in kernel.launchers] == winners == [kernel.best_config]
    assert kernel.fn is kernels.add and kernel.meta is meta and meta == untouched


def test_both_spellings_of_meta_and_a_plain_call_share_their_binaries(driver, counted):
    cached_autotune(blocks(32, 64), BY_INDEX)(kernels.add).precompile(warm_cache_only_with_cc=90)
    assert counted.compiles == 2
    for meta in (BY_NAME, None):
        cached_autotune(blocks(32, 64), meta)(kernels.add).run(*torch.randn(3, 64), 64, grid=(1,))
    assert counted.compiles == 2


def test_a_broken_promise_gets_a_fitting_binary(driver):
    meta = {**BY_INDEX, "configs": [Promises((0, 1, 2), (3,))]}
    kernel, x = cached_autotune(blocks(64), meta)(kernels.add), torch.randn(80)

    def source(*args):
        return [kernel.run(*args, grid=(1,)) for _ in range(2)][-1].src

    assert source(x, x, x, 1).constants[3,] == 1 and (0,) in source(x, x, x, 1).attrs
    assert source(x, x, x, 7).signature["n"] == "i32"
    assert source(x, x, x, 2**31).signature["n"] == "i64"
    assert (0,) not in source(x[1:], x, x, 1).attrs
    assert source(x.half(), x, x, 1).signature["x"] == "*fp16"


@triton.jit
def scale(x, factor, n, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    tl.store(x + index, tl.load(x + index, index < n) * factor, index < n)


def test_constants_may_be_passed_left_out_or_contradicted(device):
    kernel = cached_autotune(blocks(16, 32), {"signature": {0: "*i64", 2: "i32"}, "constants": {1: 3}})(scale)
    x = torch.ones(4, dtype=torch.int64, device=device)
    for _ in range(2):
        for args in ((x, 3, 4), (x, 4), (x, 5, 4)):
            kernel.run(*args, grid=(1,))
    assert x.tolist() == [45 * 45] * 4


def test_precompile_builds_everything_once_then_only_the_winner(simulated, counted):
    simulated.compiles, simulated.cost = True, prefer(2)
    kernel = cached_autotune(blocks(1, 2, 3), MARK)(kernels.mark)
    threads = [threading.Thread(target=kernel.precompile) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [launcher.config for launcher in kernel.launchers] == kernel.configs and counted.compiles == 3
    assert marked(kernel) == 2
    counted.reset()
    (later := cached_autotune(blocks(1, 2, 3), MARK)(kernels.mark)).precompile()
    assert (len(later.launchers), counted.binary_hits, counted.compiles) == (1, 1, 0)


def test_bench_and_autotune_to_one_config_leave_the_tensors_alone(device, counted):
    kernel = cached_autotune(blocks(16, 32), {"signature": {0: "*fp32", 1: "i32"}})(kernels.bump)
    x = torch.zeros(16, device=device)
    kernel.precompile()
    assert all(kernel.bench(launcher, x, 16, grid=(1,)) > 0 for launcher in kernel.launchers)
    kernel.autotune_to_one_config(x, 16, grid=(1,))
    assert x.tolist() == [0] * 16 and len(kernel.launchers) == 1
    kernel.launchers[0](x, 16, grid=(1,))
    kernel.run(x, 16, grid=(1,))
    assert x.tolist() == [2] * 16 and counted.searches == 1


def test_searching_again_replaces_a_warm_winner(driver):
    kernel, out = cached_autotune(blocks(1, 2))(kernels.mark), torch.zeros(1)
    for block in (1, 2):
        driver.cost = prefer(block)
        kernel.autotune_to_one_config(out, 5, grid=(1,))
        assert [kernel.run(out, 5, grid=(1,)).src.constants[2,] for _ in range(2)] == [block] * 2


def test_hash_configs_follows_its_definition():
    configs = [triton.Config({"B": 2, "A": 1}, num_warps=8, num_stages=1), triton.Config({})]
    assert hash_configs(configs) == hashlib.sha256(b"[('A', 1), ('B', 2)] 8 1\n[] 4 3\n").hexdigest()
    variants = [blocks(1), blocks(1, num_ctas=2), blocks(1, maxnreg=64), blocks(1, 2), blocks(2, 1)]
    assert len(set(map(hash_configs, variants))) == len(variants)


def test_unique_configs_drops_exact_repeats_only():
    distinct = [*blocks(1, True), *blocks(1, num_warps=8), *blocks(1, num_stages=1), *blocks(1, maxnreg=32)]
    distinct += blocks(1, pre_hook=print)
    assert list(map(id, unique_configs([*distinct, *blocks(1)]))) == list(map(id, distinct))


def test_the_file_is_written_and_read_before_the_store(simulated, counted, tmp_path):
    simulated.cost, configs = prefer(2), blocks(1, 2, 3)
    assert marked(cached_autotune(configs, None, tmp_path / "kernel.py")(kernels.mark)) == 2
    saved = json.loads((path := tmp_path / "kernel.best_config").read_text())
    assert (saved["BLOCK"], saved["num_warps"], saved["configs_hash"]) == (2, 4, hash_configs(configs))
    assert load_cached_autotuning(path, hash_configs(configs), configs) is configs[1]
    with cachetune.configure(dir=tmp_path / "empty"):
        assert marked(cached_autotune(configs, None, tmp_path / "kernel.py")(kernels.mark)) == 2
    path.write_text(json.dumps({"BLOCK": 3, "configs_hash": hash_configs(configs)}))
    assert marked(cached_autotune(configs, None, tmp_path / "kernel.py")(kernels.mark)) == 3
    assert counted.searches == 1


def test_a_file_that_is_missing_damaged_stale_or_ambiguous_names_nothing(tmp_path):
    configs, path = [*blocks(1, 2), *blocks(1, num_warps=8)], tmp_path / "a.best_config"
    digest = hash_configs(configs)
    assert load_cached_autotuning(path, digest, configs) is None
    for content in (
        {"BLOCK": 1, "configs_hash": digest},
        {"BLOCK": 2, "configs_hash": "old"},
        [1],
        {"BLOCK": 2},
    ):
        path.write_text(json.dumps(content))
        assert load_cached_autotuning(path, digest, configs) is None
    path.write_text(json.dumps({"BLOCK": 1, "num_warps": 8, "configs_hash": digest}))
    assert load_cached_autotuning(str(path), digest, configs) is configs[2]


def test_two_kernels_with_one_filename_both_keep_their_winners(simulated, counted, tmp_path):
    def winners():
        found = []
        for kernel, block in ((kernels.mark, 16), (kernels.bump, 32)):
            simulated.cost = prefer(block)
            tuned = cached_autotune(blocks(16, 32), None, tmp_path / "both.py")(kernel)
            out = torch.zeros(32, dtype=torch.int32)
            tuned.run(out, 8, grid=(1,))
            found.append(tuned.best_config.kwargs["BLOCK"])
        return found

    assert winners() == [16, 32]
    with cachetune.configure(dir=tmp_path / "empty"):
        assert winners() == [16, 32]
    assert counted.searches == 2


def test_another_gpu_model_reuses_the_binaries_and_not_the_winner(simulated, counted, tmp_path):
    simulated.compiles = True
    for simulated.name, block in (("H100", 1), ("H200", 2)):
        simulated.cost = prefer(block)
        assert marked(cached_autotune(blocks(1, 2), None, tmp_path / "kernel.py")(kernels.mark)) == block
    assert (counted.searches, counted.compiles) == (2, 2)


def test_a_subclass_can_override_run(device):
    class Counting(CachingAutotuner):
        calls = 0

        def run(self, *args, **kwargs):
            self.calls += 1
            return super().run(*args, **kwargs)

    kernel, x = Counting(kernels.bump, None, blocks(16)), torch.zeros(16, device=device)
    kernel[(1,)](x, 16)
    assert kernel.calls == 1 and x[0] == 1


def test_it_runs_behind_a_graph_break(device, counted):
    kernel = cached_autotune(blocks(16, 32))(kernels.bump)

    @torch.compile(backend="eager")
    def model(x):
        doubled = x * 2
        kernel[(1,)](doubled, 16)
        return doubled * 2

    assert [model(torch.ones(16, device=device))[0] for _ in range(2)] == [6, 6] and counted.searches == 1


def test_a_left_out_default_is_not_taken_for_a_left_out_constant(device):
    meta = {"signature": {0: "*fp32", 2: "i32"}, "constants": {1: 8}}
    x = torch.zeros(16, device=device)
    cached_autotune(blocks(16), meta)(kernels.bump).run(x, 8, grid=(1,))
    assert x.tolist() == [1] * 8 + [0] * 8


def test_heuristics_may_wrap_it(device):
    kernel = triton.heuristics({"step": lambda args: args["n"]})(
        cached_autotune(blocks(16, 32))(kernels.bump)
    )
    kernel[(1,)](x := torch.zeros(16, device=device), 16)
    assert x.tolist() == [16] * 16
