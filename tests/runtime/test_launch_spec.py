import copy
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


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda metadata: metadata.update(shared=256 * 1024), "228 KiB of shared memory"),
        (lambda metadata: metadata.update(profile_scratch_size=64), "a profiler's scratch memory"),
        (lambda metadata: metadata["tensordesc_meta"][1].update(fp4_padded=True), "padded fp4"),
        (lambda metadata: metadata["tensordesc_meta"][1].update(is_im2col=True), "im2col"),
    ],
)
def test_what_only_triton_can_launch(change, words):
    made = variant(kernels.double_tiles, TILES, TILES, 16)
    binary = builds.submit(made, "config", settings.current()).binary()
    usual = LaunchSpec.of(binary, made)
    assert usual.c_layout is not None and usual.obstacle is None
    metadata = copy.deepcopy(dict(binary.metadata))
    change(metadata)
    spec = LaunchSpec.of(dataclasses.replace(binary, metadata=metadata), made)
    assert spec.c_layout is None and words in spec.obstacle


def test_a_type_that_c_cannot_pass_is_named():
    spec = LaunchSpec("kernel", {"pair": ("i32", "fp8e5")}, ("pair",), 128, 0)
    assert spec.c_layout is None and "type fp8e5" in spec.obstacle
