"""Builds the C dispatcher. It is optional: without a compiler, launches take Triton's own path."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "cachetune.runtime.dispatch._dispatch",
            sources=[
                f"cachetune/runtime/dispatch/{name}.c"
                for name in ("module", "arguments", "function", "guards", "dispatcher")
            ],
            depends=["cachetune/runtime/dispatch/dispatch.h"],
            extra_compile_args=["-O2", "-fvisibility=hidden"],
            libraries=["dl"],
            optional=True,
        )
    ]
)
