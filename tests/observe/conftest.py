import pytest


@pytest.fixture
def stub(monkeypatch, tmp_path):
    """A `StubDriver` for Triton, with an empty Triton cache."""
    import triton

    from tests.observe.stub_driver import StubDriver

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver := StubDriver())
    return driver


@pytest.fixture
def add_kernel():
    from tests.observe.kernels import make_add

    return make_add()
