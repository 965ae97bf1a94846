"""What holds for every list, whatever the sizes, settings and device."""

import math
import types

import pytest
from hypothesis import HealthCheck, example, given, settings, strategies as st

import cachetune
from cachetune.core.devices import KNOWN_DEVICES
from cachetune.heuristics import ReductionHint, TileHint, grid, persistent_reduction, pointwise, reduction
from tests.heuristics.kernels import POINTWISE, REDUCTION, numbers

quick = settings(
    derandomize=True,
    deadline=None,
    max_examples=250,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
SETTINGS = st.fixed_dictionaries({"max_autotune": st.booleans(), "autotune_pointwise": st.booleans()})
DEVICES = st.sampled_from(KNOWN_DEVICES)
TYPES = st.sampled_from(["*fp32", "*bf16", "*i1", "*fp64", "*fp8e4nv"])
H100 = next(device for device in KNOWN_DEVICES if device.name == "H100")
MOST = {"max_autotune": True, "autotune_pointwise": True}


@st.composite
def sizes(draw, least):
    """Sizes of all magnitudes, with a product under 2**31."""
    left, drawn = 2**31 - 1, []
    for _ in range(draw(st.integers(least, 3))):
        top = min(left, 2 ** draw(st.integers(0, 31)))
        drawn.append(draw(st.integers(top // 2 + 1, top)))
        left //= drawn[-1]
    return draw(st.permutations(drawn))


def meta_for(kernel, device, pointer):
    signature = {
        name: "constexpr" if "BLOCK" in name else "i32" if "numel" in name else pointer
        for name in kernel.arg_names
    }
    summary = {
        "type": device.target.backend,
        "cc": device.target.arch,
        "multi_processor_count": device.sm_count,
    }
    return {"signature": signature, "device": types.SimpleNamespace(index=0, **summary)}


def check(configs, kept, device):
    assert 1 <= len(configs) == len(set(map(numbers, configs))) <= 32
    for config in configs:
        assert all(value > 0 and value & (value - 1) == 0 for value in numbers(config)[:-1])
        assert math.prod(config.kwargs.values()) <= 2**20
        assert config.num_warps * device.target.warp_size <= 1024
        x, y, z = grid(*kept)(config.kwargs)
        assert 0 < x < 2**31 and 0 < y <= 65535 and 0 < z <= 65535


def spelled(hints, names, as_dict):
    return dict(zip(names, hints, strict=False)) if as_dict else hints


@quick
@given(sizes(1), st.booleans(), st.sampled_from(TileHint), SETTINGS, DEVICES, TYPES)
@example([1, 2**31 - 1], True, TileHint.DEFAULT, MOST, H100, "*fp32")
@example([1, 1, 2**31 - 1], False, TileHint.DEFAULT, MOST, H100, "*fp32")
def test_pointwise(hints, as_dict, hint, chosen, device, pointer):
    kernel = POINTWISE[len(hints)]
    with cachetune.configure(**chosen):
        tuner = pointwise(spelled(hints, "xyz", as_dict), meta_for(kernel, device, pointer), hint)(kernel)
    check(tuner.configs, hints, device)


@pytest.mark.parametrize("generator", [reduction, persistent_reduction])
@quick
@given(sizes(2), st.booleans(), st.sampled_from(ReductionHint), SETTINGS, DEVICES, TYPES)
@example([2**31 - 1, 1], False, ReductionHint.DEFAULT, MOST, H100, "*fp32")
@example([1, 2**31 - 1, 1], True, ReductionHint.DEFAULT, MOST, H100, "*fp32")
@example([2047, 2**20], True, ReductionHint.OUTER, MOST, H100, "*fp32")
def test_reductions(generator, hints, as_dict, hint, chosen, device, pointer):
    kernel, (*kept, r) = REDUCTION[len(hints)], hints
    arguments = spelled(hints, [*"xy"[: len(kept)], "r0_"], as_dict), hint, meta_for(kernel, device, pointer)
    if generator is persistent_reduction and r > 2**20:
        with pytest.raises(ValueError, match="too long"):
            generator(*arguments)
        return
    with cachetune.configure(**chosen):
        configs = generator(*arguments)(kernel).configs
    check(configs, kept, device)
    if generator is persistent_reduction:
        assert all(r <= config.kwargs["RBLOCK"] < 2 * r for config in configs)


def candidates(device, pointer, size):
    kernel = POINTWISE[1]
    with cachetune.configure(max_autotune=True):
        return pointwise([size], meta_for(kernel, device, pointer))(kernel).configs


def most_per_thread(configs):
    return max(config.kwargs["XBLOCK"] // (32 * config.num_warps) for config in configs[1:])


def test_narrow_types_get_more_elements_for_each_thread():
    wide, narrow = (most_per_thread(candidates(H100, pointer, 2**24)) for pointer in ("*fp32", "*bf16"))
    assert (wide, narrow) == (16, 32)


def test_more_sms_get_smaller_programs():
    small = next(device for device in KNOWN_DEVICES if device.name == "T4")
    many, few = (most_per_thread(candidates(device, "*bf16", 2**18)) for device in (H100, small))
    assert many < few


def added_steps(device, hints, hint):
    """The reduction blocks of the candidates that follow the five classic ones."""
    kernel = REDUCTION[2]
    with cachetune.configure(max_autotune=True):
        configs = reduction(hints, hint, meta_for(kernel, device, "*bf16"))(kernel).configs
    return {config.kwargs["RBLOCK"] for config in configs[5:]}


def test_outer_reductions_split_a_row_only_as_far_as_filling_the_device_takes():
    small = next(device for device in KNOWN_DEVICES if device.name == "T4")
    few_rows, many_rows = (added_steps(H100, [x, 1024], ReductionHint.OUTER) for x in (2**14, 2**17))
    assert (min(few_rows), min(many_rows)) == (8, 1)
    assert max(added_steps(small, [2**14, 1024], ReductionHint.OUTER)) < max(few_rows)


def test_inner_reductions_take_long_steps_however_many_rows_there_are():
    assert min(added_steps(H100, [2**17, 4096], ReductionHint.INNER)) >= 512


@quick
@given(st.integers(1, 2**31 - 1), DEVICES, TYPES)
def test_flat_kernels_get_few_block_shapes(size, device, pointer):
    assert len({config.kwargs["XBLOCK"] for config in candidates(device, pointer, size)}) <= 3
