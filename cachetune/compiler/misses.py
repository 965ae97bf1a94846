"""What the `strict` and `sealed` modes do when the store lacks a variant's binary."""

from collections.abc import Iterable, Mapping

from cachetune._triton import assumptions, frontend, ones
from cachetune._triton.assumptions import Assumption, Fact
from cachetune._triton.kernel import Variant
from cachetune.compiler import differences
from cachetune.core import Binary, ConfigFailure, Key, Settings, log
from cachetune.core.errors import CacheMissError
from cachetune.store import Store, open_store, signatures

Parts = Mapping[str, str]
Dropped = tuple[Assumption, ...]

_OF_THE_CALL = {"signature", "attributes", "constants", "options", "ir"}
"""The parts of a key that can differ between the variants of one kernel in one process."""


def refuse_own_compiler(variant: Variant, settings: Settings) -> None:
    """Before a compile by `triton.compile`, whose binaries are never stored. Raises `CacheMissError`."""
    if settings.mode == "sealed":
        raise CacheMissError(
            f"sealed mode: {variant.kernel.name} would have to be compiled, as no stored binary serves under "
            "Proton's instrumentation, a hooked or patched stage, TRITON_ALWAYS_COMPILE, TRITON_KERNEL_DUMP, "
            "TRITON_KERNEL_OVERRIDE, USE_IR_LOC or a Triton that is newer than this cachetune knows"
        )


def _loss(dropped: Dropped) -> tuple[int, int, list[tuple[str, str]]]:
    """Of two that drop as many, the one that keeps pointers' is quicker. The names make ranks agree."""
    pointers = sum(each.of_pointer for each in dropped)
    return len(dropped), pointers, [(each.name, each.fact.name) for each in dropped]


def _worth_trying(variant: Variant, stored: Iterable[Parts]) -> list[Dropped]:
    """What to drop from the variant to get the signature and attributes of a stored binary, least first."""
    wanted = set()
    for texts in {tuple(parts.get(name, "") for name in signatures.PARTS) for parts in stored}:
        found = differences.between(variant, dict(zip(signatures.PARTS, texts, strict=True)))
        if found is not None and found.unused and not found.unmet:
            wanted.add(tuple(found.unused))
    return sorted(wanted, key=_loss)


def _binary_of(variant: Variant, store: Store) -> Binary | None:
    """Only its own key finds it, so whatever a listing claimed, it was compiled from this very variant."""
    try:
        binary = store.get_binary(frontend.binary_key(variant)[0])
    except ConfigFailure:  # the key needs the IR, and the kernel needs a constant
        return None
    return None if binary is None or binary.failure else binary


def _explain(
    variant: Variant, key: Key, store: Store, listed: list[Key], hinted: list[dict[str, str]]
) -> str:
    alike = [other for other in listed if _OF_THE_CALL.issuperset(key.differences(other))]
    alike.sort(key=lambda other: other.digest)
    compared = []
    for parts in [other.parts for other in alike] if listed else hinted:
        found = differences.between(variant, parts)
        if found is not None:
            compared.append((found, parts))
    if compared:
        found, parts = min(compared, key=lambda each: (len(each[0].unequal), len(each[0].unmet)))
        if found.unequal or found.unmet:
            differing = " and ".join(name for name in sorted(parts) if parts[name] != key.parts.get(name))
            return log.printable(
                f"the nearest stored binary differs in {differing}: {found}. {found.advice()}"
            )
    return store.explain_miss(key)


def _explain_ones(dropped: Dropped) -> str:
    names = " and ".join(each.name for each in dropped if each.fact is Fact.ONE)
    return (
        f"Triton makes a constant of the 1 in {names}. The stored binary takes it at run time, and may "
        "compute something else. Record a call like this one, and precompile it."
    )


def stored_instead(
    variant: Variant, key: Key, config: str, settings: Settings
) -> tuple[Variant, Binary] | None:
    """The stored variant that assumes most of what this one does and nothing else, with its binary.

    Gives `None` if this one is to be compiled. Raises `CacheMissError`.
    """
    store = open_store(settings)
    if not settings.strict:
        if variant.kernel.plain:
            store.note_compile(key)
        return None
    listed = list(store.binary_keys(key.kernel))
    hinted = [{**key.parts, **hint} for hint in store.signatures.of(key.kernel)]
    reason = None
    for dropped in _worth_trying(variant, [*(other.parts for other in listed), *hinted]):
        lesser = assumptions.without(variant, dropped)
        binary = _binary_of(lesser, store)
        if binary is None:
            continue
        if ones.may_drop(variant, dropped):
            return lesser, binary
        reason = reason or _explain_ones(dropped)
    reason = store.with_trouble(key, reason or _explain(variant, key, store, listed, hinted))
    store.note_miss(key, reason)
    if variant.kernel.plain and settings.mode == "strict":
        message = f"strict mode: compiling {key.kernel}, which has no stored binary for this call: {reason}"
        log.once(("compiled in strict mode", key.kernel), message)
        return None
    wanted = "this call" if variant.kernel.plain else config
    raise CacheMissError(f"{settings.mode} mode: {key.kernel} has no stored binary for {wanted}: {reason}")
