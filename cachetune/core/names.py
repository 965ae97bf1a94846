"""Names in stores and tables. A kernel's qualified name is its module's and then its own."""

from typing import Any

CONFIG_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg", "ir_override")
SCRIPT = "__main__"
SCRIPT_COPY = "cachetune_script_"
"""Starts the name of the module in which a recorded script is run again."""
LOADED = "cachetune_source_"
"""Starts the name of a module that `load_source` has made."""


def qualified(function: Any) -> str:
    """A script's functions are in `__main__`, in whichever process and under whichever name it runs."""
    spec = getattr(function, "__globals__", {}).get("__spec__")
    module = str(function.__module__) if spec is None else spec.name
    if module.startswith((SCRIPT_COPY, "__mp_main__")):
        module = SCRIPT
    return f"{module}.{function.__qualname__}"


def bare(name: str) -> str:
    return name.rpartition(".")[2]


def _is_placed(name: str) -> bool:
    return "." in name and not name.startswith(f"{SCRIPT}.")


def may_be_one(first: str, second: str) -> bool:
    """Whether these can name the same kernel. A bare name fits any module, and so does a script's."""
    return first == second if _is_placed(first) and _is_placed(second) else bare(first) == bare(second)


def hook_in(identity: str) -> str:
    """The hook that a config's identity names, with its number, or nothing."""
    _, found, hook = identity.rpartition(", pre_hook=")
    return hook if found else ""
