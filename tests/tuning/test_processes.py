"""What holds between processes: warm starts, shared searches, ranks, and what is printed."""

import json
import os
import pty
import subprocess
import sys

from tests.conftest import ROOT

TUNE = """
    import json, sys, torch, cachetune
    from tests import kernels
    device = "cuda" if torch.cuda.is_available() else "cpu"
    def clear(values):
        values["out"].zero_()
    configs = kernels.blocks(16, 32, 64, 128, pre_hook=clear)
    kernel, out = cachetune.cached_autotune(configs)(kernels.total), torch.full((1,), 7.0, device=device)
    x = torch.ones(120, device=device)
    if "wait" in sys.argv:
        print(flush=True)
        input()
    kernel[kernels.covering(120)](x, out, 120)
    print(json.dumps({"sum": out.item(), "winner": str(kernel.best_config), **vars(cachetune.stats())}))
"""

SLOW = """
    import time, torch, cachetune
    from tests import kernels
    from tests.doubles.simulated import SimulatedGpu
    SimulatedGpu().plug_in().on_launch = lambda program, values: time.sleep(0.5)
    cachetune.autotune(kernels.blocks(1, 2), ["n"])(kernels.mark)[(1,)](torch.zeros(1), 5)
"""


def test_a_second_process_times_nothing_runs_the_hook_and_is_silent(script, fresh_store):
    cold = json.loads(script(TUNE).stdout)
    moved = fresh_store.rename(fresh_store.with_name("moved"))
    done = script(
        TUNE, CACHETUNE_DIR=str(moved), CACHETUNE_BACKEND="gpu" if cold["compiles"] else "interpreter"
    )
    warm = json.loads(done.stdout)
    assert (cold["sum"], cold["searches"], warm["sum"], warm["winner"]) == (120, 1, 120, cold["winner"])
    assert (warm["configs_timed"], warm["compiles"], warm["store_hits"]) == (0, 0, 1)
    assert warm["binary_hits"] == bool(cold["compiles"]) and "cachetune" not in done.stderr


def test_eight_cold_processes_search_once(script):
    processes = [script.start(TUNE, "wait") for _ in range(8)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write("\n")
        process.stdin.flush()
    results = [json.loads(script.finish(process).stdout) for process in processes]
    assert sum(result["searches"] for result in results) == 1
    assert len({(result["winner"], result["sum"]) for result in results}) == 1 and results[0]["sum"] == 120


def test_ranks_with_different_clocks_agree_and_a_private_key_does_not_hang(script):
    rank = """
        import fcntl, functools, sys, torch, cachetune
        from tests import kernels
        from tests.doubles.simulated import SimulatedGpu

        @functools.cache
        def pause_once(state):
            print(state, flush=True)
            sys.stdin.readline()

        def cost(settings):
            if n == 5:
                pause_once("timing")
            return 1 if settings["BLOCK"] == favourite else 2

        def flock(*args, real=fcntl.flock):
            try:
                return real(*args)
            except BlockingIOError:
                pause_once("waiting")
                raise

        fcntl.flock = flock
        favourite = int(sys.argv[1])
        SimulatedGpu(cost).plug_in()
        kernel = cachetune.autotune(kernels.blocks(1, 2), ["n"])(kernels.mark)
        out = torch.zeros(1)
        sys.stdin.readline()
        for n in [100 + favourite, 5]:
            kernel[(1,)](out, n)
            print(int(out), flush=True)
    """

    def run_until_paused(process):
        process.stdin.write("\n")
        process.stdin.flush()
        private_winner = process.stdout.readline()
        state = process.stdout.readline()
        return private_winner.strip(), state.strip()

    # The second rank makes both of its calls while the first is held in its search of the shared key.
    ranks = [script.start(rank, favourite) for favourite in (1, 2)]
    paused = [run_until_paused(process) for process in ranks]
    shared_winners = [script.finish(process).stdout.strip() for process in ranks]
    assert shared_winners == ["1", "1"]
    assert paused == [("1", "timing"), ("2", "waiting")]


def test_ranks_that_talk_time_in_step_and_choose_by_the_slowest(script, tmp_path):
    rank = """
        import sys, torch, torch.distributed as dist, cachetune
        from tests import kernels
        from tests.doubles.simulated import SimulatedGpu
        rank = int(sys.argv[1])
        dist.init_process_group("gloo", store=dist.FileStore(sys.argv[2], 2), rank=rank, world_size=2)
        costs = [{16: 1, 32: 2, 64: 9}, {16: 9, 32: 2, 64: 1}][rank]
        gpu = SimulatedGpu(lambda settings: costs[settings["BLOCK"]]).plug_in()
        gpu.on_launch = lambda program, values: dist.barrier()  # a launch that needs the other rank's
        def gather(numbers):
            everyone = [None, None]
            dist.all_gather_object(everyone, numbers)
            return everyone
        for _ in range(2):
            kernel = cachetune.autotune(kernels.blocks(16, 32, 64), ["n"])(kernels.bump)
            cachetune.declare(kernel, gather=gather)
            kernel[(1,)](x := torch.zeros(16), 16)
            print(kernel.best_config.kwargs["BLOCK"], int(x[0]), cachetune.stats().searches)
        dist.destroy_process_group()
    """
    ranks = [script.start(rank, number, tmp_path / "meeting", GLOO_SOCKET_IFNAME="lo") for number in range(2)]
    assert [script.finish(each).stdout.splitlines()[-2:] for each in ranks] == [["32 1 1"] * 2] * 2


def test_importing_loads_nothing_heavy_and_touches_nothing(script, fresh_store):
    script("""
        import os, sys
        before = dict(os.environ)
        import cachetune
        cachetune.configure(mode="frozen"), cachetune.stats(), cachetune.CachetuneError
        assert not {"torch", "triton", "numpy"} & sys.modules.keys() and os.environ == before
        assert all(hasattr(cachetune, name) for name in cachetune.__all__)
    """)
    assert not fresh_store.exists()


def test_decorated_kernels_import_without_a_gpu(script, fresh_store):
    text = """
        import torch, cachetune
        from tests import kernels
        cachetune.autotune(kernels.blocks(1, 2), ["n"])(kernels.mark)
        meta = {"signature": {0: "*i32", 1: "i32"}, "device": 3}
        cachetune.cached_autotune(kernels.blocks(1, 2), meta)(kernels.mark)
        print(torch.cuda.is_initialized())
    """
    done = script(text, CUDA_VISIBLE_DEVICES="")
    assert (done.stdout, "cachetune" in done.stderr, fresh_store.exists()) == ("False\n", False, False)


def test_a_slow_search_gives_a_start_and_a_finish_line(script):
    lines = [line for line in script(SLOW).stderr.splitlines() if line.startswith("cachetune")]
    assert [line.split()[1:4] for line in lines] == [["tuning", "mark", "(n=5):"], ["tuned", "mark", "(n=5)"]]


def test_a_slow_search_shows_a_bar_on_a_terminal(tmp_path):
    (tmp_path / "slow.py").write_text(f"if True:{SLOW}")
    ours, theirs = pty.openpty()
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "120"}
    subprocess.run([sys.executable, tmp_path / "slow.py"], stderr=theirs, env=environment, check=True)
    shown = os.read(ours, 2**16).decode(errors="replace")
    os.close(ours)
    os.close(theirs)
    assert "0 of 1 kernels done" in shown and "timing mark (n=5)" in shown
