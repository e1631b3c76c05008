"""Arrays of 4-bit elements, which NumPy and PyTorch cannot hold two to a byte."""

import math
from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np

from ._arguments import dtype_name, integer
from ._arrays import Array, Reinterpreted, describe

UNPACKED = {
    np.dtype(ml_dtypes.int4): "int4",
    np.dtype(ml_dtypes.uint4): "uint4",
    np.dtype(ml_dtypes.float4_e2m1fn): "float4e2m1",
}
"""NumPy's types with one such element in each byte."""

_NAMES = {spelled: name for dtype, name in UNPACKED.items() for spelled in (dtype.name, name)}


class Packed(Reinterpreted):
    """Bytes that hold "int4", "uint4" or "float4e2m1" elements as ONNX packs them: two to a byte
    over the flat array, low nibble first.

    `data` is `bytes` or a uint8 array of any shape and library, on the host or a GPU. It is
    borrowed if it is contiguous. `shape` counts elements.
    """

    def __init__(self, data: Array, dtype: Any, shape: Iterable[int]) -> None:
        name = dtype_name(dtype)
        if name not in _NAMES:
            raise ValueError(f"dtype: it is {name!r}, but must be 'int4', 'uint4' or 'float4e2m1'")
        if not isinstance(shape, Iterable):
            raise TypeError(f"shape: {shape!r} is not a tuple of sizes")
        self.dtype = _NAMES[name]
        self.shape = tuple(integer("shape", size) for size in shape)
        if any(size < 0 for size in self.shape):
            raise ValueError(f"shape: {self.shape} has a negative size")
        self.data = _contiguous(data)
        layout = describe("data", self.data)
        if layout.dtype not in ("uint8", "int8"):
            raise TypeError(f"data: the type is {layout.dtype}, but must be uint8")
        found, needed = math.prod(layout.shape), (math.prod(self.shape) + 1) // 2
        if found != needed:
            raise ValueError(
                f"data: it has {found} bytes, but {self.dtype} of shape {self.shape} needs {needed}"
            )

    @classmethod
    def from_array(cls, array: np.ndarray[Any, Any]) -> "Packed":
        """A packed copy of a NumPy array of `ml_dtypes.int4`, `uint4` or `float4_e2m1fn`."""
        if not isinstance(array, np.ndarray) or array.dtype not in UNPACKED:
            found = getattr(array, "dtype", type(array).__name__)
            raise TypeError(f"array: it is of {found}, but must be of a 4-bit type of ml_dtypes")
        codes = array.view(np.uint8).ravel()
        data = codes[::2] & 15
        data[: codes.size // 2] |= codes[1::2] << 4
        return cls(data, UNPACKED[array.dtype], array.shape)

    def __repr__(self) -> str:
        return f"Packed({type(self.data).__name__}, {self.dtype!r}, {self.shape})"


def _contiguous(data: Array) -> Array:
    if isinstance(data, bytes | bytearray | memoryview):
        return np.frombuffer(data, np.uint8)
    if hasattr(data, "contiguous"):
        return data.contiguous()
    if hasattr(data, "flags") and not data.flags.c_contiguous:
        return data.copy(order="C")
    return data
