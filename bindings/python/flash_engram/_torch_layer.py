"""The layer as a PyTorch module that `torch.compile` and CUDA graphs can hold."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _torch_layer_ops as ops
from ._arguments import StrPath, integer
from ._batch import Batch
from ._layer import Layer
from ._origin import Origin, local_path
from ._table import Table
from ._torch_tensors import needs_operator, note_write, torch_device

Integers: TypeAlias = Tensor | list[int]

_BATCH = frozenset(Batch.__annotations__)
_OF_THE_TABLE = ("shard", "cache_bytes", "shared_table", "overlay")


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
        self._options: dict[str, Any] = {}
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
        origin = Origin(local, layer)
        module = cls(Layer.load(local, layer, device, dtype, table, **options))
        if part == "layer":
            origin.note_table()
        module._origin, module._options = origin, options | {"layer": layer, "table": table}
        return module

    def _hold(self, layer: Layer, key: str | None = None) -> None:
        self.layer, self.key = layer, ops.register(layer, key)
        self.device, self.dtype = torch_device(layer), getattr(torch, layer.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `.to()`, `.cuda()` and `.half()` call on each module."""
        moved = fn(torch.empty(0, device=self.device, dtype=self.dtype))
        if (moved.device, moved.dtype) == (self.device, self.dtype):
            return self
        if self._origin is None:
            raise ValueError(
                f"this layer is {self.dtype} on {self.device}, and cannot become {moved.dtype} on "
                f"{moved.device}; only a module from EngramLayer.load can move"
            )
        if moved.device == self.device:
            same_rows = dict.fromkeys(_OF_THE_TABLE & self._options.keys())
            same_rows["table"] = self.layer.embedding
            again = self._load_again(self.layer.device, moved.dtype, **same_rows)
            self._hold(Layer(again._native))  # whose `embedding` gives the new dtype
            return self
        if self.layer.table == "host" and self._options["table"] in ("auto", "host"):
            # RAM may not hold the table twice. So once the move is known to be possible, the
            # module reads from the disk, and goes on doing so if the move is interrupted.
            on_disk = {"table": "disk", "shared_table": None}
            self._load_again(moved.device, moved.dtype, **on_disk)
            self._hold(self._load_again(self.layer.device, self.dtype, **on_disk), self.key)
        self._hold(self._load_again(moved.device, moved.dtype))
        return self

    def _load_again(self, device: Any, dtype: torch.dtype, **changes: Any) -> Layer:
        assert self._origin is not None
        layer = Layer.load(self._origin.path, device=device, dtype=dtype, **self._options | changes)
        self._origin.expect_unchanged()
        if layer.fingerprint != self.layer.fingerprint:
            raise self._origin.changed("the layer has another hash or other weights")
        return layer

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


def _is_tracked(given: object) -> bool:
    if not isinstance(given, Tensor):
        return False
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(given).tangent is not None:
        raise RuntimeError("FlashEngram computes no gradients, but an input has a tangent")
    return given.requires_grad
