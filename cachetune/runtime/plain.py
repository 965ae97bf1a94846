"""Launches a kernel that has no tuner, with the constexprs and options that each call gives."""

import dataclasses
from typing import Any

from cachetune._torch import hide_from_dynamo
from cachetune._triton import autotuner
from cachetune._triton.kernel import Kernel
from cachetune.core import CachetuneError, ConfigFailure, events
from cachetune.core.errors import CompileVetoed
from cachetune.runtime.call import Call
from cachetune.runtime.dispatch.dispatcher import Reply
from cachetune.runtime.launcher import Launcher, Pick

AS_CALLED = Pick("as called", autotuner.Config({}, num_warps=None, num_stages=None, num_ctas=None), False)


@dataclasses.dataclass(frozen=True)
class PlainPick(Pick):
    """Tells a recording whose call it is."""

    plain: "Plain"


@dataclasses.dataclass(frozen=True)
class WarmedUp(events.LaunchEvent):
    call: Call
    pick: PlainPick


class Plain:
    """Call `launcher.dispatcher` to launch. It comes here only with calls that it has no route for."""

    def __init__(self, function: Any) -> None:
        self.kernel = Kernel(function, plain=True)
        self.launcher = Launcher(self.kernel, on_miss=self._on_miss, owner=function)
        self._pick = PlainPick(AS_CALLED.name, AS_CALLED.config, False, self)

    @hide_from_dynamo
    def _on_miss(self, args: tuple[Any, ...], kwargs: dict[str, Any], grid: object) -> Reply:
        launcher = self.launcher
        loaded = launcher.loaded()
        call = launcher.binder.bind(args, kwargs, grid)
        backend = launcher.backend_for(call)
        try:
            if call.warmup:
                events.emit(WarmedUp(call, self._pick))
                resolved = launcher.binder.resolve(call, AS_CALLED.config)
                return launcher.program(AS_CALLED.name, resolved, backend).compiled, None
            launch = launcher.launch(call, self._pick, backend)
        except ConfigFailure as error:
            raise CachetuneError(f"{self.kernel.name} cannot run: {error}") from None
        except CompileVetoed:
            return None, None
        return launch.program.compiled, launcher.route(launch, loaded)
