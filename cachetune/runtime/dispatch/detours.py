"""Says why warm launches do not go from C straight to the driver. The code that decides words the reason."""

import logging

from cachetune.core import log


def say(subject: str, reason: str) -> None:
    """Once for each subject and reason, if `log` is `debug`. No warm launch comes here."""
    if log.enabled(logging.DEBUG):
        message = log.printable(f"launches of {subject} are slower, because {reason}")
        log.once(("detour", subject, reason), message, logging.DEBUG)
