import torch

import cachetune
from cachetune.tuning import modes
from cachetune.tuning.problem import Source
from tests import kernels
from tests.kernels import blocks


def problem(configs=(1, 2), **options):
    tuner = cachetune.cached_autotune(blocks(*configs), **options)(kernels.mark)._tuner
    return tuner.problem(tuner.launcher.binder.bind((torch.zeros(1), 5), {}, (1,)))


def test_a_choice_says_which_source_answered_first(simulated, tmp_path):
    with cachetune.configure(mode="frozen"):
        assert modes.decide(problem()).source is Source.STAND_IN
    assert modes.decide(problem(configs=[1], scope="alone")).source is Source.ONLY_CANDIDATE
    searched = problem()
    assert [modes.decide(searched).source for _ in range(2)] == [Source.SEARCH, Source.MEMORY]
    shipped = problem(filename=tmp_path / "kernel.py")
    choice = modes.decide(shipped)
    assert choice.source is Source.STORE
    shipped.policy.decided(shipped.call, shipped.key, choice)  # writes the file
    assert shipped.memory and modes.decide(shipped).source is Source.BEST_CONFIG
