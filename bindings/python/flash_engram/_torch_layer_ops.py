"""The layer's calls as `torch.ops.flash_engram`.

An operator takes no Python object. So a layer is named by a key, and a state is its uint8 buffer,
whose mutation the compiler can see and order.
"""

import itertools
import weakref

import torch
from torch import Tensor

from ._layer import Layer
from ._state import State

_layers: weakref.WeakValueDictionary[str, Layer] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(layer: Layer) -> str:
    """A key for the layer, valid while it lives."""
    # Compiled graphs are cached on disk by their arguments, so the key holds what shapes a result.
    key = f"{next(_numbers)}:{layer.heads}x{layer.row_width}:{layer.dtype}"
    _layers[key] = layer
    return key


def _layer(key: str) -> Layer:
    layer = _layers.get(key)
    if layer is None:
        raise ValueError(f"layer: {key!r} names no layer; its module was moved or deleted")
    return layer


def view(key: str, buffer: Tensor, max_rollback: int, null_slot: int) -> State:
    return _layer(key).new_state(buffer.shape[0], max_rollback, buffer=buffer, null_slot=null_slot)


def forward(
    layer: str,
    input_ids: Tensor,
    hidden: Tensor,
    state: Tensor | None,
    max_rollback: int,
    null_slot: int,
    cu_seqlens: Tensor | None,
    slots: Tensor | None,
    mask: Tensor | None,
    has_state: Tensor | None,
    past_ids: Tensor | None,
    snapshot_targets: Tensor | None,
    snapshot_offsets: Tensor | None,
    rows: Tensor | None,
) -> Tensor:
    return _layer(layer)(
        input_ids,
        hidden,
        state=None if state is None else view(layer, state, max_rollback, null_slot),
        cu_seqlens=cu_seqlens,
        slots=slots,
        mask=mask,
        has_state=has_state,
        past_ids=past_ids,
        snapshot=(snapshot_targets, snapshot_offsets),
        rows=rows,
    )


forward_op = torch.library.custom_op("flash_engram::forward", forward, mutates_args=["state"])


@forward_op.register_fake
def _(layer: str, input_ids: Tensor, hidden: Tensor, *others: object) -> Tensor:
    return hidden.new_empty(hidden.shape)


@torch.library.custom_op("flash_engram::row_ids", mutates_args=[])
def row_ids(
    layer: str,
    input_ids: Tensor,
    state: Tensor | None,
    max_rollback: int,
    null_slot: int,
    cu_seqlens: Tensor | None,
    slots: Tensor | None,
    mask: Tensor | None,
    has_state: Tensor | None,
    past_ids: Tensor | None,
) -> Tensor:
    return _layer(layer).row_ids(
        input_ids,
        state=None if state is None else view(layer, state, max_rollback, null_slot),
        cu_seqlens=cu_seqlens,
        slots=slots,
        mask=mask,
        has_state=has_state,
        past_ids=past_ids,
    )


@row_ids.register_fake
def _(layer: str, input_ids: Tensor, *others: object) -> Tensor:
    return input_ids.new_empty((*input_ids.shape, _layer(layer).heads), dtype=torch.int64)


@torch.library.custom_op("flash_engram::lookup", mutates_args=[])
def lookup(layer: str, row_ids: Tensor) -> Tensor:
    return _layer(layer).lookup(row_ids)


@lookup.register_fake
def _(layer: str, row_ids: Tensor) -> Tensor:
    found = _layer(layer)
    return row_ids.new_empty((*row_ids.shape, found.row_width), dtype=getattr(torch, found.dtype))


# An operator without a result gets its fake kernel from PyTorch.


@torch.library.custom_op("flash_engram::reset", mutates_args=["state"])
def reset(layer: str, state: Tensor, max_rollback: int, null_slot: int, slots: Tensor) -> None:
    view(layer, state, max_rollback, null_slot).reset(slots)


@torch.library.custom_op("flash_engram::fork", mutates_args=["state"])
def fork(
    layer: str, state: Tensor, max_rollback: int, null_slot: int, sources: Tensor, targets: Tensor
) -> None:
    view(layer, state, max_rollback, null_slot).fork(sources, targets)


@torch.library.custom_op("flash_engram::rollback", mutates_args=["state"])
def rollback(
    layer: str, state: Tensor, max_rollback: int, null_slot: int, slots: Tensor, counts: Tensor
) -> None:
    view(layer, state, max_rollback, null_slot).rollback(slots, counts)


# The compiler traces a backward pass that may never run, so the error waits inside an operator.
@torch.library.custom_op("flash_engram::_refuse_gradient", mutates_args=[])
def _refuse_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    raise RuntimeError(
        "FlashEngram computes no gradients, but one was asked for through an Engram layer; "
        "freeze all that comes before the layer, or detach its input"
    )


@_refuse_gradient.register_fake
def _(gradient: Tensor, like: Tensor) -> Tensor:
    return torch.empty_like(like)


class NoGradient(torch.autograd.Function):
    """Ties a result to an input, so that a backward pass fails rather than skip the layer."""

    @staticmethod
    def forward(
        context: torch.autograd.function.FunctionCtx, out: Tensor, source: Tensor
    ) -> Tensor:
        context.save_for_backward(source)
        return out.clone()

    @staticmethod
    def backward(
        context: torch.autograd.function.FunctionCtx, gradient: Tensor
    ) -> tuple[Tensor, Tensor]:
        return gradient, _refuse_gradient(gradient, *context.saved_tensors)
