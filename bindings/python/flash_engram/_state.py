"""The history of running sequences."""

from typing import NoReturn

import numpy as np

from . import _native
from ._arguments import integer
from ._arrays import Array, current_stream


def _several(values: Array) -> Array:
    return [values] if isinstance(values, int | np.integer) else values


class State:
    """One slot for each running sequence. `Layer.new_state` makes it.

    A state belongs to one thread at a time. Slots and counts are a number, a list, or an array on
    the host or the layer's device. Negative slots are skipped.
    """

    __module__ = "flash_engram"

    def __init__(self, native: _native.State, slots: int, max_rollback: int, cuda_index: int):
        self._native = native
        self._slots = slots
        self._max_rollback = max_rollback
        self._cuda_index = cuda_index

    @property
    def slots(self) -> int:
        """How many sequences it holds."""
        return self._slots

    @property
    def max_rollback(self) -> int:
        """The most tokens that a slot can forget."""
        return self._max_rollback

    def reset(self, slots: Array, *, stream: int | None = None) -> None:
        """Makes the slots new."""
        self._native.reset(_several(slots), current_stream(self._cuda_index, stream))

    def fork(self, sources: Array, targets: Array, *, stream: int | None = None) -> None:
        """Copies slots. Every source is read before any target is written."""
        stream = current_stream(self._cuda_index, stream)
        self._native.fork(_several(sources), _several(targets), stream)

    def rollback(self, slots: Array, counts: Array, *, stream: int | None = None) -> None:
        """Forgets the last `counts[i]` tokens of `slots[i]`.

        A slot's allowance rises by one a token, up to `max_rollback`, and falls with each rollback.
        """
        stream = current_stream(self._cuda_index, stream)
        self._native.rollback(_several(slots), _several(counts), stream)

    def save(self, slot: int, *, stream: int | None = None) -> bytes:
        """A slot in a form that any device restores for the same layer. Waits for the device."""
        return self._native.save(integer("slot", slot), current_stream(self._cuda_index, stream))

    def restore(
        self, slot: int, data: bytes | bytearray | memoryview, *, stream: int | None = None
    ) -> None:
        """Puts back what `save` gave. Data that is damaged or from another layer is refused."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data: {type(data).__name__} is not the bytes that save returns")
        stream = current_stream(self._cuda_index, stream)
        self._native.restore(integer("slot", slot), bytes(data), stream)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a State cannot be copied or pickled; use fork, or save and restore")

    def __repr__(self) -> str:
        return f"State(slots={self.slots}, max_rollback={self.max_rollback})"
