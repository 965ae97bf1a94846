"""Runs a program on fake tensors, which have shapes and devices but no data, so that nothing is launched."""

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor as FakeTensor,
    FakeTensorMode,
)
from torch.utils._pytree import tree_map_only

NEEDS_DATA = (DataDependentOutputException, DynamicOutputShapeException)
"""What an operation raises if its result, or the shape of that, depends on values."""

_ALIGNMENT = 512
"""Of all that torch allocates on a GPU."""


class NoAddress(TypeError):
    """Code has tried to use a fake tensor's address."""


@dataclasses.dataclass(frozen=True)
class Address:
    """A fake tensor's `data_ptr()`. It shows its alignment, but is no number for native code to follow."""

    storage: int
    offset: int

    def __mod__(self, divisor: int) -> int:
        return self.offset % divisor if _ALIGNMENT % divisor == 0 else self.__index__()

    def __and__(self, mask: int) -> int:
        return self.offset & mask if 0 <= mask < _ALIGNMENT else self.__index__()

    def __index__(self) -> int:
        raise NoAddress("it needs the address of a tensor")


def _is_importing(outermost: Any) -> bool:
    frame: Any = sys._getframe()
    while frame is not None and frame is not outermost:
        if frame.f_code.co_name == "_find_and_load":
            return True
        frame = frame.f_back
    return False


class _Mode(FakeTensorMode):
    outermost_frame: Any = None

    def _faked(self, kinds: tuple[type, ...], values: Any) -> Any:
        """`kinds` are the subclasses that dispatch for themselves, and will come back with their parts."""
        return tree_map_only(
            torch.Tensor, lambda each: each if isinstance(each, kinds) else self.from_tensor(each), values
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Real scalars can be read, such as an optimizer's step count. What an import makes is real."""
        # For `.data`, torch 2.11 lists the tensor's class even if that leaves dispatch to torch.
        types = tuple(
            kind for kind in types if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        )
        reads_scalar = func is torch.ops.aten._local_scalar_dense.default
        if not types and (reads_scalar or _is_importing(self.outermost_frame)):
            return func(*args, **(kwargs or {}))
        # Given real tensors alone, torch would do `mul_` and its like for real.
        if self.allow_non_fake_inputs and func not in self.lift_fns:
            args, kwargs = self._faked(types, (args, kwargs))
        return super().__torch_dispatch__(func, types, args, kwargs or {})


class Fakes:
    """While it is `active`, operations of this thread read real tensors' shapes alone, and write to none."""

    def __init__(self) -> None:
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            self._mode = _Mode(allow_non_fake_inputs=True, allow_fallback_kernels=False)
        self._thread = threading.get_ident()
        self._gives_numbers = False

    def of(self, values: Any) -> Any:
        """With a fake one in place of each tensor, in lists, tuples and dicts too."""
        return tree_map_only(torch.Tensor, self._mode.from_tensor, values)

    def _address(self, tensor: FakeTensor) -> int | Address:
        if tensor.fake_mode is not self._mode:
            return int(torch.Tensor.data_ptr(tensor))
        offset = tensor.storage_offset() * tensor.element_size()
        return (
            _ALIGNMENT + offset if self._gives_numbers else Address(tensor.untyped_storage()._cdata, offset)
        )

    @contextlib.contextmanager
    def numbered(self) -> Iterator[None]:
        """For Triton's binder: within it an address is a number with the right alignment."""
        before, self._gives_numbers = self._gives_numbers, True
        try:
            yield
        finally:
            self._gives_numbers = before

    def _keep_graphs(self, stack: contextlib.ExitStack) -> None:
        """A backward pass may lead into a graph that the program built before, and would free its tensors."""
        run_backward = torch.autograd._engine_run_backward

        def keeping(outputs: Any, gradients: Any, keep_graph: bool, *args: Any, **kwargs: Any) -> Any:
            keep_graph = keep_graph or threading.get_ident() == self._thread
            return run_backward(outputs, gradients, keep_graph, *args, **kwargs)

        torch.autograd._engine_run_backward = keeping
        stack.callback(setattr, torch.autograd, "_engine_run_backward", run_backward)

    def _keep_data(self, stack: contextlib.ExitStack) -> None:
        """`tensor.data = other` passes by the dispatcher. Unless both are fake, it is left out."""
        data = torch._C.TensorBase.data

        def assign(tensor: torch.Tensor, other: torch.Tensor) -> None:
            is_ours = threading.get_ident() == self._thread and not _is_importing(self._mode.outermost_frame)
            if not is_ours or (is_fake(tensor) and is_fake(other)):
                data.__set__(tensor, other)

        torch.Tensor.data = property(data.__get__, assign)
        stack.callback(delattr, torch.Tensor, "data")

    def activate(self, stack: contextlib.ExitStack) -> None:
        """Until `stack` closes. Backward passes run in this thread, and compiled functions run eagerly."""
        self._mode.outermost_frame = sys._getframe(1)
        stack.callback(self._retire)
        FakeTensor.data_ptr = lambda tensor: self._address(tensor)
        stack.callback(delattr, FakeTensor, "data_ptr")
        self._keep_graphs(stack)
        self._keep_data(stack)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(self._mode)

    def _retire(self) -> None:
        """A fake tensor that is left over then raises when it meets a real one."""
        self._mode.allow_non_fake_inputs = False
        self._mode.outermost_frame = None
        torch.clear_autocast_cache()


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, FakeTensor)


def keep_version(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    """On exit, autograd forgets the writes to the tensor that it has counted since this was called."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)
