"""All use of Triton, and so of its private interfaces. Importing it fails unless Triton is recent enough.

Triton is no requirement of the package: each GPU build of torch brings its own, ROCm's under another name.
"""

import re

from cachetune.core.errors import TritonMissingError

try:
    import triton
except ModuleNotFoundError as error:
    if error.name != "triton":
        raise
    remedy = "a CUDA or ROCm build of torch brings it, and `pip install triton` adds it to a CPU build"
    raise TritonMissingError(f"Triton is not installed: {remedy}", name="triton") from None

VERSION = tuple(int(number) for number in re.findall(r"\d+", triton.__version__)[:2])

if VERSION < (3, 5):
    found = f"this is Triton {triton.__version__}"
    raise TritonMissingError(f"{found}, and cachetune needs 3.5 or newer, as torch 2.9 brings", name="triton")
