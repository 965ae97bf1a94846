import csv
import json
import threading
from pathlib import Path

import pytest
import torch
import triton
from hypothesis import given, settings, strategies as st

import cachetune
from cachetune.core import events
from cachetune.tools.observe import naming
from cachetune.tools.observe.usage import VariantFacts
from tests.tools.observe.kernels import configs, make_add, stock_tuner

X = torch.zeros(64)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "dump"


def index(folder, *columns):
    with (folder / "index.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    return sorted(tuple(row[column] for column in columns) for row in rows)


def listed(folder, pattern="*.ttgir"):
    return sorted(str(path.relative_to(folder)) for path in folder.glob(f"[!.]*/*/{pattern}"))


def test_a_stock_tuners_winner_is_dumped_and_its_loser_listed(launched_by, add_kernel, out):
    launch_metadata = triton.compiler.CompiledKernel.launch_metadata
    tuned = stock_tuner(add_kernel, {32: 2.0, 64: 1.0})
    with cachetune.dump_ir(out, stages=["ttgir", "ptx", "sass"]):
        for _ in range(3):
            kernel = tuned[(1,)](X, X, 64)
    assert (out / "index.tsv").read_text().splitlines()[0].split("\t") == (
        "shape kernel file launches sweep_launches num_warps num_stages constexprs cache_hash".split()  # noqa: SIM905
    )
    assert index(out, "file", "launches", "sweep_launches", "constexprs") == [
        ("", "0", "2", "XBLOCK=32 NEGATE=False"),
        ("64/add_one/w4_s3.ttgir", "3", "2", "XBLOCK=64 NEGATE=False"),
    ]
    assert listed(out, "*") == [f"64/add_one/w4_s3.{stage}" for stage in ("json", "ptx", "sass", "ttgir")]
    assert (out / "64/add_one/w4_s3.ttgir").read_text() == kernel.asm["ttgir"]
    facts = json.loads((out / "64/add_one/w4_s3.json").read_text())
    assert facts["specializations"] == {"x": "div16", "out": "div16", "n": "div16"}
    assert (facts["signature"]["x"], facts["cache_hash"]) == ("*fp32", kernel.hash)
    assert triton.compiler.CompiledKernel.launch_metadata is launch_metadata and not events.launch_listeners


def test_clashes_are_settled_by_dtype_then_specialization_then_hash(launched_by, add_kernel, out):
    with cachetune.dump_ir(out), cachetune.shape_label("all"):
        add_kernel[(1,)](X, X, 64, XBLOCK=16)
        add_kernel[(1,)](X.half(), X.half(), 64, XBLOCK=64)
        add_kernel[(1,)](X, X, 1, XBLOCK=64)
        twins = [add_kernel[(1,)](X, X, 64, XBLOCK=64, enable_fp_fusion=fuse) for fuse in (True, False)]
    names = ["X16_w4_s3", "X64_w4_s3_fp16", "X64_w4_s3_fp32_n-is1"]
    names += [f"X64_w4_s3_fp32_n-div16_{twin.hash[:8]}" for twin in twins]
    assert listed(out) == sorted(f"all/add_one/{name}.ttgir" for name in names)
    assert "| `add_one` | `X` | `XBLOCK` |" in (out / "naming.md").read_text()


def test_cache_hits_count_and_later_dumps_add_and_rename(launched_by, add_kernel, out):
    add_kernel[(1,)](X, X, 64, XBLOCK=64)
    with cachetune.dump_ir(out), cachetune.dump_ir(out):
        add_kernel[(1,)](X, X, 64, XBLOCK=64)
        make_add()[(1,)](X, X, 64, XBLOCK=64)
    (out / "notes.txt").write_text("mine")
    with cachetune.dump_ir(out):
        add_kernel[(1,)](X, X, 64, XBLOCK=32)
    expected = [("64/add_one/X32_w4_s3.ttgir", "1"), ("64/add_one/X64_w4_s3.ttgir", "2")]
    assert index(out, "file", "launches") == expected and listed(out) == [file for file, _ in expected]
    with cachetune.dump_ir(out, fresh=True):
        pass
    assert sorted(path.name for path in out.glob("[!.]*")) == ["index.tsv", "naming.md", "notes.txt"]


def test_labels_nest_reach_threads_and_stay_inside_the_directory(launched_by, add_kernel, out):
    def launch():
        add_kernel[(1,)](X.view(8, 8), X, 64, XBLOCK=64)

    with cachetune.dump_ir(out):
        launch()
        with cachetune.shape_label("outer"):
            with cachetune.shape_label("../up\tand\nout"):
                launch()
            (thread := threading.Thread(target=launch)).start()
            thread.join()
            with cachetune.compilation_tuning():
                launch()
    counts = index(out, "shape", "launches", "sweep_launches")
    assert counts == [(r"../up\tand\nout", "1", "0"), ("8x8_64", "1", "0"), ("outer", "1", "1")]
    assert len(listed(out)) == 3


def test_our_tuner_is_dumped_once_per_launch_even_with_tritons_hooks(
    driver, stub, add_kernel, out, monkeypatch
):
    monkeypatch.setattr("cachetune.runtime.backends.gpu.raw_stream", lambda index: 0)
    driver.cost = lambda settings: settings["XBLOCK"]
    tuned, heard = cachetune.autotune(configs(32, 64), [])(add_kernel), []
    with cachetune.dump_ir(out):
        kernel = tuned[(1,)](X, X, 64)
        monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", heard.append)
        tuned[(1,)](X, X, 64)
    assert index(out, "file", "launches") == [("", "0"), ("64/add_one/w4_s3.ttgir", "2")]
    assert all(int(count) > 0 for (count,) in index(out, "sweep_launches")) and len(heard) == 1
    assert (out / "64/add_one/w4_s3.ttgir").read_text() == kernel.asm["ttgir"]


def test_an_interpreted_kernel_is_compiled_for_the_dump(add_kernel, out):
    with cachetune.configure(backend="interpreter", jobs=1), cachetune.dump_ir(out):
        cachetune.autotune(configs(64), [])(add_kernel)[(1,)](X, X.clone(), 64)
    assert '"cuda:90"' in (out / "64/add_one/w4_s3.ttgir").read_text()


def test_a_returned_kernels_own_launches_count(launched_by, add_kernel, out):
    with cachetune.dump_ir(out):
        add_kernel[(1,)](X, X, 64, XBLOCK=64)[(1, 1, 1)](X, X, 64, 64, False)
    assert index(out, "launches") == [("2",)]


def test_a_launch_that_fails_is_in_the_dump(stub, add_kernel, out):
    def fault(arguments):
        raise RuntimeError("CUDA error: an illegal memory access")

    stub.on_launch = fault
    with pytest.raises(RuntimeError, match="illegal"), cachetune.dump_ir(out):
        add_kernel[(1,)](X, X, 64, XBLOCK=64)
    assert listed(out) == ["64/add_one/w4_s3.ttgir"]


def test_a_format_1_journal_is_read_and_damage_is_left_out(out, caplog):
    (out / ".records").mkdir(parents=True)
    line = (Path(__file__).parent / "fixtures/dump-journal-1.jsonl").read_text()
    (out / ".records/1.jsonl").write_text(line + "[]\n" + line + line[:50])
    with cachetune.dump_ir(out):
        pass
    assert index(out, "file", "launches", "sweep_launches") == [("64/add_one/w4_s3.json", "6", "4")]
    assert "leaves out a line" in caplog.text


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(ValueError, match="stages must be"):
        cachetune.dump_ir(tmp_path, stages=["asm"]).__enter__()
    with pytest.raises(TypeError, match="text must be"):
        cachetune.shape_label((1, 2)).__enter__()
    (tmp_path / "index.tsv").write_text("mine")
    with pytest.raises(cachetune.CachetuneError, match="not from a dump"):
        cachetune.dump_ir(tmp_path).__enter__()
    with pytest.raises(cachetune.CachetuneError, match="Not a directory"):
        cachetune.dump_ir(tmp_path / "index.tsv").__enter__()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(
        st.dictionaries(
            st.sampled_from(["BLOCK_M", "BIG_M", "BM", "D1", "D", "MODE"]),
            st.one_of(st.integers(-2, 20), st.booleans(), st.text(max_size=200)),
        ),
        max_size=6,
    )
)
def test_names_are_distinct_and_fit_a_file(tables):
    variants = [VariantFacts("k", f"{n:064x}", 4, 3, table, {}, {}) for n, table in enumerate(tables)]
    names = naming.file_names(variants, naming.abbreviations(naming.varying_constexprs(variants)))
    assert len(set(names.values())) == len(variants)
    assert all("/" not in name and len(name.encode()) < 200 for name in names.values())


