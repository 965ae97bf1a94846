"""Workers start in processes whose descriptors and signals are not the usual ones."""

import resource

import pytest

COMPILE = """
    import os, resource, signal, sys
    {oddity}
    import cachetune
    from cachetune._triton import stages
    from tests import kernels
    stages.run = None  # so that only a worker can compile
    meta = dict(signature=dict(enumerate(["*i32", "i32"])))
    cachetune.cached_autotune(kernels.blocks(1, 2), meta)(kernels.mark).precompile(90)
    assert cachetune.stats().compiles == 2
"""
MANY_FILES = (
    "resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048)); [os.open(os.devnull, 0) for _ in range(1100)]"
)
SIGNALS = "signal.signal(signal.SIGCHLD, signal.SIG_IGN); signal.pthread_sigmask(0, signal.valid_signals())"


@pytest.mark.parametrize(
    "oddity", [MANY_FILES, SIGNALS, "os.closerange(0, 3)"], ids=["many files", "signals", "no streams"]
)
def test_workers_compile(script, oddity):
    if oddity == MANY_FILES and resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 2048:
        pytest.skip("this machine allows too few open files")
    done = script(COMPILE.format(oddity=oddity), CACHETUNE_JOBS="1")
    assert "Traceback" not in done.stderr and "cannot start" not in done.stderr
