"""Random edits between random calls launch what a fresh tuner and Triton's own `Autotuner` launch."""

import random

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner, Heuristics

import cachetune
from cachetune.runtime.dispatch import native
from tests.doubles.simulated import SimulatedGpu

SCALE = tl.constexpr(1)
TABLE = tl.constexpr([1])
OPTIONS = ("num_warps", "num_stages", "maxnreg")
OUT = torch.zeros(4)
STOCK_RUN = Autotuner.run


def body(out, n, BLOCK: tl.constexpr, TAG: tl.constexpr, EXTRA: tl.constexpr = 0):
    tl.store(out, BLOCK * SCALE + TABLE[0] + EXTRA)


def cost(settings):
    """No two configs come close, as each has a tag of its own."""
    rank = (settings["BLOCK"] + 2 * settings["num_warps"]) * 32 + settings["TAG"]
    return 1.05**rank / 100


def globals_now():
    return SCALE.value, tuple(TABLE.value)


class Built(dict):
    n_regs = n_spills = 0


class TellingGpu(SimulatedGpu):
    """A launch returns what its program was built from. With `direct`, C launches on the stand-in driver."""

    def __init__(self, direct):
        super().__init__(cost, executes=False)
        self.direct = direct

    def load(self, build, *, trial=False):
        program, variant = super().load(build), build.variant
        constants = {name: variant.named_constants[name] for name in ("BLOCK", "TAG", "EXTRA")}
        options = {name: getattr(variant.options, name) for name in (*OPTIONS, "debug")}
        program.compiled = Built(**constants, **options, globals=globals_now())
        if self.direct:
            program.function = native.extension.Function(1, 32, 0, 0, b"Pi")
        return program


class StockFunction:
    """Stands for the jitted function under Triton's tuner, and returns what it would have launched."""

    def __init__(self, jit):
        self.jit, self.fn, self.arg_names = jit, jit.fn, jit.arg_names

    def run(self, *args, grid, warmup, EXTRA=0, **kwargs):
        for hook in self.jit.pre_run_hooks:
            hook(*args, **kwargs)
        named = {name: kwargs.get(name) for name in ("BLOCK", "TAG", *OPTIONS)}
        self.last = {**named, "EXTRA": EXTRA, "debug": bool(self.jit.debug), "globals": globals_now()}
        return self.last


class Shifted(triton.Config):
    shift = 0

    def all_kwargs(self):
        return {**super().all_kwargs(), "num_stages": 1 + Shifted.shift}


