import pytest
import torch

import cachetune
from cachetune import Table
from tests.store.test_table_files import FIXTURE
from tests.tables import entry, write


def looked_up(table, **key):
    config = table.lookup("mark", **key)
    return config and config.kwargs["BLOCK"]


def test_lookup_takes_the_nearest_sizes_and_equal_other_values(simulated, tmp_path):
    keys = [{"n": n, "dtype": dtype} for dtype in ("torch.float16", "fp8") for n in (1, 16, 256)]
    table = Table.load(
        write(tmp_path / "t.json", *(entry(block, key=key) for block, key in enumerate(keys, 1)))
    )
    assert [looked_up(table, n=n, dtype=torch.float16) for n in (0, 3, 8, 60, 70, 10**9)] == [
        1,
        1,
        2,
        2,
        3,
        3,
    ]
    assert [looked_up(table, dtype=dtype, n=16) for dtype in ("fp8", torch.int8)] == [5, None]
    assert table.lookup("other", n=16, dtype="fp8") is None


def test_lookup_keeps_to_this_gpu(simulated, tmp_path):
    path = write(tmp_path / "t.json", entry(1, gpu="A100"), entry(2, n=999, gpu="Simulated H100"), entry(3))
    assert [looked_up(Table.load(path), n=n) for n in (5, 900)] == [3, 2]
    simulated.name = "B200"
    assert looked_up(Table.load(path), n=900) == 3
    assert looked_up(Table.load(write(path, entry(1, gpu="A100"))), n=5) is None


def test_lookup_prefers_what_a_tuner_would(simulated, tmp_path):
    listed = [entry(1), entry(2, gpu=simulated.name), entry(3, key=None, gpu=simulated.name)]
    assert looked_up(Table.load(write(tmp_path / "t.json", *listed)), n=5) == 2
    table = Table.load(write(tmp_path / "t.json", *listed, entry(4, kernel="ops.mark", us=9)))
    assert table.lookup("ops.mark", n=5).kwargs == {"BLOCK": 4}


def test_each_lookup_gives_a_config_of_its_own(simulated):
    table, key = Table.load(FIXTURE), {"E": 8, "M": 3, "block_shape": [128, 128], "dtype": "fp8_w8a8"}
    table.lookup("fused_moe", **key).kwargs.clear()
    config = table.lookup("fused_moe", **key)
    assert (config.kwargs, config.num_warps, config.num_stages) == ({"BLOCK_SIZE_M": 16}, 4, 5)


def test_a_misspelt_key_warns(simulated, tmp_path, warned):
    assert looked_up(Table.load(write(tmp_path / "t.json", entry(1))), N=5) is None
    assert warned() == ["cachetune: Table.lookup: no entry of mark has a key of just N"]


@pytest.mark.parametrize("option", ["ir_override", "ptx_options", "extern_libs", "pre_hook"])
def test_a_table_is_never_code(simulated, tmp_path, warned, option):
    sneaky = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    path = write(tmp_path / "t.json", entry(0, config={"BLOCK": 1, option: "evil.ptx"}), entry(sneaky, n=99))
    assert looked_up(Table.load(path), n=5) == sneaky
    assert "names code" in warned()[0]
    assert not (tmp_path / "ran").exists()


def test_saving_over_a_bad_entry_is_refused(tmp_path, warned):
    path = write(tmp_path / "t.json", entry(1), "{oops}")
    table = Table.load(path)
    with pytest.raises(ValueError, match="line 3"):
        table.save(path)
    table.save(tmp_path / "clean.json")
    assert (len(Table.load(tmp_path / "clean.json")), len(warned())) == (1, 1)
    assert "oops" in path.read_text()


def test_a_package_pays_for_neither_triton_nor_torch(script):
    program = f"""
        import sys, cachetune
        cachetune.add_tables({str(FIXTURE)!r})
        print(len(cachetune.Table.load({str(FIXTURE)!r})), {{"torch", "triton"}} & set(sys.modules))
    """
    assert script(program).stdout == "5 set()\n"


def test_without_a_gpu_any_gpus_entries_serve(tmp_path):
    cachetune.configure(backend="interpreter")
    assert looked_up(Table.load(write(tmp_path / "t.json", entry(1, gpu="A100"))), n=5) == 1
