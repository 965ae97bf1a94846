"""The exceptions that cachetune raises."""


class CachetuneError(Exception):
    """Base of cachetune's own errors. Bad arguments raise `ValueError` or `TypeError` instead."""


class CacheMissError(CachetuneError):
    """In `strict` or `sealed` mode, a call needed a search or a compile. The message says why it missed."""


class NoViableConfigError(CachetuneError):
    """No config could run. The message lists each one with its reason."""


class CannotTime(CachetuneError):
    """The kernel cannot be timed, and trying again would change nothing. It never reaches the user."""


class CompileVetoed(CachetuneError):
    """Triton's `jit_cache_hook` returned true. The call then launches nothing, as under Triton."""

    def __str__(self) -> str:
        return "Triton's jit_cache_hook refused the compile"


def is_out_of_memory(error: BaseException) -> bool:
    """Triton's launcher has only a text for the driver's error."""
    return isinstance(error, MemoryError) or "out of memory" in str(error)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error


class TritonMissingError(CachetuneError, ModuleNotFoundError):
    """There is no Triton, or only one that is too old."""
