"""Puts the page together: markup, style, scripts, Plotly and the data, in one file."""

import json
import string
from importlib import resources
from typing import Any

from cachetune.core import CachetuneError

_SCRIPTS = ("text", "elements", "address", "plots", "changes", "overview", "keys", "kernel", "page")


def _asset(name: str) -> str:
    return resources.files("cachetune.tools.observe.report").joinpath(name).read_text(encoding="utf-8")


def render(
    kernels: list[dict[str, Any]], plain: list[dict[str, Any]], comparison: dict[str, Any] | None
) -> str:
    """Users' text enters the page only as JSON in which no tag can open."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise CachetuneError("the report needs Plotly: pip install 'cachetune[report]'") from None
    content = {"kernels": kernels, "plain": plain, "comparison": comparison}
    data = json.dumps(content, separators=(",", ":"), allow_nan=False)
    return string.Template(_asset("page.html")).substitute(
        style=_asset("page.css"),
        plotly=get_plotlyjs(),
        data=data.replace("<", "\\u003c"),
        script="".join(_asset(f"{name}.js") for name in _SCRIPTS),
    )