class World:
    """Our tuner and Triton's, which share their configs and are edited alike."""

    def __init__(self, style, layered, rng):
        self.style, self.rng, self.log, self.tags, self.pins = style, rng, [], iter(range(32)), []
        self.jit = triton.jit(body)
        self.function = StockFunction(self.jit)
        self.layers = [self.jit, self.function]
        if layered:
            values = {"EXTRA": lambda args: args["n"] % 2}
            self.layers = [Heuristics(fn, fn.arg_names, values) for fn in self.layers]
        self.ours = self.make([self.config() for _ in range(3)])
        self.stock = Autotuner(self.layers[1], self.jit.arg_names, self.ours.configs, [], None, None)
        self.stock.keys = getattr(self.ours, "keys", [])
        self.stock.do_bench = lambda call, quantiles: [call() or cost(self.function.last)] * 3
        self.held, self.basis, self.outdated = self.ours[(1,)], None, set()

    def make(self, configs):
        if self.style == "cached_autotune":
            return cachetune.CachingAutotuner(self.layers[0], None, configs)
        decorator = cachetune.autotune if self.style == "autotune" else triton.autotune
        return decorator(configs, ["n"])(self.layers[0])

    def config(self):
        kind = Shifted if self.rng.random() < 0.15 else triton.Config
        return kind({"BLOCK": self.rng.randrange(4), "TAG": next(self.tags)}, num_warps=1)

    def hook(self):
        name = self.rng.random()
        return lambda *args, **kwargs: self.log.append(name)

    def assign(self, name, value):
        setattr(self.ours, name, value)
        setattr(self.stock, name, value)

    def some_config(self):
        best = getattr(self.ours, "best_config", None)
        return best if best is not None and self.rng.random() < 0.7 else self.rng.choice(self.ours.configs)

    def edit_kwarg(self):
        self.some_config().kwargs["BLOCK"] = self.rng.randrange(4)

    def edit_kwargs(self):
        config = self.some_config()
        config.kwargs = {**config.kwargs, "BLOCK": self.rng.randrange(4)}

    def edit_kwarg_names(self):
        kwargs = self.some_config().kwargs
        if kwargs.pop("EXTRA", None) is None:
            kwargs["EXTRA"] = 7

    def edit_option(self):
        name = self.rng.choice(OPTIONS)
        setattr(self.some_config(), name, self.rng.choice([None, 64] if name == "maxnreg" else [1, 2]))

    def edit_hook(self):
        self.some_config().pre_hook = self.rng.choice([None, self.hook()])

    def edit_subclass(self):
        Shifted.shift = 1 - Shifted.shift

    def edit_list_item(self):
        self.ours.configs[self.rng.randrange(len(self.ours.configs))] = self.config()

    def edit_list_length(self):
        listed = self.ours.configs
        if len(listed) > self.rng.randint(1, 3):
            del listed[self.rng.randrange(len(listed))]
        else:
            listed.insert(0, self.config())

    def edit_list(self):
        self.assign("configs", self.ours.configs[::-1])

    def edit_debug(self):
        self.jit.debug = not self.jit.debug

    def edit_pre_run_hooks(self):
        self.jit.pre_run_hooks = [] if self.jit.pre_run_hooks else [self.hook()]

    def edit_global(self):
        globals()["SCALE"] = tl.constexpr(3 - SCALE.value)

    def edit_global_contents(self):
        TABLE.value[0] = 3 - TABLE.value[0]

    def edit_heuristics(self):
        number = self.rng.randrange(3)
        values = {"EXTRA": lambda args: number}
        if not isinstance(self.layers[0], Heuristics):
            return
        in_place = self.rng.random() < 0.5
        for layer in self.layers:
            layer.values.update(values) if in_place else setattr(layer, "values", values)

    def edit_fn(self):
        bare = [self.jit, self.function]
        layered = [Heuristics(fn, fn.arg_names, {"EXTRA": lambda args: 5}) for fn in bare]
        self.layers = self.rng.choice([bare, bare, layered])
        self.ours.fn, self.stock.fn = self.layers

    def keyed_clear(self):
        self.ours.cache.clear()
        self.stock.cache.clear()

    def keyed_replace(self):
        keep = self.rng.random() < 0.5
        for tuner in (self.ours, self.stock):
            tuner.cache = dict(tuner.cache) if keep else {}

    def some_key(self):
        return (*[self.rng.choice([2, 3])] * len(self.ours.keys), "torch.float32")

    def keyed_delete(self):
        key = self.some_key()
        for tuner in (self.ours, self.stock):
            tuner.cache.pop(key, None)

    def keyed_pin(self):
        key = self.some_key()
        self.pins.append(self.config())
        self.ours.cache[key] = self.stock.cache[key] = self.pins[-1]

    def keyed_pruning(self):
        def halve(configs, named, **keywords):
            return sorted(configs, key=lambda config: config.kwargs["TAG"])[len(configs) // 2 :]

        choices = {
            "early_config_prune": [None, halve],
            "perf_model": [None, lambda TAG, **rest: -TAG],
            "configs_top_k": [1.0, 1, 2],
        }
        name = self.rng.choice(list(choices))
        self.assign(name, self.rng.choice(choices[name]))

    def keyed_keys(self):
        keys = [] if self.ours.keys else ["n"]
        if self.rng.random() < 0.5:
            self.ours.keys[:] = keys
        else:
            self.assign("keys", keys)

    def edits(self):
        prefixes = ("edit_",) if self.style == "cached_autotune" else ("edit_", "keyed_")
        return [name for name in vars(World) if name.startswith(prefixes)]

    def forget_in_stock(self):
        """Where cachetune chooses again and Triton would not: the documented differences."""
        stock = self.stock
        listed = [config.kwargs["TAG"] for config in stock.configs]
        pruning = (stock.early_config_prune, stock.perf_model, repr(stock.configs_top_k))
        basis = (globals_now(), listed, pruning)
        self.outdated = set(stock.cache) if basis != self.basis else self.outdated
        self.basis = basis

    def launched(self, launch, n):
        """What the last launch of a call was, with the hooks that ran for it."""
        launch(OUT, n)
        self.log.clear()
        return launch(OUT, n), list(self.log)

    def expected(self, n):
        """What Triton launches, and a fresh tuner that has to agree."""
        stock = self.stock
        self.forget_in_stock()
        key = (*[n] * len(stock.keys), "torch.float32")
        kept = stock.cache.get(key) if len(stock.configs) > 1 else stock.configs[0]
        if len(stock.configs) > 1 and not any(kept is pin for pin in self.pins):
            if key in self.outdated or not any(kept is config for config in stock.configs):
                stock.cache.pop(key, None)
                kept = None
            self.outdated.discard(key)
        fresh = self.make(list(stock.configs) if kept is None else [kept])
        for name in ("early_config_prune", "perf_model", "configs_top_k"):
            setattr(fresh, name, getattr(stock, name))
        return self.launched(lambda *args: STOCK_RUN(stock, *args, grid=(1,), warmup=False), n), fresh

    def check_call(self):
        n = self.rng.choice([2, 3])
        launch = self.rng.choice([self.held, self.ours[(1,)]])
        expected, fresh = self.expected(n)
        assert launch(OUT, n) == expected[0]
        assert self.launched(launch, n) == expected
        assert self.ours.best_config is self.stock.best_config
        assert self.launched(fresh[(1,)], n) == expected


@pytest.mark.parametrize("path", ["c", "python routes", "no extension"])
@pytest.mark.parametrize("style", ["autotune", "install", "cached_autotune"])
@pytest.mark.parametrize("layered", [False, True])
def test_random_edits_and_calls(driver, monkeypatch, counted, path, style, layered):
    TellingGpu(direct=path == "c").plug_in(monkeypatch.setattr)
    monkeypatch.setitem(globals(), "SCALE", tl.constexpr(1))
    monkeypatch.setitem(globals(), "TABLE", tl.constexpr([1]))
    monkeypatch.setattr(Shifted, "shift", 0)
    rng = random.Random(f"{path} {style} {layered}")
    with monkeypatch.context() as patch:
        if path == "no extension":
            patch.setattr(native, "extension", None)
        cachetune.install()
        try:
            world = World(style, layered, rng)
            edits = world.edits() * (4 if path == "c" else 1)
            for edit in rng.sample(edits, len(edits)):
                getattr(world, edit)()
                for _ in range(rng.choice([0, 1, 2, 2])):
                    world.check_call()
        finally:
            cachetune.uninstall()
    assert (counted.direct_launches > 0) == (path == "c")
