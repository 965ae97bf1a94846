"""One candidate's launch on the protected arguments, with the hooks around it."""

import dataclasses
from typing import Any

from cachetune.runner.candidate import Candidate
from cachetune.runner.protection import Protection
from cachetune.runner.rules import Rules
from cachetune.runtime import arguments
from cachetune.runtime.backends.base import Sample
from cachetune.runtime.binder import Binder
from cachetune.runtime.call import Call, Grid, run_pre_run_hooks


@dataclasses.dataclass(eq=False)
class ProtectedSample(Sample):
    binder: Binder
    call: Call
    rules: Rules
    protection: Protection
    candidate: Candidate
    grid: Grid = (0, 0, 0)
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Every parameter, from `before` until the launch."""
    launches: int = 0
    _for_hooks: dict[str, Any] | None = None

    def hook_values(self) -> dict[str, Any]:
        """One dict from `before` to `after`, so that a hook can leave something in it for the next."""
        if self._for_hooks is None:
            self._for_hooks = self.call.with_values(self.protection.values).hook_values(self.candidate.config)
        self.protection.used = True
        return self._for_hooks

    def before(self) -> None:
        self.protection.reset()
        config, call = self.candidate.config, self.call.with_values(self.protection.values)
        for hook in (config.pre_hook, self.rules.pre_hook):
            if hook is not None:
                hook(self.hook_values())
        self.protection.used |= bool(self.rules.zeroed or self.binder.kernel.pre_run_hooks)
        for name in self.rules.zeroed:
            for tensor in arguments.tensors_in(call.given.get(name)):
                tensor.detach().zero_()
        resolved = self.binder.resolve(call, config)
        self.grid, self.values = self.binder.grid(call, resolved), resolved.values
        run_pre_run_hooks(self.binder.kernel, call.positional, resolved)

    def launch(self) -> None:
        program = self.candidate.loaded
        values, self.values = self.values, {}
        self.protection.used = True
        self.launches += 1
        program.announce(values, trial=True)
        program.launch(self.grid, None, values)

    def after(self, error: Exception | None = None) -> None:
        if self.rules.post_hook is not None:
            self.rules.post_hook(self.hook_values(), exception=error)
        self._for_hooks = None
