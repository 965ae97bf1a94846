import logging
import re
import sys
import threading

import pytest
import torch
import triton
from triton import knobs

import cachetune
from cachetune.tuning import progress
from tests.tools.observe.kernels import configs, make_add, stock_tuner

X = torch.zeros(64, dtype=torch.float16)
OUT = torch.zeros(64)


@pytest.fixture
def log(capsys):
    """`log()` gives the new lines, with each number of milliseconds as `N`."""
    assert cachetune.install_triton_compilation_logger()
    yield lambda: re.sub(r"\d+ ms", "N ms", capsys.readouterr().err).replace("cachetune: ", "").splitlines()
    cachetune.uninstall_triton_compilation_logger()


def compiled(size):
    return f"compiled add_one(fp16, fp32) XBLOCK={size} num_warps=4 num_stages=3 in N ms"


def test_a_miss_is_named_before_it_compiles_and_hits_are_silent(launched_by, log, add_kernel, monkeypatch):
    early, generate = [], triton.compiler.code_generator.ast_to_ttir
    monkeypatch.setattr(
        triton.compiler.code_generator,
        "ast_to_ttir",
        lambda *a, **k: early.extend(log()) or generate(*a, **k),
    )
    add_kernel[(1,)](X, OUT, 64, XBLOCK=64)
    assert early == ["compiling add_one"] and log() == [compiled(64)]
    add_kernel[(1,)](X, OUT, 64, XBLOCK=64)
    make_add()[(1,)](X, OUT, 64, XBLOCK=64)
    assert len(early) == 1 and log() == []


def test_a_failed_compile_gives_its_cause(launched_by, log, add_kernel):
    with pytest.raises(triton.CompilationError):
        add_kernel[(1,)](X, OUT, 64, XBLOCK=8)
    assert re.search("XBLOCK=8 .* failed to compile: .*eight is too few", log()[1])


def test_installing_twice_keeps_a_listener_and_undoing_restores_it(
    launched_by, add_kernel, capsys, monkeypatch
):
    hits, front_end = [], triton.compiler.ASTSource.make_ir
    monkeypatch.setattr(knobs.compilation, "listener", theirs := lambda **k: hits.append(k["cache_hit"]))
    assert cachetune.install_triton_compilation_logger() and cachetune.install_triton_compilation_logger()
    add_kernel[(1,)](X, OUT, 64, XBLOCK=64)
    make_add()[(1,)](X, OUT, 64, XBLOCK=64)
    cachetune.uninstall_triton_compilation_logger()
    add_kernel[(1,)](X, OUT, 64, XBLOCK=32)
    assert len(capsys.readouterr().err.splitlines()) == 2 and hits == [False, True, False]
    assert knobs.compilation.listener is theirs and triton.compiler.ASTSource.make_ir is front_end
    assert not progress.narrators


def test_a_missing_hook_gives_false_and_leaves_nothing(monkeypatch):
    monkeypatch.delattr(triton.runtime.Autotuner, "_bench")
    assert cachetune.install_triton_compilation_logger() is False
    assert knobs.compilation.listener is None


def test_without_triton_it_imports_and_gives_false(script):
    program = """
        import sys
        sys.modules["triton"] = None
        import cachetune
        print(cachetune.install_triton_compilation_logger(), cachetune.log_compilation_tuning(abs)(-2))
    """
    done = script(program)
    assert (done.stdout, done.stderr) == ("False 2\n", "")


def test_a_stock_search_gives_two_lines(launched_by, log, add_kernel):
    tuned = stock_tuner(add_kernel, {8: 0.1, 32: 2.0, 64: 1.0})
    for _ in range(2):
        tuned[(1,)](X, OUT, 64)
    assert log() == [
        "tuning add_one (n=64): 3 configs",
        "tuned add_one (n=64) in N ms with 3 compile(s) of add_one(fp16, fp32): "
        "winner XBLOCK=64, num_warps=4, num_stages=3 (1000.0 us)",
    ]


def test_a_stock_search_that_raises_gives_a_failure_line(launched_by, log, add_kernel):
    with pytest.raises(triton.CompilationError):
        stock_tuner(add_kernel, {24: 1.0, 32: 1.0})[(1,)](X, OUT, 64)
    assert re.match(r"tuning add_one \(n=64\) failed after N ms .*power of 2", log()[-1])


def test_our_search_gives_two_lines_and_a_lone_compile_its_own(simulated, log, add_kernel):
    simulated.compiles, simulated.cost = True, lambda settings: settings["XBLOCK"]
    tuned = cachetune.autotune(configs(64, 32), [])(add_kernel)
    with cachetune.configure(log="debug", jobs=1):
        tuned[(1,)](X, OUT, 64)
        start, finish = log()
        assert start == "tuning add_one: 2 configs"
        assert "2 compile(s) of add_one(fp16, fp32): winner XBLOCK=32" in finish
        tuned[(1,)](X, OUT, 63)
    assert log() == ["compiling add_one", compiled(32)]


def test_an_own_search_is_named_after_its_kernel_and_spares_other_threads(launched_by, log, add_kernel):
    with cachetune.compilation_tuning() as search:
        other = threading.Thread(target=lambda: add_kernel[(1,)](X, OUT, 64, XBLOCK=16))
        other.start()
        other.join()
        add_kernel[(1,)](X, OUT, 64, XBLOCK=64)
        search.winner = {"XBLOCK": 64}
    assert log() == [
        "compiling add_one",
        compiled(16),
        "tuning add_one",
        "tuned add_one in N ms with 1 compile(s) of add_one(fp16, fp32): winner XBLOCK=64",
    ]


def test_the_decorator_reports_the_result_or_the_error(log):
    @cachetune.log_compilation_tuning
    def pick(choices):
        return choices[0]

    assert pick(["a\x1b[2J"]) == "a\x1b[2J"
    with pytest.raises(IndexError):
        pick([])
    assert log() == [
        "tuning pick",
        r"tuned pick in N ms: winner a\x1b[2J",
        "tuning pick",
        "tuning pick failed after N ms: IndexError: list index out of range",
    ]


def test_lines_reach_the_programs_handlers_and_stderr_once(log, caplog, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [caplog.handler, logging.StreamHandler(sys.stderr)])
    with cachetune.compilation_tuning("mine"):
        pass
    assert log() == ["tuning mine", "tuned mine in N ms"] and len(caplog.records) == 2
