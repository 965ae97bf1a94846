import json
import os
import types

import pytest
import torch
import triton
from triton.runtime import autotuner

import cachetune
from cachetune import Table
from tests.kernels import blocks, mark
from tests.tables import entries_in, entry, ran, write

TILE = {"BLOCK_SIZE_K": 64, "BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 128, "GROUP_SIZE_M": 1, "num_warps": 4}
BATCHES = {"1": {**TILE, "num_stages": 5}, "64": {**TILE, "num_stages": 2, "waves_per_eu": 2}}


def saved(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data, indent=4), "utf-8-sig", newline="\r\n")
    return path


def test_a_cache_that_triton_wrote(simulated, command, tmp_path, monkeypatch, counted):
    def tune(n, times):
        theirs = triton.autotune(blocks(16, 32, 64), ["n"], cache_results=True)(mark)
        timings = {config: [ms] * 3 for config, ms in zip(theirs.configs, times, strict=True)}
        theirs.check_disk_cache(
            (n, "torch.float32"), theirs.configs, lambda: setattr(theirs, "configs_timings", timings)
        )

    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    active = types.SimpleNamespace(get_current_target=lambda: target)
    monkeypatch.setattr(autotuner, "driver", types.SimpleNamespace(active=active))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / "triton"))
    tune(5, [float("inf"), 2, 1])
    [latest] = cache.rglob("*.autotune.json")
    older = saved(cache / "A" / latest.name, json.loads(latest.read_text().replace("[1, 1, 1]", "[3, 3, 3]")))
    os.utime(older, (0, 0))
    tune(6, [float("inf")] * 3)
    saved(cache / "B" / "mark.json", {"hash": "", "target": {}})
    saved(cache / "B" / "__grp__mark.json", {"child_paths": {}})
    result = command("table", "convert", cache, "-o", tmp_path / "t.json", "--gpu", simulated.name, "--json")
    assert (result.code, result.data["entries"], result.data["replaced"]) == (1, 1, 1)
    assert ["none of its configs ran" in each for each in result.data["unmapped"]] == [True]
    cachetune.configure(tables=tmp_path / "t.json")
    assert (ran(), counted.searches) == (64, 0)
    ran(dtype=torch.float16)
    assert counted.searches == 1


def test_files_that_fla_reads(simulated, command, tmp_path):
    cache = pytest.importorskip("fla.ops.utils.cache")

    def config(block):
        return {"kwargs": {"BLOCK": block}, "num_warps": 4, "num_ctas": 1, "num_stages": 3, "maxnreg": None}

    key = cache.AutotuneKey.build(mark.arg_names, ["n"], (torch.zeros(1), 5), {})
    listed = {key.key_hash(key.autotune_key): {"autotune_key": key.autotune_key, "config": config(64)}}
    data = {"triton_version": "3.5.1", "autotune_entries": listed, "default_config": config(32)}
    path = saved(tmp_path / "configs" / cache.sanitize_gpu_name(simulated.name) / "mark.json", data)
    assert cache.KernelConfigFile.from_dict(path, data).lookup_exact(key)["config"] == config(64)
    saved(path.with_name("broken.json"), {"autotune_entries": {"abc": {"config": config(16)}}})
    result = command("table", "convert", tmp_path / "configs", "-o", tmp_path / "t.json")
    assert "broken.json: entry abc: it lacks 'autotune_key'" in result.err
    assert {(each["gpu"], each["triton"]) for each in entries_in(tmp_path / "t.json")} == {
        (simulated.name, "3.5.1")
    }
    cachetune.configure(tables=tmp_path / "t.json", mode="strict")
    assert (ran(), ran(n=6)) == (64, 32)


@pytest.mark.parametrize(
    ("server", "name"),
    [
        ("vllm", "E=8,N=1792,device_name=NVIDIA_A100-SXM4-80GB.json"),
        ("vllm", "E=256,N=256,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json"),
        ("sglang", "E=257,N=256,device_name=NVIDIA_H20-3e,dtype=fp8_w8a8,block_shape=[128, 128]_down.json"),
        ("sglang", "E=161,N=192,device_name=AMD_Instinct_MI300X,dtype=int8_w8a8,per_channel_quant=True.json"),
        ("sglang", "E=8,N=192,device_name=NVIDIA_H200_down.json"),
    ],
)
def test_a_servers_file_comes_back_as_it_was(command, tmp_path, server, name):
    path = saved(tmp_path / "in" / name, {"triton_version": "3.5.0", **BATCHES})
    assert command("table", "convert", path, "-o", tmp_path / "t.json").code == 0
    assert command("table", "convert", tmp_path / "t.json", "--to", server, "-o", tmp_path / "out").code == 0
    assert {path.name: json.loads(path.read_text()) for path in (tmp_path / "out").iterdir()} == {
        name: BATCHES
    }


