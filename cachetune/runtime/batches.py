"""Compiles several configs of one call at once: from configs to variants to builds."""

import dataclasses
from collections.abc import Callable, Mapping

from cachetune._triton.failures import no_viable_config
from cachetune._triton.kernel import Variant
from cachetune.compiler import builds
from cachetune.compiler.builds import Build
from cachetune.compiler.schedule import Priority
from cachetune.core import ConfigFailure, Failure, Settings, Target, costs
from cachetune.core.errors import CompileVetoed
from cachetune.runtime.binder import Binder
from cachetune.runtime.call import Call, Resolved
from cachetune.runtime.configs import Config


@dataclasses.dataclass(frozen=True)
class Batch:
    binder: Binder
    call: Call
    target: Target
    settings: Settings
    submit: Callable[[Variant, str, Settings, Priority], Build] = builds.submit

    def variant(self, config: Config) -> Variant:
        """Raises `ConfigFailure`."""
        return self.binder.variant(self.target, self.binder.preview(self.call, config))

    def start(
        self,
        configs: Mapping[str, Config],
        priority: Priority = Priority.NORMAL,
        urgent: str | None = None,
        admit: Callable[[str, Resolved], None] = lambda name, resolved: None,
    ) -> dict[str, Build | Failure]:
        """Submit the `urgent` config, then the slowest first, so that no long compile is left to the end.

        `admit` sees what each config makes of the call, and can refuse it with `ConfigFailure`.
        """
        order = sorted(configs, key=lambda name: -costs.config_cost(configs[name].all_kwargs()))
        order.sort(key=lambda name: name != urgent)
        started: dict[str, Build | Failure] = {}
        vetoed = False
        try:
            for name in order:
                own_priority = Priority.URGENT if name == urgent else priority
                try:
                    resolved = self.binder.preview(self.call, configs[name])
                    admit(name, resolved)
                    variant = self.binder.variant(self.target, resolved)
                    started[name] = self.submit(variant, name, self.settings, own_priority)
                except ConfigFailure as error:
                    started[name] = error.failure
                except CompileVetoed:  # the hook is still shown the others
                    vetoed = True
        except (KeyboardInterrupt, SystemExit):
            builds.abandon(started.values())
            raise
        if vetoed:
            builds.abandon(started.values())
            raise CompileVetoed
        return started

    def build(self, configs: Mapping[str, Config]) -> dict[str, Build]:
        """Finished builds of the configs that compile, in order. Raises `NoViableConfigError` if none."""
        started = self.start(configs)
        built: dict[str, Build] = {}
        failures: dict[str, Failure] = {}
        for name in configs:
            build = started[name]
            try:
                if isinstance(build, Failure):
                    raise ConfigFailure.of(build)
                build.binary()
                built[name] = build
            except ConfigFailure as error:
                failures[name] = error.failure
            except KeyboardInterrupt:
                builds.abandon(started.values())
                raise
        if not built:
            raise no_viable_config(self.binder.kernel.name, failures)
        return built
