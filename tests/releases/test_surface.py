"""What a release made public stays, as it was. Additions are free."""

import json

import pytest

from tests.releases import surface
from tests.releases.common import RELEASES, command


def test_nothing_public_is_removed_or_changed(tmp_path):
    present = set(surface.everything(tmp_path))
    lost = [
        f"{release.name}: {fact}"
        for release in RELEASES
        for fact in (release / "surface.txt").read_text().splitlines()
        if fact not in present
    ]
    assert RELEASES
    assert not lost, "\n".join(lost)


def test_doctor_shows_the_defaults(tmp_path, monkeypatch):
    monkeypatch.delenv("CACHETUNE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    found = {row["check"]: row["detail"] for row in json.loads(command("doctor", "--json"))}
    assert found["settings"] == "mode tune, backend auto"
    assert found["store"].startswith(f"{tmp_path / 'cachetune'}:")
    assert found["store"].endswith("10.0 GiB")
    assert found["mounts"] == found["remote"] == "none"


@pytest.mark.parametrize(
    ("later", "compatible"),
    [
        (lambda a, b=1, d=3, *, c=2: None, True),
        (lambda a, b=1, *, d=3, c=2: None, True),
        (lambda a, d=3, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, d: None, False),
        (lambda a, b=True, *, c=2: None, False),
        (lambda a, /, b=1, *, c=2: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda z, b=1, *, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_only_new_optional_parameters_keep_a_signature(later, compatible):
    pinned = set(surface.signature("f", lambda a, b=1, *, c=2: None))
    assert (pinned <= set(surface.signature("f", later))) == compatible
