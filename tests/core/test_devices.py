from types import SimpleNamespace

import pytest
import torch

from cachetune.core import devices
from cachetune.core.records import ConfigFailure, Target
from cachetune.runtime.backends.gpu import Gpu

H100 = SimpleNamespace(
    name="NVIDIA H100 PCIe",
    major=9,
    minor=0,
    multi_processor_count=114,
    shared_memory_per_block_optin=232448,
    L2_cache_size=50 * 2**20,
    clock_rate=1_755_000,
    memory_clock_rate=1_593_000,
    memory_bus_width=5120,
)


@pytest.mark.parametrize("spec", [90, "90", "sm_90", "SM90", " sm_90a "])
def test_spellings_of_a_capability(spec):
    assert devices.parse_target(spec) == Target("cuda", 90, 32)


def test_amd_targets_have_their_warp_size():
    assert devices.parse_target("gfx942") == Target("hip", "gfx942", 64)
    assert devices.parse_target("gfx1100") == Target("hip", "gfx1100", 32)
    assert devices.parse_target("gfx1250") == Target("hip", "gfx1250", 32)
    assert devices.parse_target("gfx90a") == Target("hip", "gfx90a", 64)


@pytest.mark.parametrize("spec", [9, 60, 9000, -90, "", "sm_", "gfx1", "gfx94", "gfx9422x", "9.0", "h100"])
def test_a_malformed_target_is_refused_with_examples(spec):
    with pytest.raises(ValueError, match=r"unknown compute capability.*gfx942"):
        devices.parse_target(spec)


@pytest.mark.parametrize("spec", [True, 9.0, None, (9, 0)])
def test_a_target_of_another_type_is_refused(spec):
    with pytest.raises(TypeError, match="a target is"):
        devices.parse_target(spec)


def test_shared_memory_limits():
    assert devices.max_shared_memory(Target("cuda", 90)) == 232448
    assert devices.max_shared_memory(Target("cuda", 130)) is None


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [("V100", 125), ("T4", 65), ("A100", 312), ("H100", 989), ("A10", 125), ("RTX 4090", 165.2)],
)
def test_the_table_gives_the_data_sheets_rates(name, teraflops):
    facts = next(device for device in devices.KNOWN_DEVICES if device.name == name)
    assert facts.tensor_flops == pytest.approx(teraflops * 1e12, rel=0.01)


@pytest.mark.parametrize(
    ("name", "capability", "sms", "mhz", "teraflops"),
    [
        ("GeForce RTX 2080 Ti", 75, 68, 1545, 53.8),
        ("NVIDIA GeForce RTX 3090", 86, 82, 1695, 71.2),
        ("NVIDIA GeForce RTX 4090", 89, 128, 2520, 165.2),
        ("NVIDIA GeForce RTX 5090", 120, 170, 2407, 209.5),
        ("Quadro RTX 6000", 75, 72, 1770, 130.5),
        ("NVIDIA RTX A6000", 86, 84, 1800, 154.8),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 120, 188, 2617, 503.8),
    ],
)
def test_only_a_geforce_has_half_the_rate_with_32_bit_sums(name, capability, sms, mhz, teraflops):
    major, minor = divmod(capability, 10)
    gpu = SimpleNamespace(
        name=name, major=major, minor=minor, multi_processor_count=sms, clock_rate=mhz * 1000
    )
    assert devices.facts_from_properties(gpu).tensor_flops == pytest.approx(teraflops * 1e12, rel=0.01)


@pytest.mark.parametrize(
    ("arch", "l2_mib", "flushed_mib"),
    [
        ("gfx942:sramecc+:xnack-", 4, 512),
        ("gfx950", 4, 512),
        ("gfx1030", 4, 256),
        ("gfx1100", 6, 192),
        ("gfx1201", 8, 128),
        ("gfx1250", 4, 512),
        ("gfx90a", 8, 16),
        ("gfx1103", 2, 4),
        (None, 50, 100),
    ],
)
def test_a_clock_overwrites_twice_the_last_cache(monkeypatch, arch, l2_mib, flushed_mib):
    gpu = SimpleNamespace(name="a GPU", gcnArchName=arch, major=9, minor=0, L2_cache_size=l2_mib * 2**20)
    facts = devices.facts_from_properties(gpu, hip=arch is not None)
    monkeypatch.setattr(devices, "current_facts", lambda index: facts)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: None)
    monkeypatch.setattr(
        Gpu, "allocate", lambda gpu, size: torch.empty(size, dtype=torch.uint8, device="meta")
    )
    with Gpu(0).clock(take_turn=False) as clock:
        assert clock._buffer.nbytes == flushed_mib * 2**20


@pytest.mark.parametrize(("capability", "columns"), [(100, 512), (107, 576)])
def test_tensor_memory_is_as_large_as_the_targets(driver, capability, columns):
    driver.target = Target("cuda", capability)
    driver._require_room(SimpleNamespace(shared=0, tensor_memory=columns))
    with pytest.raises(ConfigFailure, match="tensor memory"):
        driver._require_room(SimpleNamespace(shared=0, tensor_memory=columns + 1))


@pytest.mark.parametrize("target", [Target("cuda", 87), Target("cuda", 130), Target("hip", "gfx999", 64)])
def test_a_target_outside_the_table_gets_typical_facts(target):
    facts = devices.facts_for(target)
    assert facts.target == target
    assert 0 < facts.shared_per_block <= facts.shared_per_sm


def test_the_devices_own_figures_win_over_the_table():
    facts = devices.facts_from_properties(H100)
    assert (facts.name, facts.sm_count, facts.clock) == ("NVIDIA H100 PCIe", 114, 1.755e9)
    assert facts.bandwidth == pytest.approx(2039e9, rel=0.001)
    assert facts.tensor_flops == pytest.approx(114 * 4096 * 1.755e9)


def test_the_table_fills_in_what_torch_omits():
    facts = devices.facts_from_properties(SimpleNamespace(name="NVIDIA L4", major=8, minor=9))
    assert (facts.sm_count, facts.bandwidth) == (58, 300e9)
    amd = SimpleNamespace(name="AMD Instinct MI300X", gcnArchName="gfx942:sramecc+:xnack-")
    assert devices.facts_from_properties(amd, hip=True).target == Target("hip", "gfx942", 64)


def test_a_summary_scales_the_typical_device():
    half = devices.facts_from_summary(90, 66)
    assert (half.sm_count, half.tensor_flops) == (66, devices.DEFAULT_FACTS.tensor_flops / 2)


def test_without_a_gpu_the_default_stands_in(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.current_facts(3).name == "H100"


@pytest.mark.gpu
def test_the_gpu_is_read():
    facts, properties = devices.current_facts(), torch.cuda.get_device_properties(0)
    assert (facts.name, facts.sm_count) == (properties.name, properties.multi_processor_count)
    assert 1e11 < facts.bandwidth < 2e13
