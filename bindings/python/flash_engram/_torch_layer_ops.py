"""The calls of a layer, a table and a hasher as `torch.ops.flash_engram`.

An operator takes no Python object. So each of those is named by a key, and a state is its uint8
buffer, whose mutation the compiler can see and order.
"""

import secrets
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._arguments import pair
from ._batch import Batch, Tokens
from ._layer import Layer
from ._loaded import Loaded
from ._state import State
from ._table import Table

# Callers give these by position, so their order is fixed. Any other array of a Batch follows them.
_FIRST = "cu_seqlens slots mask has_state past_ids snapshot_targets snapshot_offsets rows"
_ARRAYS = [
    name
    for name in dict.fromkeys([*_FIRST.split(), *Batch.__annotations__])
    if name not in ("state", "snapshot")
]
TOKENS = list(Tokens.__annotations__)
_STATE_AND_ARRAYS = "state, SymInt max_rollback, SymInt null_slot, " + ", ".join(
    f"Tensor? {name}=None" for name in _ARRAYS
)


class _View(NamedTuple):
    """The State on one buffer. It lasts as long as that tensor and the layer both do."""

    state: State
    layout: tuple[Any, ...]
    watcher: weakref.ref[Tensor]


_named: weakref.WeakValueDictionary[str, Loaded] = weakref.WeakValueDictionary()
_views: weakref.WeakKeyDictionary[Layer, dict[int, _View]] = weakref.WeakKeyDictionary()


def register(loaded: Loaded, key: str | None = None) -> str:
    """A key that is valid while `loaded` lives.

    It is random, because exported programs and cached graphs carry keys into other processes.
    """
    key = key or secrets.token_hex(16)
    _named[key] = loaded
    return key


def named(key: str) -> Any:
    loaded = _named.get(key)
    if loaded is None:
        raise ValueError(
            f"layer: {key!r} names no layer or table of this process; its module was moved or "
            "deleted, or the program was traced in another process"
        )
    return loaded


def view(key: str, buffer: Tensor, max_rollback: int, null_slot: int) -> State:
    layer, at = named(key), id(buffer)
    views = _views.get(layer)
    if views is None:
        views = _views.setdefault(layer, {})
    # PyTorch may give a tensor other memory at any time, as share_memory_ and resize_ do.
    held = buffer.untyped_storage().nbytes()
    layout = buffer.data_ptr(), held, buffer.shape, buffer.stride(), max_rollback, null_slot
    found = views.get(at)
    if found is not None and found.layout == layout:
        return found.state
    steps = zip(buffer.shape, buffer.stride(), strict=True)
    needed = buffer.storage_offset() + sum((size - 1) * step for size, step in steps) + 1
    if held < needed:
        raise ValueError(f"state: its storage was cut to {held} bytes, but it needs {needed}")
    # The State borrows an alias, or it would keep the tensor, and so itself, alive.
    alias = buffer.data.squeeze(-1)  # a cache of transformers has one more axis
    state = layer.new_state(len(buffer), max_rollback, buffer=alias, null_slot=null_slot)
    owner = weakref.ref(layer)

    def forget(_: object) -> None:
        if (alive := owner()) is not None:
            _views[alive].pop(at, None)

    views[at] = _View(state, layout, weakref.ref(buffer, forget))
    return state


def as_tensor(values: Any) -> Any:
    if values is None or hasattr(values, "__torch_function__"):
        return values
    return torch.tensor(values, device="cpu", dtype=None if len(values) else torch.int64)


def operands(batch: Mapping[str, Any]) -> list[Tensor | None]:
    """A Batch's arrays, as the operators take them."""
    given = dict(batch)
    if given.get("snapshot") is not None:
        halves = pair("snapshot", given["snapshot"], "(targets, offsets)")
        given["snapshot_targets"], given["snapshot_offsets"] = halves
    return [as_tensor(given.get(name)) for name in _ARRAYS]


def _batch(
    key: str, state: Tensor | None, max_rollback: int, null_slot: int, *arrays: Tensor | None
) -> dict[str, Any]:
    """The reverse of `operands`. The dispatcher drops those at the end that are None."""
    slots = None if state is None else view(key, state, max_rollback, null_slot)
    return dict(zip(_ARRAYS, arrays, strict=False), state=slots)


def _operator(name: str, arguments: str, *mutated: str) -> Callable[[Callable[..., Tensor]], Any]:
    schema = f"(str layer, {arguments} {_STATE_AND_ARRAYS}) -> Tensor"
    return torch.library.custom_op(f"flash_engram::{name}", mutates_args=mutated, schema=schema)


@_operator("forward", "Tensor input_ids, Tensor hidden, Tensor(a!)?", "state")
def forward(layer: str, input_ids: Tensor, hidden: Tensor, *batch: Any) -> Tensor:
    return named(layer)(input_ids, hidden, **_batch(layer, *batch))


@forward.register_fake
def _(layer: str, input_ids: Tensor, hidden: Tensor, *batch: object) -> Tensor:
    return hidden.new_empty(hidden.shape)


@_operator("row_ids", "Tensor input_ids, Tensor?")
def row_ids(layer: str, input_ids: Tensor, *batch: Any) -> Tensor:
    return named(layer).row_ids(input_ids, **_batch(layer, *batch))


@torch.library.custom_op(
    "flash_engram::hash_tokens",
    mutates_args=[],
    schema=f"(str layer, Tensor input_ids, {', '.join(f'Tensor? {n}' for n in TOKENS)}) -> Tensor",
)
def hash_tokens(layer: str, input_ids: Tensor, *tokens: Tensor | None) -> Tensor:
    return named(layer)(input_ids, **dict(zip(TOKENS, tokens, strict=True)))


@hash_tokens.register_fake
@row_ids.register_fake
def _(layer: str, input_ids: Tensor, *batch: object) -> Tensor:
    return input_ids.new_empty((*input_ids.shape, named(layer).heads), dtype=torch.int64)


@torch.library.custom_op("flash_engram::lookup", mutates_args=[])
def lookup(layer: str, row_ids: Tensor) -> Tensor:
    return named(layer).lookup(row_ids)


@lookup.register_fake
def _(layer: str, row_ids: Tensor) -> Tensor:
    found = named(layer)
    width = found.width if isinstance(found, Table) else found.row_width
    return row_ids.new_empty((*row_ids.shape, width), dtype=getattr(torch, found.dtype))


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


@torch.library.custom_op("flash_engram::_no_gradient", mutates_args=[])
def no_gradient(out: Tensor, source: Tensor) -> Tensor:
    """Ties a result to an input, so that a backward pass fails rather than skip the layer.

    It is an operator, since a tracer would keep only the forward half of an autograd.Function.
    """
    return out.clone()


@no_gradient.register_fake
def _(out: Tensor, source: Tensor) -> Tensor:
    return torch.empty_like(out)


# The compiler traces a backward pass that may never run, so the error waits inside an operator.
@torch.library.custom_op("flash_engram::_refuse_gradient", mutates_args=[])
def _refuse_gradient(gradient: Tensor, like: Tensor) -> Tensor:
    raise RuntimeError(
        "FlashEngram computes no gradients, but one was asked for through a fused Engram layer; "
        "freeze all that comes before the layer, or detach its input"
    )


@_refuse_gradient.register_fake
def _(gradient: Tensor, like: Tensor) -> Tensor:
    return torch.empty_like(like)


no_gradient.register_autograd(
    lambda context, gradient: (gradient, _refuse_gradient(gradient, *context.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)
