"""Makes a kernel's dispatcher: in C where it can be, else in Python."""

from collections.abc import Collection

from cachetune._triton.kernel import Parameter
from cachetune.runtime.binder import Binder
from cachetune.runtime.dispatch import native
from cachetune.runtime.dispatch.in_python import PythonDispatcher
from cachetune.runtime.dispatch.routes import Dispatcher, OnMiss
from cachetune.runtime.dispatch.values import ALIGNMENT, ONE, RUNTIME, VALUE

_MAX_PARAMETERS = 192
"""Mirrored in dispatch.h."""


def _role(parameter: Parameter, by_value: bool, always_specialized: bool) -> int:
    if parameter.constexpr:
        return VALUE
    role = RUNTIME
    if by_value:
        role |= VALUE
    if always_specialized or parameter.specialized:
        role |= ONE
    if always_specialized or parameter.aligned:
        role |= ALIGNMENT
    return role


def make_dispatcher(binder: Binder, on_miss: OnMiss, by_value: Collection[str], owner: object) -> Dispatcher:
    """Calls share a route if they agree in Triton's specialization, constexprs, options and `by_value`.

    Unless the kernel is plain or `owner` is `None`, each route that is taken sets its `best_config`.
    """
    kernel, has_meta = binder.kernel, binder.promised is not None
    exact = {*by_value, *(binder.promised or ())}
    roles = {name: _role(parameter, name in exact, has_meta) for name, parameter in kernel.parameters.items()}
    obstacle = native.obstacle()
    if obstacle is None and len(roles) > _MAX_PARAMETERS:
        obstacle = f"it has {len(roles)} parameters, and C takes {_MAX_PARAMETERS}"
    if obstacle is not None:
        return PythonDispatcher(on_miss, owner, kernel.plain, roles, binder.positional(), obstacle)
    names = tuple(roles)
    order = bytes(map(names.index, binder.positional()))
    defaults = dict(binder.defaults)
    return native.extension.Dispatcher(
        on_miss, owner, kernel.plain, names, bytes(roles.values()), order, defaults
    )
