"""Tables and a library, for tests."""

import json

import torch

import cachetune
from tests.kernels import blocks, mark

LIBRARY = """
    import torch, triton, triton.language as tl, cachetune

    @cachetune.autotune([triton.Config({"BLOCK": block}) for block in (16, 32, 64)], key=["n"])
    @triton.jit
    def kernel(out, n, BLOCK: tl.constexpr):
        tl.store(out, BLOCK + 0)

    def ran(n=5, dtype=torch.float32, size=1):
        out = torch.zeros(size, dtype=dtype)
        kernel[(1,)](out, n)
        return int(out[0])
"""
EDITED = LIBRARY.replace("BLOCK + 0", "0 + BLOCK")


def entry(block, n=5, **fields):
    return {"kernel": "mark", "key": {"n": n}, "config": {"BLOCK": block}, **fields}


def write(path, *entries):
    lines = ",\n".join(each if isinstance(each, str) else json.dumps(each) for each in entries)
    path.write_text(f'{{"format": 1, "entries": [\n{lines}\n]}}\n')
    return path


def entries_in(path):
    return json.loads(path.read_text())["entries"]


def favouring(block):
    return lambda values: 1.0 if values["BLOCK"] == block else 2.0


def tuner(**options):
    return cachetune.autotune(options.pop("configs", blocks(16, 32, 64)), ["n"], **options)(mark)


def ran(kernel=None, n=5, dtype=torch.float32, **options):
    """The block size that a call launches."""
    out = torch.zeros(1, dtype=dtype)
    (kernel or tuner())[(1,)](out, n, **options)
    return int(out)
