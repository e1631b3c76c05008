"""The Engram layer of new language models: exact and fast on CPU, CUDA and WebGPU."""

from . import _native, ops
from ._batch import Batch
from ._checkpoint import Conversion, convert, inspect, synth
from ._devices import devices, get_num_threads, set_num_threads
from ._errors import CheckpointError, DeviceError
from ._from_arrays import Quantized
from ._hasher import Hasher
from ._layer import Layer, Pending
from ._overlay import Overlay
from ._packed import Packed
from ._state import State
from ._table import PendingLookup, Table

__version__ = _native.version()

__all__ = [
    "Batch",
    "CheckpointError",
    "Conversion",
    "DeviceError",
    "Hasher",
    "Layer",
    "Overlay",
    "Packed",
    "Pending",
    "PendingLookup",
    "Quantized",
    "State",
    "Table",
    "convert",
    "devices",
    "get_num_threads",
    "inspect",
    "ops",
    "set_num_threads",
    "synth",
]
