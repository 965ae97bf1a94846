"""Trainers turn the cycle collector off, so no search may leave the caller's tensors in a cycle."""

import pytest

PROGRAM = """
    import contextlib, gc, sys, weakref
    import torch, triton, triton.language as tl, cachetune

    @triton.jit
    def checked(BLOCK: tl.constexpr):
        tl.static_assert(BLOCK != 32)
        return tl.arange(0, BLOCK)

    @triton.jit
    def bump(x, table, BLOCK: tl.constexpr, LOADED: tl.constexpr = False):
        if LOADED:
            x = tl.load(table).to(tl.pointer_type(tl.float32))
        tl.store(x + checked(BLOCK), tl.load(x + checked(BLOCK)) + 1)

    def blocks(*sizes, **options):
        return [triton.Config({"BLOCK": size}, **options) for size in sizes]

    def refuse(values):
        raise KeyError("a hook's own error")

    def wide(values):
        return (1, 2**17 if values["BLOCK"] == 8 else 1)

    searches = {
        "first": dict(configs=blocks(16, 64)),
        "front end": dict(configs=blocks(16, 32, 48, 64)),
        "option": dict(configs=blocks(16, 64) + blocks(16, num_warps=3)),
        "resources": dict(configs=blocks(16, 64) + blocks(16, num_warps=64)),
        "grid": dict(configs=blocks(8, 16, 64)),
        "hooks": dict(configs=blocks(16, 32, 64), post_hook=lambda values, exception: None),
        "verify": dict(configs=blocks(4, 16, 64), verify=True),
        "strategy": dict(configs=blocks(4, 16, 32, 64), search="model_guided"),
        "all fail": dict(configs=blocks(32, 48)),
        "hook fails": dict(configs=blocks(16, 64), pre_hook=refuse),
        "loaded": dict(configs=[triton.Config({"BLOCK": size, "LOADED": True}) for size in (16, 64)]),
    }

    def is_freed(name):
        global x  # Triton's front end takes a copy of the kernel's globals
        x = torch.zeros(64, device="cuda" if torch.cuda.is_available() else "cpu")
        storage = weakref.ref(x.untyped_storage())
        tuner = cachetune.autotune(key=[], **searches[name])(bump)
        with cachetune.configure(dir=name), contextlib.suppress(cachetune.NoViableConfigError, KeyError):
            tuner[wide](x, torch.tensor([x.data_ptr()], device=x.device))
        del x
        return storage() is None

    if sys.argv[1] == "driver":
        from tests.doubles.driver import DriverGpu
        DriverGpu().plug_in()
    gc.disable()
    print([name for name in searches if not is_freed(name)])
"""


@pytest.mark.parametrize("backend", ["default", "driver"])
def test_the_callers_tensors_are_freed_without_the_cycle_collector(script, device, backend):
    if backend == "driver" and device == "cuda":
        pytest.skip("the default is the real driver")
    assert script(PROGRAM, backend).stdout == "[]\n"
