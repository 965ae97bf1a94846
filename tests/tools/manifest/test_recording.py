import codecs
import multiprocessing

import pytest
import torch
import triton
import triton.language as tl
from hypothesis import given, settings, strategies as st

import cachetune
from cachetune._triton.fingerprint import describe
from cachetune.tools.manifest import manifest, tensors, values
from cachetune.tools.manifest.references import Resolver
from tests.tools.manifest import kernels
from tests.tools.manifest.conftest import calls_in


def test_each_distinct_call_is_recorded_once_even_when_warm(work, device):
    kernels.run_scale(64, device)
    for _ in range(2):
        with cachetune.record(work):
            for n, factor in [(64, 2.0), (64, 3.0), (96, 2.0), (64, 2.0)]:
                kernels.run_scale(n, device, factor)
    kernels.run_scale(128, device)
    first, second = calls_in(work)
    assert (first["kernel"]["module"], first["kernel"]["attribute"]) == (
        "tests.tools.manifest.kernels",
        "scale",
    )
    assert [call["arguments"]["n"] for call in (first, second)] == [64, 96]
    assert [config["grid"] for config in second["configs"]] == [[3, 1, 1], [2, 1, 1]]


def test_a_declared_call_equals_the_recorded_one(work, tmp_path, counted, device):
    x, out = torch.empty(64, device="meta"), torch.empty(64, device="meta")
    cachetune.Manifest(work).add(kernels.scale, x, out, 64, 2.0, grid=kernels.covering(64))
    assert counted.compiles == counted.searches == counted.fallback_launches == 0
    with cachetune.record(tmp_path / "real.jsonl"):
        kernels.run_scale(64, device)
    assert calls_in(work) == calls_in(tmp_path / "real.jsonl")


def test_declaring_refuses_what_it_cannot_hold(work):
    declared = cachetune.Manifest(work)
    with pytest.raises(TypeError, match="autotuned"):
        declared.add(len, 1)
    with pytest.raises(ValueError, match="argument 'factor'"):
        declared.add(kernels.scale, torch.float32, torch.float32, 64, object())
    with pytest.raises(TypeError, match=r"missing.*factor"):
        declared.add(kernels.scale, torch.float32, torch.float32, 64)
    assert work.read_text() == ""


@pytest.mark.parametrize("contents", [False, True])
def test_contents_are_kept_only_when_asked_and_only_of_integers(work, contents):
    cachetune.Manifest(work, contents=contents).add(kernels.gather, *kernels.gather_arguments(), grid=(1,))
    arguments = calls_in(work)[0]["arguments"]
    assert ("contents" in arguments["index"]["tensor"]) == contents
    assert "contents" not in arguments["x"]["tensor"]


def test_a_kernel_without_a_name_runs_and_is_reported(work, device, command, caplog):
    @cachetune.autotune(kernels.blocks(4), key=[])
    @triton.jit
    def inner(out, BLOCK: tl.constexpr):
        tl.store(out, 7.0)

    with cachetune.record(work):
        inner[(1,)](out := torch.zeros(1, device=device))
    assert out.item() == 7 and "inner is not recorded" in caplog.text
    result = command("precompile", work, "--target", "sm_90")
    assert result.code == 1 and "line 1: inner: was not recorded" in result.err


def append_many(path, start):
    appender = manifest.Appender(path)
    for number in range(start, start + 60):
        appender.add({"id": str(number), "padding": "x" * 20000})


def test_processes_append_whole_lines_without_repeats(work):
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=append_many, args=(work, start)) for start in (0, 20, 40)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert sorted(int(call["id"]) for call in calls_in(work)) == list(range(100))


def test_a_torn_last_line_does_not_swallow_the_next(work):
    work.write_text('{"format":1,"na')
    cachetune.Manifest(work).add(kernels.scale, torch.float32, torch.float32, 64, 2.0)
    assert [line.fault is None for line in manifest.read(work)] == [False, True]


def test_another_kind_of_file_is_left_alone(work):
    work.write_text("import torch\n")
    with pytest.raises(ValueError, match="not a UTF-8 manifest"):
        cachetune.Manifest(work)
    assert work.read_text() == "import torch\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_bom_crlf_and_blank_lines_read_the_same(work, encoding):
    for n in (64, 96):
        cachetune.Manifest(work).add(kernels.scale, torch.float32, torch.float32, n, 2.0)
    plain = [line.fields for line in manifest.read(work)]
    work.write_bytes(codecs.encode(work.read_text().replace("\n", "\r\n \r\n"), encoding))
    assert [(line.number, line.fields) for line in manifest.read(work)] == [(1, plain[0]), (3, plain[1])]


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(max_size=5),
    st.sampled_from(
        [tl.bfloat16, tl.int1, tl.pointer_type(tl.int8), torch.float16, kernels.square, kernels.Sign.PLUS]
    ),
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.builds(kernels.Pair, inner, inner),
        st.dictionaries(st.sampled_from(["tensor", "float"]), inner),
        inner.map(tl.constexpr),
    ),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(VALUES)
def test_values_come_back_with_the_text_that_keys_use(value):
    decoded = values.Decoder(Resolver([])).named({"v": values.encode(value, tensors.outline)})["v"]
    assert describe(decoded) == describe(value)


@pytest.mark.parametrize(
    "value",
    [
        {"function": {"module": "os", "attribute": "getcwd"}},
        {"dataclass": [{"module": "pathlib", "attribute": "Path"}, {}]},
        {"torch_dtype": "load"},
        {"pickle": "gAQu"},
    ],
)
def test_a_value_can_name_only_what_a_kernel_takes(value):
    with pytest.raises(manifest.Unusable, match="'v'"):
        values.Decoder(Resolver([])).named({"v": value})
