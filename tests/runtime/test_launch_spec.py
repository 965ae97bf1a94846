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
    assert spec.c_layout == b"P-f"
    assert pickle.loads(pickle.dumps(spec)) == spec


@pytest.mark.parametrize("change", [{"unusual": True}, {"shared": 256 * 1024}])
def test_what_only_triton_can_launch(change):
    spec = spec_of(variant(kernels.double_tiles, TILES, TILES, 16))
    assert spec.c_layout is not None and dataclasses.replace(spec, **change).c_layout is None
