"""What keeps a comparison fair: new ids, cold caches, and equal answers."""

from pathlib import Path
from typing import Any

import numpy as np


class FreshIds:
    """`ids` is one array, on the host or a CUDA device, that each call fills with new ids.

    Repeated ids would find their rows in a cache, and hide the cost of fetching them.
    """

    def __init__(self, shape: tuple[int, ...], below: int, device: str = "cpu") -> None:
        self._below = below
        # Seeded by the system: a second case must not meet the first one's rows.
        self._random = np.random.default_rng()
        self.ids: Any = np.empty(shape, np.int64)
        if device.startswith("cuda"):
            import torch

            self.ids = torch.empty(shape, dtype=torch.int64, device=device)
        self()

    def __call__(self) -> None:
        if isinstance(self.ids, np.ndarray):
            self.ids[...] = self._random.integers(self._below, size=self.ids.shape)
        else:
            self.ids.random_(self._below)


class CacheFlusher:
    """Each call pushes weights out of the CPU's caches, by reading twice their size."""

    def __init__(self) -> None:
        sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        kibibytes = max((int(size.read_text().rstrip("K\n")) for size in sizes), default=65536)
        self._words = np.ones(2 * kibibytes * 1024 // 8, np.int64)

    def __call__(self) -> None:
        self._words[::8].sum()  # one word of each cache line


def _float32(array: Any) -> np.ndarray:
    if hasattr(array, "detach"):
        return array.detach().float().cpu().numpy().ravel()
    return np.asarray(array, np.float32).ravel()


def expect_close(peer: str, ours: Any, theirs: Any, bound: float) -> float:
    """The relative L2 difference of two NumPy or PyTorch arrays. An error above the bound."""
    expected = _float32(theirs)
    difference = float(np.linalg.norm(_float32(ours) - expected) / np.linalg.norm(expected))
    if not difference <= bound:
        raise AssertionError(f"{peer} differs from us by {difference:.3g}; the bound is {bound}")
    return difference
