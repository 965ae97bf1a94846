"""Writes `tests/fixtures/release-<major>.<minor>/`, which holds what this release leaves with its users.

Run it once for each release, at that release's commit and without a GPU:

    ln -s "$PWD/.venv" /opt/venv
    /opt/venv/bin/python -m tests.releases.write /opt/cachetune

Binaries and manifests hold the paths of Triton and of their kernels. So Python starts from a neutral path,
and the work is done in the folder named, which is made and then removed. A release's folder is never written
again: when its tests fail, so would that release's users.
"""

import argparse
import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
import triton

import cachetune
from tests.doubles.simulated import SimulatedGpu
from tests.releases import surface
from tests.releases.common import FIXTURES, INSTALLED, MODULE, command, imported

GPU = "H100"


def favouring_the_middle(configs):
    listed = [config.all_kwargs() for config in configs]
    return lambda settings: 1.0 + abs(listed.index(settings) - len(listed) // 2)


def place_kernels(folder):
    folder.mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("kernels.py"), folder / f"{MODULE}.py")


def search(gpu, folder, manifest):
    """Tunes and records every case, and gives the winners."""
    winners = {}
    with imported(folder) as cases, cachetune.record(manifest):
        for name, case in cases.items():
            gpu.cost = favouring_the_middle(case.kernel.configs)
            before = cachetune.stats().searches
            case.launch()
            searched = cachetune.stats().searches > before
            assert searched or len(case.kernel.configs) == 1, f"{name} has another case's key"
            winners[name] = case.kernel.best_config.all_kwargs()
    return winners


def record_with_path(folder, manifest):
    with imported(folder) as cases, cachetune.record(manifest):
        cases["with_callee"].launch()


def without_owner(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def write_stored(work, release):
    installed = work / INSTALLED
    store = work / "store"
    os.environ.update(CACHETUNE_DIR=str(store), CACHETUNE_JOBS="2")

    place_kernels(installed)
    place_kernels(work)
    with pytest.MonkeyPatch.context() as patch:
        gpu = SimulatedGpu(name=GPU, compiles=True).plug_in(patch.setattr)
        winners = search(gpu, installed, release / "manifest.jsonl")
        record_with_path(work, release / "manifest-with-path.jsonl")
    command("export", release / "bundle.zip", "--winners-only")
    command("precompile", release / "manifest.jsonl", "--path", installed, "--target", "90")
    for path in installed.glob("*.best_config"):  # before `tune` adds the interpreter's winners to them
        shutil.copy(path, release)
    command("tune", release / "manifest.jsonl", "--path", installed)

    shutil.rmtree(store / "v1" / "stages")  # the IR would be most of the archive, and no launch reads it
    with tarfile.open(release / "store.tar.xz", "w:xz") as archive:
        archive.add(store / "v1", "v1", filter=without_owner)
    shutil.copy(installed / f"{MODULE}.py", release)
    facts = {"triton": triton.__version__, "gpu": GPU, "winners": winners}
    (release / "release.json").write_text(json.dumps(facts, indent=2) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path, help="a folder that does not exist yet")
    work = parser.parse_args().work.absolute()
    version = cachetune.__version__.split(".")
    release = FIXTURES / f"release-{version[0]}.{version[1]}"
    work.mkdir()
    try:
        release.mkdir()
        write_stored(work, release)
        # This comes last, or binaries would reuse its IR, which holds the checkout's path.
        (release / "surface.txt").write_text("\n".join(surface.everything(work)) + "\n")
    finally:
        shutil.rmtree(work)


if __name__ == "__main__":
    main()
