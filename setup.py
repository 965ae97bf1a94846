"""Builds the C dispatcher. It is optional: without a compiler, launches take Triton's own path."""

import glob

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "cachetune.runtime.dispatch._dispatch",
            sources=sorted(glob.glob("cachetune/runtime/dispatch/*.c")),
            depends=["cachetune/runtime/dispatch/dispatch.h"],
            extra_compile_args=["-O2", "-fvisibility=hidden"],
            libraries=["dl"],
            optional=True,
        )
    ]
)
