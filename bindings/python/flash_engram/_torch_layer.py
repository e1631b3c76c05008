"""The layer as a PyTorch module that `torch.compile` and CUDA graphs can hold."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _torch_layer_ops as ops
from ._arguments import StrPath, integer
from ._batch import Batch
from ._errors import CheckpointError
from ._layer import Layer
from ._origin import Origin, local_path
from ._table import Table
from ._torch_tensors import needs_operator, note_write, torch_device

Integers: TypeAlias = Tensor | list[int]

_BATCH = frozenset(Batch.__annotations__)
_OF_THE_TABLE = ("shard", "cache_bytes", "shared_table")


@dataclass(eq=False)
class EngramState:
    """`flash_engram.State` in a tensor. A copy of a row is a fork, and zeros are a new sequence."""

    __module__ = "flash_engram.torch"

    key: str
    """That of the module whose layer wrote it."""
    buffer: Tensor
    """(slots, bytes) uint8 on the layer's device."""
    max_rollback: int = 0
    null_slot: int = -1

    def _operands(self) -> tuple[str, Tensor, int, int]:
        return self.key, self.buffer, self.max_rollback, self.null_slot

    def reset(self, slots: Integers) -> None:
        ops.reset(*self._operands(), ops.as_tensor(slots))

    def fork(self, sources: Integers, targets: Integers) -> None:
        ops.fork(*self._operands(), ops.as_tensor(sources), ops.as_tensor(targets))

    def rollback(self, slots: Integers, counts: Integers) -> None:
        ops.rollback(*self._operands(), ops.as_tensor(slots), ops.as_tensor(counts))

    def save(self, slot: int) -> bytes:
        return ops.view(*self._operands()).save(slot)

    def restore(self, slot: int, data: bytes) -> None:
        note_write("state", self.buffer)
        ops.view(*self._operands()).restore(slot, data)


class EngramLayer(torch.nn.Module):
    """A `flash_engram.Layer` as a module for inference. It has no parameters."""

    __module__ = "flash_engram.torch"

    layer: Layer
    key: str
    """Names the layer to the operators in `torch.ops.flash_engram`."""
    device: torch.device
    dtype: torch.dtype

    def __init__(self, layer: Layer) -> None:
        if not isinstance(layer, Layer):
            raise TypeError(f"layer: {type(layer).__name__} is not a Layer; see EngramLayer.load")
        super().__init__()
        self._origin: Origin | None = None
        self._open: Callable[..., Layer] | None = None
        self._hold(layer)

    @classmethod
    def load(
        cls,
        path: StrPath,
        layer: int | None = None,
        device: Any = "cpu",
        dtype: Any = None,
        table: str | Table = "auto",
        **options: Any,
    ) -> "EngramLayer":
        """Takes what `Layer.load` takes. `.to()` then loads the layer again where it is wanted."""
        part = "dense" if isinstance(table, Table) else "layer"
        local = local_path(path, part=part, layer=layer, token_map=options.get("token_map"))
        of_table = {
            k: v for k, v in options.items() if k in (*_OF_THE_TABLE, "threads", "progress")
        }
        origin = Origin(local, layer, placement=table, **of_table) if part == "layer" else None
        module = cls(Layer.load(local, layer, device, dtype, table, **options))
        of_mixer = {k: v for k, v in options.items() if k not in (*_OF_THE_TABLE, "overlay")}
        module._origin = origin
        module._open = functools.partial(Layer.load, local, layer, **of_mixer)
        return module

    def _hold(self, layer: Layer, key: str | None = None) -> None:
        self.layer, self.key = layer, ops.register(layer, key)
        self.device, self.dtype = torch_device(layer), getattr(torch, layer.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `.to()`, `.cuda()` and `.half()` call on each module."""
        moved = fn(torch.empty(0, device=self.device, dtype=self.dtype))
        if (moved.device, moved.dtype) == (self.device, self.dtype):
            return self
        if self._open is None or (self._origin is None and moved.device != self.device):
            raise ValueError(
                f"this layer is {self.dtype} on {self.device}, and cannot become {moved.dtype} on "
                f"{moved.device}; only a layer and a table from EngramLayer.load can move"
            )
        if self._origin is not None:
            self._origin.expect_unchanged()
        if self._origin is None or moved.device == self.device:
            self._hold(self._around(self.layer.embedding, moved.dtype))
            return self
        for table in self._origin.move(self.layer.embedding, moved.device):
            if torch_device(table) == moved.device:
                self._hold(self._around(table, moved.dtype))
            else:
                self._hold(self._around(table, self.dtype), self.key)
        return self

    def _around(self, table: Table, dtype: torch.dtype) -> Layer:
        """This layer once more, with that table."""
        assert self._open is not None
        layer = self._open(device=table.device, dtype=dtype, table=table)
        if layer.fingerprint != self.layer.fingerprint:
            raise CheckpointError(
                "the checkpoint has changed since it was loaded: the layer has another hash or "
                "other weights"
            )
        return with_own_rows(layer)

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

    def _state_in(self, batch: dict[str, Any]) -> tuple[Any, int, int]:
        """Checks the batch's names, and gives its state as operands."""
        for name in batch:
            if name not in _BATCH:
                raise TypeError(f"{name}: a batch has no such argument")
        state = batch.get("state")
        if state is None:
            return None, 0, -1
        if not isinstance(state, EngramState):
            raise TypeError(f"state: {type(state).__name__} is not from this module's new_state")
        if state.key != self.key:
            raise ValueError("state: it was made by another layer, or before this one was moved")
        return state.buffer, state.max_rollback, state.null_slot

    def forward(self, input_ids: Tensor, hidden: Tensor, **batch: Any) -> Tensor:
        """`hidden` plus the memory term, as a `Layer` gives it. A backward pass is an error.

        `batch` is a `flash_engram.Batch` whose state is an `EngramState`.
        """
        state, rows = self._state_in(batch), batch.get("rows")
        tracked = [x for x in (hidden, rows) if _is_tracked(x)]
        if tracked:
            hidden, batch["rows"] = hidden.detach(), None if rows is None else rows.detach()
        if needs_operator(hidden) or needs_operator(input_ids):
            out = ops.forward(self.key, input_ids, hidden, *state, *ops.operands(batch))
        else:
            if state[0] is not None:
                batch["state"] = ops.view(self.key, *state)
                note_write("state", state[0])
            out = self.layer(input_ids, hidden, **batch)
        for source in tracked if torch.is_grad_enabled() else ():
            out = ops.no_gradient(out, source)
        return out

    def row_ids(self, input_ids: Tensor, **batch: Any) -> Tensor:
        return ops.row_ids(self.key, input_ids, *self._state_in(batch), *ops.operands(batch))

    def lookup(self, row_ids: Tensor) -> Tensor:
        return ops.lookup(self.key, row_ids)

    def extra_repr(self) -> str:
        return repr(self.layer)


def with_own_rows(layer: Layer) -> Layer:
    """A layer that was given its table, whose `embedding` gives rows in the layer's dtype."""
    return Layer(layer._native, layer.embedding._view(layer._native.table()))


def _is_tracked(given: object) -> bool:
    if not isinstance(given, Tensor):
        return False
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(given).tangent is not None:
        raise RuntimeError("FlashEngram computes no gradients, but an input has a tangent")
    return given.requires_grad
