"""The first release missed edits of a list, and then stored binaries under the unedited list's key.

It also left a kernel's `repr` out of the key.
"""

import dataclasses

import pytest
import torch
import triton
import triton.language as tl

import cachetune
from cachetune._triton import former
from cachetune.core import Key, Tuning
from cachetune.core.records import pack_stages
from cachetune.store import manage, open_store
from tests.kernels import blocks, mark

SCALES = tl.constexpr([1.0])


@triton.jit
def scaled(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), SCALES[0])


def launch():
    cachetune.autotune(blocks(1, 2), [])(scaled)[(1,)](torch.zeros(2))


def restate(written, source, *, with_stages=True):
    """Put its entries into the test's store, under the first release's keys."""
    store = open_store()
    for entry in manage.list_entries(written):
        parts = {
            name: text for name, text in entry.record.key.parts.items() if name not in ("device", "repr")
        }
        record = dataclasses.replace(entry.record, key=Key({**parts, "source": source}))
        if isinstance(record, Tuning):
            store.put_tuning(record)
        else:
            packed = pack_stages(written.get_stages(entry.record.key.digest))
            store.put_binary(record, packed if with_stages else b"")


@pytest.mark.parametrize(("stages", "compiles"), [("sound", 0), ("edited", 1), ("absent", 1)])
def test_winners_are_found_and_binaries_only_if_their_ir_is_right(
    simulated, counted, tmp_path, stages, compiles
):
    simulated.compiles, simulated.executes = True, False
    source = former.fingerprint(scaled).digest
    with cachetune.configure(dir=tmp_path / "today"):
        if stages == "edited":
            SCALES.value[0] = 5.0
        try:
            launch()
        finally:
            SCALES.value[0] = 1.0
        written = open_store()
    restate(written, source, with_stages=stages != "absent")
    counted.reset()
    launch()
    assert (counted.searches, counted.store_hits, counted.compiles) == (0, 1, compiles)


@pytest.mark.parametrize(("name", "compiles"), [("stored", 0), ("other", 1)])
def test_a_renamed_kernels_binary_is_found_only_under_its_name(driver, counted, tmp_path, name, compiles):
    def launch_as(name):
        renamed = triton.jit(mark.fn, repr=lambda _: name)
        return cachetune.autotune(blocks(1), [])(renamed)[(1,)](torch.zeros(1), 1)

    with cachetune.configure(dir=tmp_path / "today"):
        launch_as("stored")
        written = open_store()
    restate(written, former.fingerprint(mark).digest)
    counted.reset()
    assert (launch_as(name).name, counted.compiles) == (name, compiles)
