"""The Inductor benchmark measures other kernels than those that the lists were designed on."""

import pytest

from benchmarks.inductor_kernels import positions


def test_the_first_sample_is_evenly_spaced():
    assert positions(100, 4, 0) == [12, 37, 62, 87]


@pytest.mark.parametrize(("total", "shared"), [(200, 0), (20, 0), (16, 4), (10, 10), (7, 7), (0, 0)])
def test_samples_overlap_only_where_kernels_run_out(total, shared):
    first, second = (set(positions(total, 10, sample)) for sample in (0, 1))
    assert len(first) == len(second) == min(total, 10)
    assert len(first & second) == shared
