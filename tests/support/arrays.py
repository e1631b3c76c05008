"""Arrays on their way to a device and back."""

from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (lets NumPy find its types by name)
import numpy as np

from .webgpu import callers_device


def to_torch(array, device="cpu"):
    """A copy of a NumPy array of any type, those of ml_dtypes too."""
    import torch

    bits = torch.from_numpy(np.array(array, order="C").view(f"i{array.itemsize}"))
    return bits.to(device).view(getattr(torch, array.dtype.name))


def to_numpy(array):
    if isinstance(array, np.ndarray):
        return array
    if type(array).__module__ == "flash_engram.webgpu":
        return array.numpy()
    import torch

    bits = array.detach().cpu().view(getattr(torch, f"int{8 * array.element_size()}"))
    return bits.numpy().view(str(array.dtype).removeprefix("torch."))


@dataclass(frozen=True)
class Place:
    """Where a test keeps its arrays: in NumPy, or (`resident`) on the device."""

    device: str
    resident: bool = False

    def put(self, value):
        """Moves an array or a list, or each of a tuple or a dict. All else stays as it is."""
        if isinstance(value, dict):
            return {name: self.put(item) for name, item in value.items()}
        if isinstance(value, tuple):
            return tuple(self.put(item) for item in value)
        if isinstance(value, list):
            value = np.array(value) if value else np.zeros(0, np.int64)
        if self.resident and isinstance(value, np.ndarray):
            if self.device.startswith("webgpu"):
                return callers_device().array(value)
            return to_torch(value, self.device)
        return value

    def call(self, function, *arguments, **keywords):
        """Calls with every array in this place, and brings the results back to NumPy."""
        result = function(*self.put(arguments), **self.put(keywords))
        if isinstance(result, tuple):
            return tuple(None if item is None else to_numpy(item) for item in result)
        return None if result is None else to_numpy(result)
