"""The cache on disk, with its locks, mounts and remote. Imports neither Triton nor torch."""

from cachetune.store.layered import Store, open_store
from cachetune.store.locks import device_turn

__all__ = ["Store", "device_turn", "open_store"]
