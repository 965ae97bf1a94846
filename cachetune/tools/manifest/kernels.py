"""Describes a kernel for a manifest, and finds it again as it was then.

Libraries set constexpr globals and `@triton.jit` arguments by the GPU that they see at import. So
these are recorded, and put in place where they differ. The fingerprint then shows whether that was all.
Where the kernel's files have been edited since, a difference is taken for a change.
"""

import contextlib
import copy
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cachetune._triton import manifest_values, toolchain
from cachetune._triton.autotuner import Autotuner
from cachetune._triton.fingerprint import describe, is_jitted
from cachetune._triton.kernel import Kernel, is_supported
from cachetune.core import log
from cachetune.decorators.autotune import tuner_of
from cachetune.decorators.cached_autotune import CachingAutotuner
from cachetune.runtime.binder import Binder
from cachetune.runtime.plain import Plain
from cachetune.tools.manifest import references, tensors, values
from cachetune.tools.manifest.digests import Digests, digests_for
from cachetune.tools.manifest.manifest import Unusable
from cachetune.tuning.tuner import Tuner


def layers(value: Any) -> Iterator[Any]:
    """A kernel's decorators from the outside in, then its Python function. No code of `value` runs."""
    for _ in range(16):
        yield value
        try:
            value = object.__getattribute__(value, "__dict__")["fn"]
        except (AttributeError, KeyError, TypeError):
            return


def tuner_in(value: Any) -> Tuner | None:
    for layer in layers(value):
        if isinstance(layer, CachingAutotuner):
            return layer._tuner
        if isinstance(layer, Autotuner):
            return tuner_of(layer)
    return None


def jitted_in(value: Any) -> Any:
    """The jitted function below a kernel's decorators, or `None`."""
    return next(filter(is_jitted, layers(value)), None)


def _locate(caller: Tuner | Plain) -> references.Reference:
    """The tuner, or else its bare function, which is enough to compile unless there is a `meta`."""
    function = caller.kernel.function

    def wraps(value: Any, wanted: object) -> bool:
        return any(layer is wanted for layer in layers(value))

    tests: list[Callable[[Any], bool]] = []
    if isinstance(caller, Plain):
        tests.append(lambda value: wraps(value, function) and jitted_in(value) is not None)
    else:
        tests.append(lambda value: wraps(value, caller.policy.owner))
        if caller.launcher.binder.promised is None:
            tests.append(lambda value: wraps(value, function) and is_supported(value))
    for matches in tests:
        if found := references.locate(function.__globals__, matches, function.__qualname__):
            return found
    raise Unusable("no module or script file has it as a top-level name")


def _toolchain() -> str:
    return f"{toolchain.toolchain()} {toolchain.environment()}".strip()


def describe_kernel(caller: Tuner | Plain, digests: Digests) -> dict[str, Any]:
    """Raises `Unusable`."""
    kernel, read = caller.kernel, {}
    for label, namespace, name in digests.globals():
        if name in namespace and not inspect.ismodule(namespace[name]):
            with contextlib.suppress(Unusable):
                read[label] = values.encode(namespace[name], tensors.outline)
    return {
        **_locate(caller),
        **digests.marks,
        "source": digests.fingerprint().digest,
        "functions": digests.functions(),
        "files": digests.files(),
        "config_list": "" if isinstance(caller, Plain) else digests.config_list(caller),
        "globals": read,
        "jit": manifest_values.jit_flags(kernel),
        "toolchain": _toolchain(),
    }


def _changed(what: str) -> Unusable:
    return Unusable(f"has changed since it was recorded: {what} differs; record a new manifest")


def imported(fields: Mapping[str, Any], decoder: values.Decoder) -> Any:
    if not all(isinstance(fields.get(name), str) for name in ("module", "attribute")):
        raise Unusable("its kernel needs 'module' and 'attribute'")
    return decoder.resolve(fields)


class Recorded:
    """A recorded kernel, imported here. Raises `Unusable`."""

    def __init__(self, fields: Mapping[str, Any], decoder: values.Decoder, *, plain: bool) -> None:
        self._fields, self._decoder = fields, decoder
        found = imported(fields, decoder)
        found = jitted_in(found) if plain else found
        self.tuner = tuner_in(found)
        if self.tuner is None and not is_supported(found):
            raise Unusable(f"{fields['attribute']} is not a Triton kernel here")
        self.kernel = Kernel(found, plain=plain) if self.tuner is None else self.tuner.kernel
        self._digests = digests_for(fields)(self.kernel)
        files = self._digests.files()
        self._edited = any(fields["files"].get(name, ours) != ours for name, ours in files.items())
        if manifest_values.jit_flags(self.kernel) != fields["jit"] and self.kernel.compilable:
            self._refuse_if_edited("an argument of triton.jit")
            self.kernel = manifest_values.with_jit_flags(self.kernel, fields["jit"])
        self.binder = Binder(self.kernel) if self.tuner is None else copy.copy(self.tuner.launcher.binder)
        """Make variants with it within `restored()`."""
        self.binder.kernel = self.kernel

    def _refuse_if_edited(self, what: str) -> None:
        if self._edited:
            raise _changed(what)

    def check_configs(self) -> None:
        """Refuses a list that was edited, since the recorded configs would then not be the ones that run."""
        if (
            self._edited
            and self.tuner
            and self._digests.config_list(self.tuner) != self._fields["config_list"]
        ):
            raise _changed("its list of configs")

    def _restore_globals(self, undo: contextlib.ExitStack) -> list[str]:
        recorded, changed = self._fields["globals"], []
        seen: set[str] = set()
        # A callee that is put back may read globals that the one it replaces did not.
        while fresh := [found for found in self._digests.globals() if found[0] in recorded.keys() - seen]:
            for label, namespace, name in fresh:
                seen.add(label)
                with contextlib.suppress(Unusable, KeyError):
                    value = self._decoder.named({label: recorded[label]})[label]
                    if describe(value) != describe(namespace[name]):
                        undo.callback(namespace.__setitem__, name, namespace[name])
                        namespace[name] = value
                        changed.append(f"{label}={describe(value)}")
        return changed

    def _difference(self) -> str:
        ours = self._digests.functions()
        names = [name for name, digest in self._fields["functions"].items() if ours.get(name) != digest]
        return f"the source of {', '.join(names)}" if names else "a default, a closure's value or a global"

    @contextlib.contextmanager
    def restored(self) -> Iterator[list[str]]:
        """Within the block the kernel has its recorded fingerprint. Gives the globals that this took."""
        with contextlib.ExitStack() as undo:
            wanted = self._fields["source"]
            changed = [] if self._digests.fingerprint().digest == wanted else self._restore_globals(undo)
            if self._digests.fingerprint().digest != wanted:
                raise _changed(self._difference())
            if changed:
                self._refuse_if_edited(changed[0].partition("=")[0])
            yield changed

    def note_differences(self, changed: list[str]) -> None:
        """Say, once each, how this machine differs from the one that recorded."""
        for setting in changed:
            message = f"compiling with the recorded {setting}, which differs here"
            log.once(message, log.printable(message), logging.INFO)
        theirs, ours = self._fields["toolchain"], _toolchain()
        if theirs != ours:
            message = f"recorded with [{theirs}], but these binaries serve only machines with [{ours}]"
            log.once(message, log.printable(message))
