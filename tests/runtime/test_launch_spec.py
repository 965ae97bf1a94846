import dataclasses
import pickle

import pytest

from cachetune.compiler import builds
from cachetune.core import settings
from cachetune.runtime.launch_spec import LaunchSpec
from tests import kernels
from tests._triton.test_compiles import F32, TILES, variant


def spec_of(made):
    return LaunchSpec.of(builds.submit(made, "config", settings.current()).binary(), made)


def test_it_is_a_plain_record_of_the_binary():
    spec = spec_of(variant(kernels.bump, F32, 1, 0.5, 64, num_warps=2))
    assert (spec.name, spec.threads, spec.runtime_names) == ("bump", 64, ("x", "n", "step"))
    assert spec.c_layout == b"l-f"
    assert pickle.loads(pickle.dumps(spec)) == spec
    assert dataclasses.replace(spec, scratch=128).c_layout is None


@pytest.mark.parametrize("option", [{"launch_pdl": True}, {"launch_cooperative_grid": True}, {"num_ctas": 2}])
def test_launch_options_that_need_triton(option):
    assert spec_of(variant(kernels.bump, F32, 7, 2, 256, **option)).c_layout is None


def test_descriptors_need_triton():
    assert spec_of(variant(kernels.double_tiles, TILES, TILES, 16)).c_layout is None
