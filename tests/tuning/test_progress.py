import logging
import re
import time

import torch

import cachetune
from cachetune.tuning import progress
from tests import kernels
from tests.runner.test_interruptions import terminal as terminal, wait_for_text

STEP = """
    import os, sys, time, torch, cachetune
    from tests import kernels
    from tests.doubles.simulated import SimulatedGpu
    os.dup2(os.open(sys.argv[1], os.O_WRONLY | os.O_NOCTTY), 2)
    gpu = SimulatedGpu(compiles=True).plug_in()
    gpu.on_launch = lambda program, values: values["n"] == 3 and sys.stdin.read()
    lists = [kernels.blocks(*range(n, 400, 10)) for n in range(2, 6)]
    tuners = [cachetune.autotune(configs, ["n"])(kernels.mark) for configs in lists]
    step = lambda: [tuned[(1,)](torch.zeros(1), n) for n, tuned in enumerate(tuners, 2)]
    cachetune.prepare(step)
    step()
"""


def test_one_display_shows_kernels_done_compiles_left_and_an_estimate(script, terminal):
    path, screen = terminal
    program = script.start(
        STEP, path, CACHETUNE_JOBS="1", TERM="xterm", COLUMNS="120", CUDA_VISIBLE_DEVICES=""
    )
    try:
        wait_for_text(screen, r"1 of 4 kernels done, \d+ compile\(s\) left, about \d+ s.*mark \(n=3\)")
    finally:
        program.kill()
    script.finish(program, check=False)


def test_a_log_gets_lines_for_slow_searches_with_the_whole_programs_count(simulated, caplog, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.2)
    monkeypatch.setattr(progress, "_display", lambda display=progress._Display(): display)  # noqa: B008
    simulated.on_launch = lambda program, values: time.sleep(0.2)
    tuned = cachetune.autotune(kernels.blocks(1, 2), ["n"])(kernels.mark)[(1,)]

    def step():
        for n in (2, 3):
            tuned(torch.zeros(1), n)

    with caplog.at_level(logging.INFO, "cachetune"):
        cachetune.prepare(step)
        step()
    assert re.findall(r"tuning mark \(n=(\d)\): 2 configs \((\d) of 2 kernels done", caplog.text) == [
        ("2", "0"),
        ("3", "1"),
    ]
