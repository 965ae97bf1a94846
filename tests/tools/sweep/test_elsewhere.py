"""Sweeps in other processes. Where there is no second GPU, two workers share the one device."""

import json

import pytest
import torch

PROGRAM = """
    import functools, json, os, sys, torch, triton, triton.language as tl, cachetune
    from cachetune.tools.sweep import elsewhere

    @triton.jit
    def mark(out, BLOCK: tl.constexpr):
        tl.store(out, 1)

    def setup(folder, n):
        open(os.path.join(folder, f"{n}-{os.getpid()}"), "w").close()
        if n == 13 and "__main__" != __name__:
            raise RuntimeError("only the program can do this")
        out = torch.zeros(n, device="cuda" if torch.cuda.is_available() else "cpu")
        return lambda config: mark[(1,)](out, **config)

    if __name__ == "__main__":
        folder, how, *sizes = sys.argv[1:]
        if how == "gpus" or how == "closure":
            elsewhere.like_gpus = lambda now: [0 if torch.cuda.is_available() else None] * 2
        else:
            import ray
            ray.init(how)
        function = functools.partial((lambda _, n: setup(folder, n)) if how == "closure" else setup, folder)
        keys = [{"n": int(n)} for n in sizes]
        table = cachetune.sweep(function, [{"BLOCK": 1}, {"BLOCK": 2}], keys, name="f", verify=True)
        print(json.dumps([len(table), cachetune.stats().searches, os.getpid()]))
"""


def swept(script, tmp_path, how, *sizes, **environment):
    """The table's length, the program's own searches, the other processes of each size, and stderr."""
    (folder := tmp_path / "marks").mkdir(exist_ok=True)
    done = script(PROGRAM, folder, how, *sizes, **environment)
    entries, searches, pid = json.loads(done.stdout.splitlines()[-1])
    marks = [tuple(map(int, path.name.split("-"))) for path in folder.iterdir()]
    return entries, searches, {n: other for n, other in marks if other != pid}, done.stderr


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_each_gpu_takes_keys_and_the_program_takes_those_that_fail(script, tmp_path, command, on_gpu):
    if on_gpu != torch.cuda.is_available():
        pytest.skip("this machine runs the other case")
    entries, searches, workers, said = swept(script, tmp_path, "gpus", 1, 2, 3, 13)
    assert (entries, searches, len(set(workers.values()))) == (4, 1, 2)
    assert "only the program can do this" in said
    assert len(command("ls", "f", "--json").data[0]["winners"]) == 4


def test_a_setup_that_no_worker_can_import_is_swept_by_the_program(script, tmp_path):
    entries, searches, workers, said = swept(script, tmp_path, "closure", 1, 2)
    assert (entries, searches, workers) == (2, 2, {})
    assert "is swept in this process alone" in said
