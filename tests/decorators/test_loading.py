"""`load_source`, and the binaries that generated kernels share."""

import os
import sys
import traceback
from pathlib import Path

import pytest
import torch

import cachetune
from cachetune import load_source
from cachetune.heuristics import grid
from tests.tools.generated import texts
from tests.tools.manifest.conftest import command  # noqa: F401


def filled(kernel, device="cpu"):
    out = torch.zeros(40, device=device)
    kernel.run(out, 40, grid=grid(40))
    return out.unique().tolist()


def test_the_name_follows_from_the_text_in_any_process(script, device):
    text = texts.module()
    module = load_source(text)
    assert filled(module.fill, device) == [1.0]
    assert load_source(text) is module is sys.modules[module.__name__]
    assert load_source("\ufeff" + text.replace("\n", "\r\n")) is load_source(text.rstrip("\n")) is module
    assert load_source(text + "# more\n") is not module
    assert Path(module.__file__).read_text() == text
    assert not list(Path(module.__file__).parent.glob("*.best_config"))
    assert script(f"import cachetune; print(cachetune.load_source({text!r}).__name__)").stdout.strip() == (
        module.__name__
    )


def test_what_runs_is_the_text_and_never_the_file(device):
    text = texts.module()
    module = load_source(text)
    del sys.modules[module.__name__]
    Path(module.__file__).write_text(text.replace("1.0", "2.0"))
    assert filled(load_source(text).fill, device) == [1.0]
    assert Path(module.__file__).read_text() == text


def test_a_store_that_cannot_be_written_is_no_obstacle(tmp_path, device):
    (tmp_path / "file").touch()
    with cachetune.configure(dir=tmp_path / "file" / "store"):
        assert filled(load_source(texts.module()).fill, device) == [1.0]


def test_errors_name_their_line_and_leave_no_module():
    before = set(sys.modules)
    with pytest.raises(SyntaxError) as syntax:
        load_source("a = 1\ndef broken(:\n")
    assert (syntax.value.lineno, syntax.value.text.strip()) == (2, "def broken(:")
    for _ in range(2):
        with pytest.raises(ZeroDivisionError) as raised:
            load_source("a = 1\nb = a / 0\n")
        assert traceback.extract_tb(raised.tb)[-1].line == "b = a / 0"
    assert set(sys.modules) == before
    with pytest.raises(TypeError, match="str, not bytes"):
        load_source(b"a = 1")


def test_prune_removes_old_texts(command):  # noqa: F811
    old, new = (Path(load_source(texts.module()).__file__) for _ in range(2))
    os.utime(old, (0, 0))
    assert command("prune", "--older-than", "1d").code == 0
    assert (old.exists(), new.exists()) == (False, True)


@pytest.mark.parametrize("value", ["1.0", "helper()"], ids=["keyed on source", "keyed on IR"])
def test_kernels_that_differ_only_in_their_name_share_binaries(simulated, counted, value):
    simulated.compiles = True
    helper = "import os\n@triton.constexpr_function\ndef helper():\n    return float(len(os.sep))\n"
    module = load_source(
        texts.module(
            helper, texts.kernel("first", value), texts.kernel("second", value), texts.kernel("third", "3.0")
        )
    )
    compiles = []
    for kernel, expected in ((module.first, 1.0), (module.second, 1.0), (module.third, 3.0)):
        assert filled(kernel) == [expected]
        compiles.append(counted.compiles)
    assert compiles == [2, 2, 4]


@pytest.mark.parametrize("sizes", [(16,), (16, 32)])
def test_a_bundle_of_one_kernel_has_the_binary_that_it_shares(simulated, command, tmp_path, sizes):  # noqa: F811
    simulated.compiles = True
    module = load_source(
        texts.module(texts.kernel("first", sizes=sizes), texts.kernel("second", sizes=sizes))
    )
    assert filled(module.first) == filled(module.second)
    assert command("export", tmp_path / "one.zip", "--kernel", "second", "--winners-only").code == 0
    with cachetune.configure(dir=tmp_path / "node", mounts=[tmp_path / "one.zip"], mode="sealed"):
        assert filled(module.second) == [1.0]


@pytest.mark.gpu
def test_a_shared_binary_launches_under_either_name(counted):
    module = load_source(texts.module(texts.kernel("first"), texts.kernel("second")))
    assert filled(module.first, "cuda") == filled(module.second, "cuda") == [1.0]
    assert counted.compiles == 2
