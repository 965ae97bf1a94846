"""A GPU for machines without one: real compiles, the interpreter for launches, and a scripted clock."""

from cachetune.compiler import builds
from cachetune.runtime.backends import selection
from cachetune.runtime.backends.interpreter import InterpretedProgram, Interpreter


class SimulatedProgram(InterpretedProgram):
    def launch(self, grid, stream, values):
        self.gpu.launched.append(dict(values))
        self.gpu.on_launch(self, values)
        if self.gpu.executes:
            super().launch(grid, stream, values)


class SimulatedGpu(Interpreter):
    """`cost(settings)` gives a config's milliseconds from its kwargs and options.

    With `compiles` binaries go through the real pool and store; without it only the front end runs.
    Without `executes` launches are only noted in `launched`.
    """

    steady = True

    def __init__(self, cost=lambda settings: 1.0, name="Simulated H100", compiles=False, executes=True):
        self.cost, self.name, self.compiles, self.executes = cost, name, compiles, executes
        self.launched, self.timed = [], []
        self.is_capturing, self.drains = False, 0
        self.on_launch = lambda program, values: None

    def submit(self, variant, config, settings, priority):
        submit = builds.submit if self.compiles else super().submit
        return submit(variant, config, settings, priority)

    def load(self, build, *, trial=False):
        program = SimulatedProgram(build)
        program.gpu = self
        return program

    def measure(self, samples, *, may_repeat=True):
        """Launches each candidate once a round, which is enough to show what trials do to memory."""
        times, seen = [], set()
        for sample in samples:
            candidate = getattr(sample, "sample", sample).candidate
            if candidate not in seen or not may_repeat:
                seen.add(candidate)
                super().measure([sample])
            self.timed.append(candidate.config)
            times.append(self.cost(candidate.config.all_kwargs()))
        return times

    def capturing(self, stream):
        return self.is_capturing

    def drain(self):
        self.drains += 1

    def plug_in(self, patch=setattr):
        """Make this the backend of every call. In a test, pass `monkeypatch.setattr`."""
        patch(selection, "select", lambda kernel, wanted: self)
        return self
