"""`jit`: Triton's decorator on cachetune's launcher and store."""

from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune.core import settings
from cachetune.runtime.plain import Plain

_ATTACHED = "_cachetune"


@hide_from_dynamo
def plain_of(function: Any) -> Plain:
    """What launches a jitted function that is called without a tuner."""
    plain: Plain | None = function.__dict__.get(_ATTACHED)
    if plain is None or plain.kernel.jit is not function:
        plain = function.__dict__[_ATTACHED] = Plain(function)
    return plain


@hide_from_dynamo
def taken_over(function: Any) -> Plain | None:
    """For `install()`: `None` if the function is left to Triton."""
    return plain_of(function) if settings.current().jit else None