def test_sglangs_newest_folder_counts_and_can_be_looked_up(simulated, command, tmp_path):
    name = "E=8,N=1792,device_name=Simulated_H100.json"
    saved(tmp_path / "in" / "triton_3_10_0" / name, BATCHES)
    saved(tmp_path / "in" / "triton_3_2_0" / name, {"1": {**TILE, "num_stages": 1}, "many": TILE})
    saved(tmp_path / "in" / "renamed.json", BATCHES)
    (tmp_path / "in" / "torn.json").write_text("{")
    result = command("table", "convert", tmp_path / "in", "-o", tmp_path / "t.json", "--name", "moe")
    assert result.code == 1
    assert [words in result.err for words in ("batch size many", "needs its name", "torn.json")] == [True] * 3
    assert Table.load(tmp_path / "t.json").lookup("moe", E=8, N=1792, M=2).num_stages == 5


def test_what_a_server_has_no_place_for_is_named(command, tmp_path):
    def swept(tokens, hidden, stages, **fields):
        key = {"tokens": tokens, "hidden": hidden, "dtype": "torch.bfloat16"}
        return entry(
            0, key=key, config={**TILE, "num_stages": stages}, **{"gpu": "NVIDIA H200 NVL", **fields}
        )

    path = write(tmp_path / "t.json", swept(1, 64, 2), swept(1, 128, 3), swept(2, 64, 2, gpu="../../up"))
    words = ["table", "convert", path, "--to", "vllm", "-o", tmp_path / "out"]
    assert "--key E=" in command(*words).err
    assert "--batch" in command(*words, "--key", "E=8", "--key", "N=64").err
    assert not (tmp_path / "out").exists()
    result = command(*words, "--key", "E=8", "--key", "N=64", "--batch", "tokens")
    assert "line 3: mark: E=8,N=64,device_name=NVIDIA_H200.json has another config" in result.err
    assert "cannot be part of a file's name" in result.err
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["E=8,N=64,device_name=NVIDIA_H200.json"]


def test_nothing_is_written_for_nothing_or_over_a_bad_entry(command, tmp_path):
    (tmp_path / "empty").mkdir()
    result = command("table", "convert", tmp_path / "empty", tmp_path / "absent", "-o", tmp_path / "t.json")
    assert (result.code, (tmp_path / "t.json").exists()) == (1, False)
    assert "cache_results" in result.err
    assert "no such file" in result.err
    path = write(tmp_path / "t.json", entry(16), "{oops}")
    assert command("table", "convert", path, "-o", path).code == 1
    assert "oops" in path.read_text()
    assert command("table", "convert", tmp_path, "-o", path).code == 1
    assert "oops" in path.read_text()


def test_a_servers_other_batch_sizes_stay(command, tmp_path):
    path = saved(tmp_path / "out" / "E=8,N=64,device_name=B200.json", BATCHES)
    table = write(tmp_path / "t.json", entry(0, key={"E": 8, "N": 64, "M": 2}, config=TILE, gpu="B200"))
    assert command("table", "convert", table, "--to", "vllm", "-o", path.parent).code == 0
    assert list(json.loads(path.read_text())) == ["1", "2", "64"]
    path.write_text("{oops")
    assert command("table", "convert", table, "--to", "vllm", "-o", path.parent).code == 1
    assert path.read_text() == "{oops"


def test_joining_tables_keeps_what_a_person_wrote(command, tmp_path):
    own, exported = (
        write(tmp_path / "a.json", entry(16)),
        write(tmp_path / "b.json", entry(32, triton="3.6.0")),
    )
    assert (
        command("table", "convert", own, exported, "-o", tmp_path / "t.json", "--json").data["entries"] == 2
    )
