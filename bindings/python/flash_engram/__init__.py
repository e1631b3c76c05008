"""The Engram layer of new language models: exact and fast on CPU, CUDA and WebGPU."""

from . import _native, ops
from ._devices import devices, get_num_threads, set_num_threads
from ._errors import CheckpointError, DeviceError
from ._layer import Layer, Pending
from ._packed import Packed
from ._state import State

__version__ = _native.version()

__all__ = [
    "CheckpointError",
    "DeviceError",
    "Layer",
    "Packed",
    "Pending",
    "State",
    "devices",
    "get_num_threads",
    "ops",
    "set_num_threads",
]
