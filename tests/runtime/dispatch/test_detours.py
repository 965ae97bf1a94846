"""At `debug` the log says why a kernel's warm launches leave C, once for each kernel and reason."""

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune import _torch
from cachetune._triton import loaded, toolchain
from cachetune.core import events
from cachetune.runtime import launch_spec
from cachetune.runtime.backends import gpu
from cachetune.runtime.dispatch import detours, dispatcher, native
from tests.doubles.driver import library
from tests.runner.kernels import blocks, grid, increment, tuned

X = torch.zeros(64)


class OwnConfig(triton.Config):
    def all_kwargs(self):
        return super().all_kwargs()


@triton.jit
def with_stream(x, stream, BLOCK: tl.constexpr):
    tl.store(x, stream)


@pytest.fixture
def said(driver, caplog, monkeypatch):
    """What the log has on slower launches. Triton's loader and launcher, which need a GPU, do nothing."""
    monkeypatch.setattr(loaded, "load_with_triton", lambda kernel: None)
    monkeypatch.setattr(loaded, "launcher", lambda *args, **kwargs: lambda *launch: None)
    monkeypatch.setattr(gpu, "raw_stream", lambda device: 0)
    cachetune.configure(log="debug")
    return lambda: [message for message in caplog.messages if "are slower" in message]


def one_config(**options):
    return tuned(triton.jit(increment.fn), blocks(32, **options))


def launch(tuner):
    """On two routes."""
    for n in (8, 8, 8, 9, 9, 9):
        tuner[grid](X, n)


@pytest.mark.parametrize("options", [{}, {"pre_hook": lambda values: None}])
def test_nothing_is_said_of_launches_from_c(said, counted, options):
    launch(one_config(**options))
    assert counted.direct_launches > 0 and said() == []


CAUSES = {
    "launch hooks": lambda patch: patch.setattr(triton.knobs.runtime, "launch_exit_hook", lambda told: None),
    "not built": lambda patch: patch.setattr(native, "extension", None),
    "ROCm": lambda patch: patch.setattr(torch.version, "hip", "7.0"),
    "3 parameters": lambda patch: patch.setattr(dispatcher, "_MAX_PARAMETERS", 2),
    "shared memory": lambda patch: patch.setattr(launch_spec, "_MOST_SHARED", -1),
    "TRITON_ALWAYS_COMPILE": lambda patch: patch.setenv("TRITON_ALWAYS_COMPILE", "1"),
    "newer": lambda patch: patch.setattr(toolchain, "NEWEST_KNOWN", (3, 0)),
    "being watched": lambda patch: patch.setattr(events, "launch_listeners", [lambda event: None]),
}


@pytest.mark.parametrize("words", CAUSES)
def test_each_cause_is_named_once(said, counted, monkeypatch, words):
    with monkeypatch.context() as patch:
        CAUSES[words](patch)
        launch(one_config())
    [message] = said()
    assert message.startswith("cachetune: launches of increment are slower") and words in message
    assert counted.direct_launches == 0


def test_a_hook_that_is_added_later_is_named_and_its_warm_launches_say_nothing(said, monkeypatch):
    tuner = one_config()
    launch(tuner)
    tuner.fn.add_pre_run_hook(lambda *args, **kwargs: None)
    launch(tuner)
    assert said() == ["cachetune: launches of increment are slower, because it has pre-run hooks"]
    monkeypatch.setattr(type(tuner._cachetune.launcher), "note_detour", None)
    launch(tuner)


def test_only_debug_shows_it_even_if_that_is_set_later(said, monkeypatch):
    CAUSES["launch hooks"](monkeypatch)
    tuner = one_config()
    with cachetune.configure(log="info"):
        launch(tuner)
    assert said() == []
    launch(tuner)
    assert len(said()) == 1


def test_a_plain_kernel_is_named_too(said, monkeypatch):
    CAUSES["launch hooks"](monkeypatch)
    cachetune.jit(increment.fn)[(1,)](X, 8, BLOCK=32)
    [message] = said()
    assert "increment" in message and "launch hooks" in message


def test_a_config_of_the_users_class(said):
    launch(tuned(configs=[OwnConfig({"BLOCK": 32})]))
    [message] = said()
    assert "its config is of a class" in message


def test_a_parameter_with_the_name_of_a_launch_keyword(said):
    cachetune.autotune(blocks(32, pre_hook=lambda values: None), key=[])(with_stream)[(1,)](X, 2.0)
    [message] = said()
    assert "a parameter named 'stream'" in message


def test_calls_that_keep_missing(said, counted):
    kernel, too_long = cachetune.jit(with_stream.fn), "x" * 5000
    for _ in range(199):
        kernel[(1,)](X, 2.0, too_long)
    assert said() == []
    kernel[(1,)](X, 2.0, too_long)
    [message] = said()
    assert "found no route 200 times" in message


def test_a_torch_that_c_cannot_read(said, monkeypatch):
    monkeypatch.setattr(_torch, "tensor_access", lambda: ((0, 0, 0, 0), _torch.TensorLayout()))
    monkeypatch.setattr(_torch, "stream_access", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    native.connect(library(), lambda index: 0)
    tensors, stream = said()
    assert "each tensor" in tensors and "the stream" in stream


def test_a_name_cannot_steer_the_terminal(said):
    detours.say("a\x1b[2J", "b")
    assert said() == ["cachetune: launches of a\\x1b[2J are slower, because b"]
