"""The keys and digests under which the first release stored winners."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from cachetune._triton import former
from cachetune._triton.callbacks import callback
from cachetune._triton.fingerprint import Fingerprint, former_text, is_jitted
from cachetune.core import Key, digest_of
from cachetune.core.keys import Former
from cachetune.runtime import configs
from cachetune.runtime.configs import Config
from cachetune.tuning.strategies.strategy import Strategy

Text = Callable[[], str | None]


def text_for_later(value: Any) -> Text:
    """A function takes long to describe. Any other value may hold a tensor, which a key must not keep."""
    if is_jitted(value):
        return functools.partial(former_text, value)
    text = former_text(value)
    return lambda: text


def winner_key(
    parts: Mapping[str, str],
    taken: Fingerprint,
    texts: Mapping[str, Text],
    renames: Callable[[], Mapping[str, str]],
) -> Former | None:
    """`texts` give those of today's `parts` that may have been written otherwise."""
    if taken.formerly_blind or not taken.holds():
        return None
    old = {name: text for name, text in parts.items() if name != "device"}
    for name, find in texts.items():
        text = find()
        if text is None:
            return None
        old[name] = text
    return Former(Key({**old, "source": taken.former.digest}), renames)


def list_digest(candidates: Mapping[str, Config], strategy: Strategy | None) -> str:
    """Any strategy's winner gives right results, so its text counts even if it left something out."""
    names = sorted(configs.former_names(candidates).values())
    text = None if strategy is None else former.describe(strategy)
    return digest_of([names, text]) if len(names) == len(candidates) else ""


def reference(verify: object) -> str:
    """Empty if the first release's digest did not tell this function from others."""
    return "" if callback(verify).binds else digest_of(former.describe(verify))[:16]
