"""The arguments that all of `fe.ops` share, in the form that native/ops.cpp takes."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from ._arguments import device_name, integer
from ._arrays import HOST, NUMPY_DTYPES, Array, Reinterpreted, current_stream, describe
from ._packed import UNPACKED, Packed

Out = Any
"""None, an array for the first result, or a tuple like the result."""

_PLAIN = (int, list, tuple, range)


def typed(name: str, value: Any, dtype: str) -> Array:
    """Python's integers have no width, so they take the one that the operator needs."""
    if not isinstance(value, _PLAIN):
        return value
    layout = describe(name, value)
    if layout.dtype != "int64":
        return value  # no integers: the plan says so
    wide = np.asarray(value, np.int64)
    narrow = wide.astype(NUMPY_DTYPES[dtype])
    if (lost := wide[narrow != wide]).size:
        raise ValueError(f"{name}: {lost[0]} does not fit {dtype}")
    return narrow


def like_ids(input_ids: Array, name: str, value: Any) -> Array:
    if isinstance(value, _PLAIN) and describe("input_ids", input_ids).dtype == "int32":
        return typed(name, value, "int32")
    return value


def flag(name: str, value: Any) -> int:
    """ONNX has integers for truth values."""
    return int(value) if isinstance(value, np.bool_) else integer(name, value)


def packed(array: Array) -> Array:
    if isinstance(array, np.ndarray) and array.dtype in UNPACKED:
        return Packed.from_array(array)
    return array


def outputs(out: Out, count: int, *, has_last: bool = True) -> tuple[Any, ...]:
    """One entry for each result. Unless it is given, a last one that does not apply is left out."""
    if not isinstance(out, tuple | list):
        entries = (out, None, None, None)[:count]
    elif len(out) == count:
        entries = tuple(out)
    else:
        raise ValueError(f"out: it has {len(out)} entries, but this operator has {count} results")
    return entries if has_last or entries[-1] is not None else (*entries[:-1], False)


def _cuda_index(arrays: Sequence[Array]) -> int:
    torch = sys.modules.get("torch")
    for array in arrays:
        if isinstance(array, Reinterpreted):
            array = array.data
        if array is None or type(array) is np.ndarray:
            continue
        if torch is not None and isinstance(array, torch.Tensor):
            if array.is_cuda:
                return array.get_device()
        elif hasattr(array, "__dlpack_device__"):
            kind, index = array.__dlpack_device__()
            if kind in (2, 13):  # DLPack's CUDA and managed memory
                return index
    return HOST


def call(
    arrays: tuple[Array, ...], results: tuple[Any, ...], device: Any, stream: int | None
) -> tuple[Any, ...]:
    if device is None:
        return results, None, current_stream(_cuda_index(arrays + results), stream)
    name = device_name(device)
    kind, _, number = name.partition(":")
    index = HOST
    if kind == "cuda":
        if number:
            # A number that names no GPU is the library's to report, and has no stream.
            torch = sys.modules.get("torch")
            exists = torch and number.isdecimal() and int(number) < torch.cuda.device_count()
            index = int(number) if exists else HOST
        else:
            index = max(_cuda_index(arrays + results), 0)
            name = f"cuda:{index}"
    return results, name, current_stream(index, stream)
