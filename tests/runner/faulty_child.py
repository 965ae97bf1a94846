"""The isolated process on the stand-in driver. A launch's grid size picks its fault and its time.

FAULTS is JSON, such as {"4": "crash"}. Each launch adds a line of JSON to the file LAUNCHES.
"""

import collections
import json
import os
import signal
import time

from cachetune.runner.isolated import child
from cachetune.runtime import arguments
from cachetune.runtime.backends.gpu import GpuProgram
from tests.doubles.driver import DriverGpu

FAULTS = json.loads(os.environ["FAULTS"])
_counts = collections.Counter()


class FaultyGpu(DriverGpu):
    def settle(self, timeout):
        programs = self.last.grid[0]
        _counts[programs] += 1
        fault = FAULTS.get(str(programs))
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "crash" or (fault == "crash later" and _counts[programs] > 2):
            raise RuntimeError("CUDA error: an illegal memory access was encountered\nand some advice")
        if fault == "hang":
            time.sleep(600)
        if fault == "killed once" and not os.path.exists(mark := os.environ["LAUNCHES"] + ".killed"):
            open(mark, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return True

    def measure(self, samples, *, may_repeat=True):
        times = []
        for sample in samples:
            sample.before()
            sample.launch()
            self.settle(0)
            times.append(1 / self.last.grid[0])
        return times


def _noting(launch):
    def noted(program, grid, stream, values):
        tensors = {name: t for name, value in values.items() for t in arguments.tensors_in(value)}
        seen = {
            n: {"address": t.data_ptr(), "strides": t.stride(), "data": t.tolist()}
            for n, t in tensors.items()
        }
        line = {"pid": os.getpid(), "grid": grid[0], "tensors": seen}
        with open(os.environ["LAUNCHES"], "a") as file:
            file.write(json.dumps(line) + "\n")
        launch(program, grid, stream, values)
        for name in program.binary.access.writes:
            tensors[name].add_(1)

    return noted


def main(channel, image):
    FaultyGpu().plug_in()
    GpuProgram.launch = _noting(GpuProgram.launch)
    child.main(channel, image)
