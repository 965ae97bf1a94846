"""The child process of the `prepare` setting, on a machine whose only GPU is a `SimulatedGpu`."""

from cachetune.tools.manifest import ahead
from tests.doubles.simulated import SimulatedGpu


def main(socket):
    ahead._first_gpu = SimulatedGpu
    ahead.main(socket)
