"""Arrays that stay on a WebGPU device between calls, in buffers of the `wgpu` package."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import EllipsisType
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import ffi
from wgpu.backends.wgpu_native.extras import set_instance_extras

from . import _native
from ._arguments import dtype_name
from ._arrays import NUMPY_DTYPES, WebGpuArray

__all__ = ["Array", "Device", "request_adapter"]

_NumPy = np.ndarray[Any, Any]
_USAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST


def _handle_of(name: str, holder: Any, kind: type) -> int:
    if not isinstance(holder, kind):
        raise TypeError(f"{name}: {type(holder).__name__} is not a wgpu.{kind.__name__}")
    if holder._internal is None:  # type: ignore[attr-defined]
        raise ValueError(f"{name}: it has been released")
    return int(ffi.cast("uintptr_t", holder._internal))  # type: ignore[attr-defined]


def request_adapter() -> Any:
    """The fastest `wgpu.GPUAdapter`, found without starting OpenGL.

    Mesa's OpenGL makes the symbols of its LLVM global, after which importing Triton, as
    transformers does, crashes the process.
    """
    with contextlib.suppress(RuntimeError):  # wgpu has started, with the backends it was given
        set_instance_extras(backends=["Primary"])
    return wgpu.gpu.request_adapter_sync(power_preference="high-performance")


class Device:
    """A `wgpu.GPUDevice` that layers and operators can run on, as `device=name`.

    Without one, it opens the fastest adapter. The library keeps it until the process ends.
    """

    def __init__(self, device: Any = None) -> None:
        if device is None:
            device = request_adapter().request_device_sync()
        self.wgpu = device
        self.index = _native.webgpu_add_device(_handle_of("device", device, wgpu.GPUDevice))
        self.name = f"webgpu:{self.index}"

    def wait(self) -> None:
        """Returns when all that was given to the device's queue is done."""
        self.wgpu.queue.submit([])  # writes start only with a submission
        self.wgpu._poll_wait()

    def empty(self, shape: tuple[int, ...], dtype: Any) -> "Array":
        """An array in a new buffer, which WebGPU fills with zeros."""
        dtype = dtype_name(dtype)
        if dtype not in NUMPY_DTYPES:
            raise TypeError(f"dtype: {dtype} is not one of {', '.join(NUMPY_DTYPES)}")
        size = math.prod(shape) * NUMPY_DTYPES[dtype].itemsize
        buffer = self.wgpu.create_buffer(size=max(size + -size % 4, 4), usage=_USAGE)
        return Array(self, buffer, tuple(shape), dtype)

    def array(self, values: Any) -> "Array":
        """A copy of a NumPy array."""
        values = np.asarray(values, order="C")
        array = self.empty(values.shape, values.dtype.name)
        data = values.astype(NUMPY_DTYPES[array.dtype], copy=False).reshape(-1).view(np.uint8)
        if data.size:
            words = np.pad(data, (0, -data.size % 4)) if data.size % 4 else data
            self.wgpu.queue.write_buffer(array.buffer, 0, words)
        return array


@dataclass(frozen=True, eq=False)
class Array(WebGpuArray):
    """Part of a `wgpu.GPUBuffer` with the STORAGE usage, from byte `offset` on.

    `strides` count elements; without them the array is row-major and has no gaps.
    """

    device: Device
    buffer: Any
    shape: tuple[int, ...]
    dtype: str
    offset: int = 0
    strides: tuple[int, ...] | None = None

    def numpy(self) -> _NumPy:
        """Waits for the device, and gives a copy. The buffer needs the COPY_SRC usage."""
        return self._within(self.device.wgpu.queue.read_buffer(self.buffer)).copy()

    @property
    def T(self) -> "Array":
        """A view with the axes reversed."""
        return self._view(np.transpose)

    def reshape(self, *shape: Any) -> "Array":
        """A view of an array that is row-major and has no gaps."""

        def reshaped(layout: _NumPy) -> _NumPy:
            if not layout.flags.c_contiguous:
                raise ValueError(f"reshape: the strides {self.strides} would need a copy")
            return layout.reshape(*shape)

        return self._view(reshaped)

    def __getitem__(self, index: Any) -> "Array":
        """A view, by integers and slices."""
        items = index if isinstance(index, tuple) else (index,)
        items = tuple(int(item) if isinstance(item, np.integer) else item for item in items)
        if not all(type(item) in (int, slice, EllipsisType) for item in items):
            raise TypeError(f"index: {index} must consist of integers and slices")
        return self._view(lambda layout: layout[items if ... in items else (*items, ...)])

    def _view(self, change: Callable[[_NumPy], _NumPy]) -> "Array":
        """NumPy works out the layout, on a stand-in whose memory must never be touched."""
        strides = self.strides or [math.prod(self.shape[i + 1 :]) for i in range(len(self.shape))]
        whole = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, strides)
        part = change(whole)
        skipped = (part.ctypes.data - whole.ctypes.data) * NUMPY_DTYPES[self.dtype].itemsize
        return replace(self, shape=part.shape, offset=self.offset + skipped, strides=part.strides)

    def __setitem__(self, index: Any, values: Any) -> None:
        """Takes the whole buffer through the host, so it is not for a serving loop."""
        data = self.device.wgpu.queue.read_buffer(self.buffer)
        self._within(data)[index] = values.numpy() if isinstance(values, Array) else values
        self.device.wgpu.queue.write_buffer(self.buffer, 0, data)

    def _within(self, data: Any) -> _NumPy:
        dtype = NUMPY_DTYPES[self.dtype]
        strides = self.strides and tuple(stride * dtype.itemsize for stride in self.strides)
        return np.ndarray(self.shape, dtype, data, self.offset, strides)

    def _empty(self, shape: tuple[int, ...], dtype: str) -> "Array":
        return self.device.empty(shape, dtype)

    def _fields(self, name: str) -> list[Any]:
        handle = _handle_of(name, self.buffer, wgpu.GPUBuffer)
        # wgpu-native aborts on either.
        if self.buffer.map_state != "unmapped":
            raise ValueError(f"{name}: its buffer is mapped; unmap it first")
        if self.buffer._device is not self.device.wgpu:
            raise ValueError(f"{name}: its buffer belongs to another device")
        if self.strides is not None and len(self.strides) != len(self.shape):
            raise ValueError(f"{name}: the strides {self.strides} do not fit {self.shape}")
        # The last keeps the buffer alive.
        return [handle, self.offset, self.device.index, self.dtype, self.shape, self.strides, self]
