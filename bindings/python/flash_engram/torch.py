"""The layer as a PyTorch module that `torch.compile` and CUDA graphs can hold."""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import _torch_layer_ops as ops
from . import _torch_operators  # noqa: F401  (defines them)
from ._arguments import StrPath, integer, pair
from ._arrays import HOST
from ._layer import Layer

__all__ = ["EngramLayer", "EngramState"]

Integers: TypeAlias = Tensor | list[int]


def _tensor(values: Any) -> Tensor | None:
    if values is None or isinstance(values, Tensor):
        return values
    return torch.tensor(values, device="cpu", dtype=None if len(values) else torch.int64)


def _torch_device(layer: Layer) -> torch.device:
    index = layer._cuda_index
    return torch.device("cpu") if index == HOST else torch.device("cuda", index)


@dataclass(eq=False)
class EngramState:
    """`flash_engram.State` in a tensor. A copy of a row is a fork, and zeros are a new sequence."""

    key: str
    """That of the module whose layer wrote it."""
    buffer: Tensor
    """(slots, bytes) uint8 on the layer's device."""
    max_rollback: int = 0
    null_slot: int = -1

    def _operands(self) -> tuple[str, Tensor, int, int]:
        return self.key, self.buffer, self.max_rollback, self.null_slot

    def reset(self, slots: Integers) -> None:
        ops.reset(*self._operands(), _tensor(slots))

    def fork(self, sources: Integers, targets: Integers) -> None:
        ops.fork(*self._operands(), _tensor(sources), _tensor(targets))

    def rollback(self, slots: Integers, counts: Integers) -> None:
        ops.rollback(*self._operands(), _tensor(slots), _tensor(counts))

    def save(self, slot: int) -> bytes:
        return ops.view(*self._operands()).save(slot)

    def restore(self, slot: int, data: bytes) -> None:
        ops.view(*self._operands()).restore(slot, data)


class EngramLayer(torch.nn.Module):
    """A `flash_engram.Layer` as a module for inference. It has no parameters."""

    layer: Layer
    key: str
    """Names the layer to the operators in `torch.ops.flash_engram`."""
    device: torch.device
    dtype: torch.dtype

    def __init__(self, layer: Layer) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"layer: {type(layer).__name__} is not a Layer; see EngramLayer.load")
        super().__init__()
        self._reopen: Callable[..., Layer] | None = None
        self._hold(layer)

    @classmethod
    def load(
        cls,
        path: StrPath,
        layer: int | None = None,
        device: Any = "cpu",
        dtype: Any = None,
        table: str = "auto",
        **options: Any,
    ) -> "EngramLayer":
        """Takes what `Layer.load` takes. `.to()` then loads the layer again where it is wanted."""
        module = cls(Layer.load(path, layer, device, dtype, table, **options))
        lasting = os.path.abspath(path) if os.path.exists(path) else path
        module._reopen = functools.partial(Layer.load, lasting, layer, table=table, **options)
        return module

    def _hold(self, layer: Layer) -> None:
        self.layer, self.key = layer, ops.register(layer)
        self.device, self.dtype = _torch_device(layer), getattr(torch, layer.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `.to()`, `.cuda()` and `.half()` call on each module."""
        moved = fn(torch.empty(0, device=self.device, dtype=self.dtype))
        if (moved.device, moved.dtype) == (self.device, self.dtype):
            return self
        if self._reopen is None:
            raise ValueError(
                f"this layer is {self.dtype} on {self.device}, and cannot become {moved.dtype} on "
                f"{moved.device}; only a module from EngramLayer.load can move"
            )
        before = {"device": self.layer.device, "dtype": self.dtype}
        device = before["device"] if moved.device == self.device else moved.device
        del self.layer  # first, so that the table is never held twice
        try:
            self._hold(self._reopen(device=device, dtype=moved.dtype))
        except BaseException:
            self._hold(self._reopen(**before))
            raise
        return self

    def new_state(
        self, slots: int = 1, max_rollback: int = 0, *, null_slot: int | None = None
    ) -> EngramState:
        """The history for `slots` running sequences."""
        if integer("slots", slots) < 1:
            raise ValueError(f"slots: {slots} is less than 1")
        shape = (slots, self.layer.state_bytes(max_rollback))
        buffer = torch.zeros(shape, dtype=torch.uint8, device=self.device)
        # The compiler's own CUDA graphs mutate an input only if it never moves.
        torch._dynamo.mark_static_address(buffer)
        return EngramState(self.key, buffer, max_rollback, -1 if null_slot is None else null_slot)

    def _state_operands(self, state: EngramState | None) -> tuple[Tensor | None, int, int]:
        if state is None:
            return None, 0, -1
        if not isinstance(state, EngramState):
            raise TypeError(f"state: {type(state).__name__} is not from this module's new_state")
        if state.key != self.key:
            raise ValueError("state: it was made by another layer, or before this one was moved")
        return state.buffer, state.max_rollback, state.null_slot

    def forward(
        self,
        input_ids: Tensor,
        hidden: Tensor,
        *,
        cu_seqlens: Integers | None = None,
        state: EngramState | None = None,
        slots: Integers | None = None,
        mask: Tensor | None = None,
        has_state: Integers | None = None,
        past_ids: Tensor | None = None,
        snapshot: tuple[Integers, Integers] | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """`hidden` plus the memory term, as a `Layer` gives it. A backward pass is an error."""
        at = (None, None) if snapshot is None else pair("snapshot", snapshot, "(targets, offsets)")
        batch = [_tensor(given) for given in (cu_seqlens, slots, mask, has_state, past_ids, *at)]
        # The dispatcher takes as long as the layer does on a GPU, so only a compiler is sent there.
        call: Any = ops.forward_op if torch.compiler.is_compiling() else ops.forward
        tracked = [x for x in (hidden, rows) if isinstance(x, Tensor) and x.requires_grad]
        if tracked:
            hidden, rows = hidden.detach(), None if rows is None else rows.detach()
        out = call(self.key, input_ids, hidden, *self._state_operands(state), *batch, rows)
        for source in tracked if torch.is_grad_enabled() else ():
            out = ops.NoGradient.apply(out, source)
        return out

    def row_ids(
        self,
        input_ids: Tensor,
        *,
        cu_seqlens: Integers | None = None,
        state: EngramState | None = None,
        slots: Integers | None = None,
        mask: Tensor | None = None,
        has_state: Integers | None = None,
        past_ids: Tensor | None = None,
    ) -> Tensor:
        batch = [_tensor(given) for given in (cu_seqlens, slots, mask, has_state, past_ids)]
        return ops.row_ids(self.key, input_ids, *self._state_operands(state), *batch)

    def lookup(self, row_ids: Tensor) -> Tensor:
        return ops.lookup(self.key, row_ids)

    def extra_repr(self) -> str:
        return repr(self.layer)
