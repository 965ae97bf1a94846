"""What the `strict` and `sealed` modes do when the store lacks a variant's binary."""

from cachetune._triton.kernel import Variant
from cachetune.core import Binary, Key, Settings
from cachetune.core.errors import CacheMissError
from cachetune.store import open_store


def refuse_own_compiler(variant: Variant, settings: Settings) -> None:
    """Before a compile by `triton.compile`, whose binaries are never stored. Raises `CacheMissError`."""
    if settings.mode == "sealed":
        raise CacheMissError(
            f"sealed mode: {variant.kernel.name} would have to be compiled, as no stored binary serves under "
            "Proton's instrumentation, a stage hook, TRITON_ALWAYS_COMPILE, TRITON_KERNEL_DUMP, "
            "TRITON_KERNEL_OVERRIDE, USE_IR_LOC or a Triton that is newer than this cachetune knows"
        )


def stored_instead(
    variant: Variant, key: Key, config: str, settings: Settings
) -> tuple[Variant, Binary] | None:
    """Another variant that serves the same calls, with its binary, or `None` if this one is to be compiled.

    Raises `CacheMissError`.
    """
    if settings.mode not in ("strict", "sealed") or (variant.kernel.plain and settings.mode == "strict"):
        return None
    store = open_store(settings)
    reason = store.explain_miss(key)
    store.note_miss(key, reason)
    raise CacheMissError(f"{settings.mode} mode: {key.kernel} has no stored binary for {config}: {reason}")
