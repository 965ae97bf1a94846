"""Builds the C dispatcher. It is optional: without a compiler, launches take Triton's own path."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "cachetune.launch._dispatch",
            sources=[
                f"cachetune/launch/{name}.c" for name in ("module", "arguments", "function", "dispatcher")
            ],
            depends=["cachetune/launch/dispatch.h"],
            extra_compile_args=["-O2", "-fvisibility=hidden"],
            libraries=["dl"],
            optional=True,
        )
    ]
)
