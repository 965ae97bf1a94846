"""Searches to list and report on: small ones to calculate with, and some with a library's long names."""

import dataclasses
import itertools
import random

from cachetune.core.keys import Key
from cachetune.core.records import Failure, FailureKind, Trial, Tuning
from tests.store.samples import winner_key


def trial(block, warps, ms):
    name, params = f"BLOCK={block}, num_warps={warps}", {"BLOCK": block, "num_warps": warps}
    if ms is None:
        failure = Failure(FailureKind.RESOURCES, "needs 300000 bytes of shared memory")
        return Trial(name, params, failure=failure)
    spills = 12 if block == 1024 else 0
    return Trial(name, params, ms, 0.9 * ms, 1.2 * ms, 9, compile_ms=250.0, registers=40, spills=spills)


def search(n, times, module="lib", created=1000.0, **parts):
    """`times` are those of BLOCK 64, 128 and 1024, each with 4 warps and then 8."""
    trials = tuple(map(trial, [64, 64, 128, 128, 1024, 1024], [4, 8] * 3, times))
    winner = min((each for each in trials if each.ms), key=lambda each: each.ms).config
    key = winner_key(n, **parts)
    name = module and f"{module}.{key.kernel}"
    return Tuning(key, winner, trials, {"list": winner}, created, False, 3.0, 0.5, name=name)


SMALL_TIMES = [0.010, 0.011, 0.012, 0.015, 0.030, None]
LARGE_TIMES = [0.080, 0.060, 0.040, 0.050, 0.100, None]
SMALL, LARGE = search(512, SMALL_TIMES), search(4096, LARGE_TIMES)

LONG = "chunk_gated_delta_rule_bwd_kernel_dhu_blockdim64"
FLAGS = ("IS_VARLEN", "SAVE_NEW_VALUE", "STATE_V_FIRST", "STORE_FINAL_STATE", "USE_G", "USE_INITIAL_STATE")
SHARED = ", ".join(f"{flag}=False" for flag in FLAGS)
_PARAMETERS = {
    "BLOCK_SIZE_K": (32, 64),
    "BLOCK_SIZE_V": (16, 32, 64),
    "num_warps": (2, 4, 8),
    "num_stages": (2, 3),
}


def _long_trial(values, ms):
    params = dict(zip(_PARAMETERS, values, strict=True))
    name = ", ".join(f"{name}={value}" for name, value in params.items())
    timed = Trial(name, params, ms, 0.95 * ms, 1.1 * ms, 120, binary=f"{hash(values) % 16**12:012x}")
    spills = 1234 if values[:3] == (64, 64, 2) else 0
    return dataclasses.replace(timed, compile_ms=1234.0, registers=255, spills=spills, shared=196608)


def long_search(v, kernel=LONG, dtype="bf16", created=1000.0, **parts):
    """Its key's last value is the only one that differs from others', and any config may win."""
    chance = random.Random(f"{v} {kernel} {dtype} {parts}")
    configs = itertools.product(*_PARAMETERS.values())
    trials = tuple(_long_trial(values, chance.uniform(0.1, 0.25)) for values in configs)
    dtypes = ", ".join([*(f"{name}: *{dtype}" for name in ("q", "k", "w", "dht", "do", "dv")), "g: *fp32"])
    values = {f"key.{flag}": "False" for flag in FLAGS} | {"key.V": str(v)}
    common = {"kernel": kernel, "source": "5" * 64, "toolchain": "triton 3.6.0 a3b8e7f12a490a69"}
    key = Key(common | {"gpu": "NVIDIA H100 80GB HBM3", "dtypes": dtypes} | values | parts)
    winner = min(trials, key=lambda each: each.ms).config
    name = f"library.ops.common.chunk_delta_h.{kernel}"
    return Tuning(key, winner, trials, {"list": winner}, created, False, 12.0, 0.5, name=name)
