"""The exceptions that cachetune raises."""


class CachetuneError(Exception):
    """Base of cachetune's own errors. Bad arguments raise `ValueError` or `TypeError` instead."""


class CacheMissError(CachetuneError):
    """In `strict` mode, a call needed a search or a compile. The message says why it missed."""


class NoViableConfigError(CachetuneError):
    """No config could run. The message lists each one with its reason."""


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__ is not None:
        error = error.__cause__
    return error
