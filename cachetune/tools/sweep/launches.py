"""Takes over the plain kernels for as long as a sweep lasts, and sees each of their launches."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from cachetune._triton.autotuner import JITFunction
from cachetune._triton.describer import PLAIN
from cachetune._triton.kernel import Kernel
from cachetune._triton.loaded import StoredKernel
from cachetune.compiler import builds
from cachetune.core import Binary, digest_of, settings
from cachetune.core.patching import Method, wrapped
from cachetune.decorators import install
from cachetune.decorators.jit import CachingJITFunction, plain_of
from cachetune.runtime import arguments
from cachetune.runtime.impatience import Impatience

Around = Callable[[Callable[[], Any]], Any]


class Launch(NamedTuple):
    kernel: Kernel
    layouts: tuple[list[str], list[list[int]]]
    """Its tensors' dtypes and shapes."""
    scalars: list[str]
    binary: Binary | None


def kernels_of(launches: Sequence[Launch]) -> dict[str, str]:
    return {each.kernel.qualified_name: each.kernel.fingerprint.digest for each in launches}


def shapes_of(launches: Sequence[Launch]) -> str:
    return digest_of(
        [(each.layouts, each.scalars, each.binary and each.binary.key.digest) for each in launches]
    )[:8]


class Watch:
    def __init__(self) -> None:
        self.impatience = Impatience()
        self._noted: list[Launch] | None = None
        self._around: Around | None = None

    def _run(self, previous: Method, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            compiled = previous(function, *args, **kwargs)
        else:
            compiled = self._around(functools.partial(previous, function, *args, **kwargs))
        if self._noted is not None:
            given = (*args, *kwargs.values())
            layouts = (
                [str(tensor.dtype) for tensor in arguments.tensors_in(given)],
                arguments.shapes_in(given),
            )
            scalars = [repr(value) for value in given if type(value) in PLAIN]
            binary = compiled.binary if isinstance(compiled, StoredKernel) else None
            self._noted.append(Launch(plain_of(function).kernel, layouts, scalars, binary))
        return compiled

    @contextlib.contextmanager
    def noting(self) -> Iterator[list[Launch]]:
        self._noted = []
        try:
            yield self._noted
        finally:
            self._noted = None

    @contextlib.contextmanager
    def around_each(self, around: Around) -> Iterator[None]:
        """`around(launch)` has to call `launch` once, and give its result."""
        self._around = around
        try:
            yield
        finally:
            self._around = None


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    """A sweep compiles and times in any mode. Backward passes stay in its thread, where it can end them."""
    watch = Watch()
    with contextlib.ExitStack() as stack:
        stack.enter_context(settings.configure(mode="tune", jit=True))
        stack.enter_context(install.for_a_while())
        for owner in (JITFunction, CachingJITFunction):
            stack.enter_context(wrapped(owner, "run", watch._run))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.callback(lambda: builds.cancel(watch.impatience.under_way()))
        yield watch
