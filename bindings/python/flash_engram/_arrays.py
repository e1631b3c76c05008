"""Arrays of any library on their way in, and results of the same kind on their way out.

PyTorch is only ever looked up in `sys.modules`: whoever holds a tensor has imported it.
"""

import abc
import sys
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from . import _native
from ._arguments import integer

Array = Any
"""A NumPy array, a PyTorch tensor, or anything with `__dlpack__`. Integers may also be a list."""

HOST = -1
"""The CUDA index of what is not on a CUDA device."""

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    dtype.name: dtype
    for dtype in map(
        np.dtype,
        [
            *("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
            *("bool", "float16", "float32", "float64"),
            ml_dtypes.bfloat16,
            ml_dtypes.float8_e4m3fn,
            ml_dtypes.float8_e4m3fnuz,
            ml_dtypes.float8_e5m2,
            ml_dtypes.float8_e5m2fnuz,
            ml_dtypes.float8_e8m0fnu,
        ],
    )
}

_CODES = {dtype: _native.dtype_code(name) for name, dtype in NUMPY_DTYPES.items()}
_PLAIN = (list, tuple, range, int, np.generic)
DLPACK_CUDA = (2, 13)  # device and managed memory
_DLPACK_DEFAULT_STREAM = 1


class Layout(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    cuda_index: int


class Reinterpreted:
    """A contiguous array, read as another type and shape. A subclass checks that they fit."""

    data: Array
    dtype: str
    shape: tuple[int, ...]


class WebGpuArray(abc.ABC):
    """What this module needs of `webgpu.Array`, whose module imports the `wgpu` package."""

    @abc.abstractmethod
    def _empty(self, shape: tuple[int, ...], dtype: str) -> Array: ...

    @abc.abstractmethod
    def _fields(self, name: str) -> list[Any]: ...


def describe(name: str, array: Array) -> Layout:
    """The type, shape and place of any array. Errors begin with `name`."""
    return Layout(*_native.describe(name, array))


def current_stream(cuda_index: int, chosen: int | None = None) -> int:
    """The caller's choice, else PyTorch's current stream on this device, else the default one."""
    if chosen is not None:
        if integer("stream", chosen) < 0:
            raise ValueError(f"stream: {chosen} is not the address of a CUDA stream")
        return chosen
    if cuda_index == HOST:
        return 0
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return 0
    stream: int = torch._C._cuda_getCurrentRawStream(cuda_index)
    return stream


def empty(like: Array, shape: tuple[int, ...], dtype: str) -> Array:
    """A contiguous array of the same kind as `like`, on the same device."""
    if isinstance(like, Reinterpreted):
        like = like.data
    if isinstance(like, (np.ndarray, *_PLAIN)):
        return np.empty(shape, NUMPY_DTYPES[dtype])
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(like, torch.Tensor):
        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)
    if isinstance(like, WebGpuArray):
        return like._empty(shape, dtype)
    return _empty_foreign(like, shape, dtype)


def empty_rows(name: str, ids: Array, width: int, dtype: str) -> Array:
    """`empty` with a row for each element of `ids`, which is the argument `name`."""
    return empty(ids, (*describe(name, ids).shape, width), dtype)


def empty_like(name: str, like: Array) -> Array:
    """`empty` with the shape and type of `like`, which is the argument `name`."""
    if type(like) is np.ndarray and like.dtype.isnative:
        return np.empty(like.shape, like.dtype)
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(like, torch.Tensor):
        return torch.empty_like(like, memory_format=torch.contiguous_format)
    layout = describe(name, like)
    return empty(like, layout.shape, layout.dtype)


def _empty_foreign(like: Array, shape: tuple[int, ...], dtype: str) -> Array:
    library: Any
    if hasattr(like, "__array_namespace__"):
        library = like.__array_namespace__()
    else:
        library = sys.modules.get(type(like).__module__.partition(".")[0])
    if hasattr(library, "empty") and hasattr(library, dtype):
        # CuPy takes no device: it allocates on its current one.
        where = {"device": like.device} if hasattr(like, "to_device") else {}
        return library.empty(shape, dtype=getattr(library, dtype), **where)
    if like.__dlpack_device__()[0] in DLPACK_CUDA:
        raise TypeError(f"out: it is required, as no {type(like).__name__} can be allocated here")
    return np.empty(shape, NUMPY_DTYPES[dtype])


def export(name: str, array: Array, stream: int, written: bool) -> Any:
    """Turns what native code cannot read as it is into one of the forms in array.cpp."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        from ._torch_tensors import export_tensor

        return export_tensor(name, array, written)
    if isinstance(array, np.ndarray):
        return _export_numpy(name, array, written)
    if isinstance(array, Reinterpreted):
        return export(name, array.data, stream, written), array.dtype, array.shape
    if isinstance(array, WebGpuArray):
        return array._fields(name)
    if isinstance(array, _PLAIN) and not written:
        return _export_numpy(name, _from_plain(name, array), written)
    if hasattr(array, "__dlpack__"):
        return _export_dlpack(name, array, stream, written)
    raise TypeError(
        f"{name}: {type(array).__name__} is not an array of NumPy, PyTorch or another "
        "library with DLPack"
    )


def _export_numpy(name: str, array: np.ndarray[Any, Any], written: bool) -> np.ndarray[Any, Any]:
    if array.dtype in _CODES and array.flags.aligned:
        return array
    dtype = NUMPY_DTYPES.get(array.dtype.name)
    if dtype is None:
        raise TypeError(f"{name}: the type {array.dtype} is not supported")
    if written:
        raise ValueError(f"{name}: the array must be aligned, and in this machine's byte order")
    return array.astype(dtype)


def _from_plain(name: str, values: Any) -> np.ndarray[Any, Any]:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    # NumPy makes floats of an empty list.
    return array if array.size else array.astype(np.int64)


def _export_dlpack(name: str, array: Array, stream: int, written: bool) -> Any:
    # A result must not go into a copy.
    options: dict[str, Any] = {"copy": False} if written else {}
    if array.__dlpack_device__()[0] in DLPACK_CUDA:
        options["stream"] = stream or _DLPACK_DEFAULT_STREAM
    try:
        return array.__dlpack__(max_version=(1, 1), **options)
    except TypeError as error:
        raise TypeError(f"{name}: a {type(array).__name__} lacks DLPack 1: {error}") from None


_native.connect(np.ndarray, _CODES, export)