SUITE = """
import os, pytest, torch, triton
from tests.tools.observe.kernels import make_add
from tests.tools.observe.stub_driver import StubDriver

triton.runtime.driver.set_active(stub := StubDriver())

def launch():
    make_add()[(1,)](torch.zeros(64), torch.zeros(64), 64, XBLOCK=64)

@pytest.mark.parametrize("repeat", [object(), object()], ids="ab")
@pytest.mark.parametrize("size, dtype", [((2, 32), torch.float16)])
def test_parameters(size, dtype, repeat):
    launch()

def test_fixture(cachetune_shape):
    launch()
    cachetune_shape("prefill")
    launch()

def test_crash(cachetune_shape):
    cachetune_shape("crash")
    stub.on_launch = lambda arguments: os._exit(1)
    launch()
"""
PYTEST = "import sys, pytest; code = pytest.main(['-p', 'cachetune.pytest_plugin', *sys.argv[1:]])"


def test_the_plugin_merges_xdist_workers_even_one_that_dies(script, tmp_path, out):
    pytest.importorskip("xdist")
    (tmp_path / "test_suite.py").write_text(SUITE)
    options = ["-n2", "--max-worker-restart=0", "--cachetune-dump", out, "--cachetune-dump-stages=ttgir,ttir"]
    done = script(
        PYTEST, "test_suite.py", *options, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTEST_PLUGINS="xdist.plugin"
    )
    assert "4 variant(s) dumped" in done.stdout, done.stdout
    assert index(out, "shape", "launches") == [
        ("64", "1"),
        ("crash", "1"),
        ("prefill", "1"),
        ("size=2x32,dtype=float16", "2"),
    ]
    assert len(listed(out)) == len(listed(out, "*.ttir")) == 4


def test_the_plugin_is_inert_without_its_option(script, tmp_path):
    (tmp_path / "test_suite.py").write_text("def test_it(cachetune_shape):\n    cachetune_shape('x')\n")
    report = "; print(int(code), {'triton', 'torch', 'filelock'} & sys.modules.keys())"
    done = script(PYTEST + report, "test_suite.py", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert done.stdout.endswith("0 set()\n")
