import pytest

FIRST_USE = """
    import sys, types
    {arrange}
    import cachetune
    from cachetune.tools.cli.main import main
    try:
        cachetune.autotune
    except ImportError as error:
        print(error)
    assert main(["ls"]) == 0
    sys.exit(main(["precompile", __file__, "--target", "sm_90"]))
"""


@pytest.mark.parametrize(
    ("arrange", "cause"),
    [
        ("sys.modules['triton'] = None", "Triton is not installed: a CUDA or ROCm build of torch brings it"),
        (
            "import torch; sys.modules['triton'] = types.SimpleNamespace(__version__='3.4.0+git1')",
            "this is Triton 3.4.0+git1, and cachetune needs 3.5 or newer",
        ),
    ],
)
def test_a_missing_or_old_triton_is_named_and_the_store_can_still_be_read(script, arrange, cause):
    done = script(FIRST_USE.format(arrange=arrange), check=False)
    assert done.stdout.startswith(cause)
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith(f"cachetune: error: {cause}")
    assert "Traceback" not in done.stderr
