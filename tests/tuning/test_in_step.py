"""Ranks that time a kernel together make the same gathers, whatever differs on one of them."""

import json

import pytest

from tests.watching import stored

RANK = """
    import runpy
    runpy.run_module("tests.tuning.two_ranks", run_name="__main__")
"""


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks_stay_in_step(script, tmp_path, where):
    ranks = [
        script.start(RANK, rank, tmp_path / "meeting", where, GLOO_SOCKET_IFNAME="lo") for rank in (0, 1)
    ]
    done = [script.finish(rank, check=False) for rank in ranks]
    assert [each.returncode for each in done] == [0, 0], done[0].stderr + done[1].stderr
    first, second = (
        [json.loads(line) for line in each.stdout.splitlines() if line[:1] == "{"] for each in done
    )
    assert first == second and len(first) == 10
    scenes = {scene["scene"]: scene for scene in first}
    assert [name for name, scene in scenes.items() if scene["searches"] != 1] == ["cannot time"]
    assert [name for name, scene in scenes.items() if "raised" in scene["ran"]] == ["error"]
    tunings = {tuning.key.parts["options"].partition(",")[0]: tuning for tuning in stored()}
    assert scenes.keys() - tunings.keys() == {"profiler", "cannot time"}
    assert tunings["lost compile"].provisional
    if where == "cpu":
        assert scenes["profiler"]["ran"] == [2] * 6 and scenes["lost compile"]["ran"] == [3] * 6
        assert scenes["capture"]["ran"] == [1, 1, 2, 2, 2, 2]
        assert scenes["no memory to load"]["ran"] == [1, 1, 1, 2, 2, 2]
