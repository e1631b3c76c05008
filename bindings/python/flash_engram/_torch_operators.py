"""The six operators of `fe.ops` as `torch.ops.flash_engram`, under the same names and keywords.

Each function here is a fake kernel: it gives results of the right shapes, and leaves all checks to
the real one. Its argument `a` holds the call's arguments.
"""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from . import ops
from ._packed import Packed

_NOT_IN_A_GRAPH = ("device", "out", "stream")
_ATTRIBUTE_TYPES = {int: "int", float: "float", str: "str"}


def _declare(parameter: inspect.Parameter) -> str:
    required = parameter.default is parameter.empty
    kind = _ATTRIBUTE_TYPES.get(parameter.annotation, "Tensor" if required else "Tensor?")
    return f"{kind} {parameter.name}" + ("" if required else f"={parameter.default!r}")


def _operator(
    results: str, kernel: Callable[..., Any] | None = None, more: tuple[str, ...] = ()
) -> Callable[[Callable[[SimpleNamespace], Any]], None]:
    """Defines the operator that the decorated fake kernel is named after.

    `more` declares optional arguments that only `kernel` takes.
    """

    def define(fake: Callable[[SimpleNamespace], Any]) -> None:
        function = getattr(ops, fake.__name__)
        parameters = inspect.signature(function).parameters.values()
        taken = [parameter for parameter in parameters if parameter.name not in _NOT_IN_A_GRAPH]
        defaults = {parameter.name: parameter.default for parameter in taken}
        defaults |= {declared.split()[-1]: None for declared in more}
        declared = [*map(_declare, taken), *(f"{declared}=None" for declared in more)]

        def named(given: tuple[Any, ...]) -> dict[str, Any]:
            """The dispatcher passes all by position, and drops defaults from the end."""
            return defaults | dict(zip(defaults, given, strict=False))

        operator = torch.library.custom_op(
            f"flash_engram::{fake.__name__}",
            lambda *given: (kernel or function)(**named(given)),
            mutates_args=(),
            schema=f"({', '.join(declared)}) -> {results}",
        )
        operator.register_fake(lambda *given: fake(SimpleNamespace(**named(given))))

    return define


def _hash_ids(a: SimpleNamespace) -> Tensor:
    return a.input_ids.new_empty(*a.input_ids.shape, (a.max_ngram_size - 1) * a.n_head_per_ngram)


@_operator("(Tensor, Tensor)")
def ngram_hash_mapping(a: SimpleNamespace) -> Any:
    return _hash_ids(a), a.input_ids.new_empty(a.input_ids.shape[0], a.max_ngram_size - 1)


@_operator("(Tensor, Tensor, Tensor?, Tensor?)")
def varlen_ngram_hash_mapping(a: SimpleNamespace) -> Any:
    sequences, past = a.cumulative_sequence_length.shape[0] - 1, a.max_ngram_size - 1
    new, capacity = a.input_ids.new_empty, a.state_update_capacity
    return (
        _hash_ids(a),
        new(sequences, past),
        None if a.segment_ids is None else new(sequences, past, dtype=torch.int32),
        new(sequences, capacity, past) if capacity else None,
    )


@_operator("(Tensor, Tensor?)")
def engram_gate(a: SimpleNamespace) -> Any:
    new, shape = a.key.new_empty, a.key.shape
    return new(shape), None if a.conv_norm_scale is None else new(shape)


def _gather(data_type: str | None, data_shape: list[int] | None, **given: Any) -> Tensor:
    """PyTorch has no arrays of 4 bits, so `data_type` and `data_shape` describe uint8 bytes."""
    if (data_type is None) != (data_shape is None):
        raise ValueError("data_type and data_shape: give both or neither")
    if data_shape is not None:
        given["data"] = Packed(given["data"], data_type, data_shape)
        if given["zero_points"] is not None:
            given["zero_points"] = Packed(given["zero_points"], data_type, given["scales"].shape)
    return ops.gather_block_quantized(**given)


@_operator("Tensor", _gather, more=("str? data_type", "SymInt[]? data_shape"))
def gather_block_quantized(a: SimpleNamespace) -> Any:
    shape = list(a.data.shape if a.data_shape is None else a.data_shape)
    if a.data_shape is None and a.data.dtype == torch.uint8:
        shape[-1] *= 8 // a.bits
    axis = a.gather_axis % len(shape)
    shape[axis : axis + 1] = a.indices.shape
    return a.data.new_empty(shape, dtype=a.scales.dtype)


@_operator("Tensor[]", lambda **given: list(ops.causal_conv_with_state(**given)))
def causal_conv_with_state(a: SimpleNamespace) -> Any:
    output, sequences, (channels, _, taps) = list(a.input.shape), a.input.shape[0], a.weight.shape
    output[2] = a.input_channels or output[2]
    length = a.state_length or (taps - 1) * a.dilation
    is_last = a.channels_last and a.state_channels_last
    state = [sequences, length, *output[2:]] if is_last else [sequences, channels, length]
    shapes = [output, [a.state_window, *state] if a.state_window else state]
    if a.state_update_capacity:
        shapes.append([sequences, a.state_update_capacity, channels])
    return [a.input.new_empty(shape) for shape in shapes]


@_operator("(Tensor, Tensor, Tensor?)")
def varlen_causal_conv_with_state(a: SimpleNamespace) -> Any:
    new, capacity = a.input.new_empty, a.state_update_capacity
    sequences, channels, _ = a.initial_state.shape
    update = new(sequences, capacity, channels) if capacity else None
    return new(a.input.shape), new(a.initial_state.shape), update
