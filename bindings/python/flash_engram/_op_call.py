"""The arguments that all of `fe.ops` share, in the form that native/ops.cpp takes."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arguments import device_name, integer
from ._arrays import DLPACK_CUDA, HOST, Array, Reinterpreted, current_stream, describe
from ._packed import UNPACKED, Packed

Out = Any
"""None, an array for the first result, or a tuple like the result."""

_NOT_ON_A_GPU = frozenset([np.ndarray, type(None), int, bool, list])


def attribute(name: str, value: Any) -> int:
    """ONNX has integers for truth values too."""
    return int(value) if isinstance(value, np.bool_) else integer(name, value)


def narrowed(name: str, values: Any) -> Array:
    """Python's integers as int32."""
    if describe(name, values).dtype != "int64":
        return values  # the plan names any other type
    wide = np.asarray(values, np.int64)
    narrow = wide.astype(np.int32)
    if (lost := wide[narrow != wide]).size:
        raise ValueError(f"{name}: {lost[0]} does not fit int32")
    return narrow


def packed(array: Array) -> Array:
    if isinstance(array, np.ndarray) and array.dtype in UNPACKED:
        return Packed.from_array(array)
    return array


def _cuda_index(arrays: Sequence[Array]) -> int:
    if _NOT_ON_A_GPU.issuperset(map(type, arrays)):
        return HOST
    torch = sys.modules.get("torch")
    for array in arrays:
        if isinstance(array, Reinterpreted):
            array = array.data
        if torch is not None and isinstance(array, torch.Tensor):
            if array.is_cuda:
                return array.get_device()
        elif hasattr(array, "__dlpack_device__"):
            kind, index = array.__dlpack_device__()
            if kind in DLPACK_CUDA:
                return index
    return HOST


def call(arrays: tuple[Array, ...], out: Out, device: Any, stream: int | None) -> tuple[Any, ...]:
    """Chooses the stream, and which GPU plain "cuda" means."""
    index = _cuda_index(arrays + (tuple(out) if isinstance(out, (tuple, list)) else (out,)))
    if device is None:
        return out, None, current_stream(index, stream)
    name = device_name(device)
    kind, _, number = name.partition(":")
    if name == "cuda":
        index = max(index, 0)
        name = f"cuda:{index}"
    elif kind == "cuda" and number.isdecimal() and (torch := sys.modules.get("torch")):
        # A number that names no GPU has no stream, and is the library's to report.
        index = int(number) if int(number) < torch.cuda.device_count() else HOST
    return out, name, current_stream(index, stream)
