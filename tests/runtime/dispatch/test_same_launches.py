"""Triton's real launcher and cachetune's give the driver the same bytes."""

from tests.runtime.dispatch import same_launches

_HIDE = 'import sys; sys.modules["cachetune.runtime.dispatch._dispatch"] = None\n'
_RUN = "from tests.runtime.dispatch import same_launches; same_launches.main({})"


def test_every_kind_of_call_with_and_without_the_extension(script):
    for start in ("", _HIDE):
        assert int(script(start + _RUN.format(90), CUDA_VISIBLE_DEVICES="").stdout) == len(
            same_launches.CALLS
        )


def test_descriptors_on_a_gpu_without_tensor_maps(script):
    assert int(script(_RUN.format(80), CUDA_VISIBLE_DEVICES="").stdout) == len(same_launches.WITHOUT_MAPS)
