import pytest


@pytest.fixture
def stub(monkeypatch, tmp_path):
    """A `StubDriver` for Triton, with an empty Triton cache."""
    import triton

    from tests.tools.observe.stub_driver import StubDriver

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver := StubDriver())
    kernels, create = [], triton.compiler.CompiledKernel.__init__
    monkeypatch.setattr(
        triton.compiler.CompiledKernel, "__init__", lambda *args: kernels.append(args[0]) or create(*args)
    )
    yield driver
    for kernel in kernels:  # otherwise Triton 3.8 and later would ask the real driver to unload them
        kernel.module = None


@pytest.fixture(params=["triton", "cachetune"])
def launched_by(request, stub, monkeypatch):
    """Runs the test with plain kernels that Triton launches, and again with ones that cachetune does."""
    import cachetune

    if request.param == "cachetune":
        request.getfixturevalue("driver")
        monkeypatch.setattr("triton.jit", cachetune.jit)


@pytest.fixture
def add_kernel():
    from tests.tools.observe.kernels import make_add

    return make_add()
