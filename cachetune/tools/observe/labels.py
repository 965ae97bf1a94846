"""The label under which a dump files a launch."""

import contextlib
import contextvars
from collections.abc import Iterable, Iterator
from typing import Any

_own: contextvars.ContextVar[str | None] = contextvars.ContextVar("cachetune_shape", default=None)
_open: list[str] = []
"""The labels of all threads. One without its own, such as autograd's, takes the latest."""


@contextlib.contextmanager
def shape_label(text: str) -> Iterator[None]:
    """File the block's launches under `text` in IR dumps. The innermost label counts."""
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, not {text!r}")
    if not text:
        raise ValueError("text must not be empty")
    outer = _own.get()
    _own.set(text)
    _open.append(text)
    try:
        yield
    finally:
        _open.remove(text)
        _own.set(outer)  # a token would not do: a fixture's block may end in another context


def _shapes(values: Iterable[Any]) -> Iterator[str]:
    for value in values:
        if isinstance(value, tuple):
            yield from _shapes(value)
        elif not isinstance(value, type) and (hasattr(value, "data_ptr") or hasattr(value, "block_shape")):
            shape = getattr(value, "shape", None) or getattr(getattr(value, "base", None), "shape", None)
            if shape:
                yield "x".join(map(str, shape))


def label_for(values: Iterable[Any]) -> str:
    """The label in force, else the distinct shapes of the tensors among a launch's arguments."""
    given = _own.get() or next(iter(_open[-1:]), None)
    return given or "_".join(dict.fromkeys(_shapes(values))) or "scalars"
