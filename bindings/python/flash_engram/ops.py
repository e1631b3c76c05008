"""The six operators of ONNX Runtime's `com.microsoft` domain that make up the Engram layer.

Inputs, attributes and defaults are ONNX Runtime's. Results are arrays of the first input's kind,
and one that does not apply is None. Every function also takes:

- `device`: by default the GPU that an array is on, or else "cpu".
- `out`: an array for the first result, or a tuple like the result, in which None asks for a new
  array and False leaves a result out. An output may be an input, so a state is updated in place.
- `stream`: the address of a CUDA stream; by default PyTorch's current one.
"""

from numbers import Real
from typing import Any

from . import _native
from ._arguments import device_name, text
from ._arrays import HOST, Array, current_stream
from ._op_call import Out, call, packed

__all__ = [
    "causal_conv_with_state",
    "check",
    "engram_gate",
    "gather_block_quantized",
    "ngram_hash_mapping",
    "varlen_causal_conv_with_state",
    "varlen_ngram_hash_mapping",
]

_NO_DENSE_ATTRIBUTES = (0, -1, 0, 0, 0)


def check(device: Any, *, wait: bool = True, stream: int | None = None) -> None:
    """Raises ValueError if an operator on this GPU met a bad value, as any later one would.

    Without `wait` it raises only what the host can see by now.
    """
    name = device_name(device)
    kind, _, number = name.partition(":")
    index = int(number or 0) if kind == "cuda" and (number.isdecimal() or not number) else HOST
    _native.check_operators(name, bool(wait), current_stream(index, stream))


def ngram_hash_mapping(
    input_ids: Array,
    multipliers: Array,
    vocab_sizes: Array,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    past_ids: Array = None,
    head_offsets: Array = None,
    eos_token_id: Array = None,
    segment_ids: Array = None,
    reset_on_eos: int = 0,
    device: Any = None,
    out: Out = None,
    stream: int | None = None,
) -> tuple[Array, Array]:
    """Hashes the n-grams of (B, S) ids. Returns `hash_ids, present_ids`."""
    arrays = (
        input_ids,
        multipliers,
        vocab_sizes,
        None,
        past_ids,
        head_offsets,
        eos_token_id,
        segment_ids,
        None,
        None,
    )
    attributes = (max_ngram_size, n_head_per_ngram, pad_id, reset_on_eos)
    where = call(arrays, out, device, stream)
    return _native.hash(where, arrays, False, *attributes, 0)


def varlen_ngram_hash_mapping(
    input_ids: Array,
    multipliers: Array,
    vocab_sizes: Array,
    cumulative_sequence_length: Array,
    *,
    max_ngram_size: int,
    n_head_per_ngram: int,
    pad_id: int,
    past_ids: Array = None,
    head_offsets: Array = None,
    eos_token_id: Array = None,
    segment_ids: Array = None,
    past_segment_ids: Array = None,
    capture_count: Array = None,
    reset_on_eos: int = 0,
    state_update_capacity: int = 0,
    device: Any = None,
    out: Out = None,
    stream: int | None = None,
) -> tuple[Array, Array, Array, Array]:
    """Hashes the n-grams of (T) ids, packed end to end.

    Returns `hash_ids, present_ids, present_segment_ids, state_update`. The third needs
    `segment_ids`, and the fourth a `state_update_capacity`.
    """
    arrays = (
        input_ids,
        multipliers,
        vocab_sizes,
        cumulative_sequence_length,
        past_ids,
        head_offsets,
        eos_token_id,
        segment_ids,
        past_segment_ids,
        capture_count,
    )
    attributes = (max_ngram_size, n_head_per_ngram, pad_id, reset_on_eos)
    where = call(arrays, out, device, stream)
    return _native.hash(where, arrays, True, *attributes, state_update_capacity)


def engram_gate(
    key: Array,
    query: Array,
    value: Array,
    key_norm_scale: Array,
    query_norm_scale: Array,
    *,
    conv_norm_scale: Array = None,
    epsilon: float = 1e-5,
    device: Any = None,
    out: Out = None,
    stream: int | None = None,
) -> tuple[Array, Array]:
    """Gates a (B, S, D) value by how well each (B, S, C, D) key and query agree.

    Returns `output, gated_value_normed`. The second needs `conv_norm_scale`.
    """
    if not isinstance(epsilon, float | Real):
        raise TypeError(f"epsilon: {epsilon!r} is not a number")
    arrays = (key, query, value, key_norm_scale, query_norm_scale, conv_norm_scale)
    return _native.gate(call(arrays, out, device, stream), arrays, float(epsilon))


def gather_block_quantized(
    data: Array,
    indices: Array,
    scales: Array,
    *,
    zero_points: Array = None,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
    out_of_range: str = "zero",
    device: Any = None,
    out: Out = None,
    stream: int | None = None,
) -> Array:
    """Gathers from block-quantized data: `(data - zero_point) * scale`, in the type of `scales`.

    4-bit data is a `Packed`. An index out of range gives zeros, or with `out_of_range="error"` a
    ValueError.
    """
    arrays = (packed(data), indices, scales, packed(zero_points))
    return _native.gather(
        call(arrays, out, device, stream),
        arrays,
        gather_axis,
        quantize_axis,
        block_size,
        bits,
        text("out_of_range", out_of_range),
    )[0]


def causal_conv_with_state(
    input: Array,
    weight: Array,
    *,
    bias: Array = None,
    past_state: Array = None,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
    state_channels_last: int = -1,
    state_length: int = 0,
    input_channels: int = 0,
    input_channel_offset: int = 0,
    state_update_capacity: int = 0,
    device: Any = None,
    out: Out = None,
    stream: int | None = None,
) -> tuple[Array, ...]:
    """A depthwise causal convolution of (B, channels, S), or (B, S, ...) with `channels_last`.

    Returns `output, present_state`, and with a `state_update_capacity` also `state_update`.
    The attributes after `state_window` need `channels_last`, an input of 3 axes, and no window.
    """
    arrays = (input, weight, None, bias, past_state, None)
    return _native.conv(
        call(arrays, out, device, stream),
        arrays,
        False,
        text("activation", activation),
        dilation,
        channels_last,
        state_update_capacity,
        state_window,
        state_channels_last,
        state_length,
        input_channels,
        input_channel_offset,
    )


def varlen_causal_conv_with_state(
    input: Array,
    weight: Array,
    cumulative_sequence_length: Array,
    initial_state: Array,
    *,
    bias: Array = None,
    capture_count: Array = None,
    activation: str = "none",
    dilation: int = 1,
    state_update_capacity: int = 0,
    device: Any = None,
    out: Out = None,
    stream: int | None = None,
) -> tuple[Array, Array, Array]:
    """A depthwise causal convolution of (T, channels), packed end to end.

    Returns `output, final_state, state_update`. The third needs a `state_update_capacity`.
    """
    arrays = (input, weight, cumulative_sequence_length, bias, initial_state, capture_count)
    return _native.conv(
        call(arrays, out, device, stream),
        arrays,
        True,
        text("activation", activation),
        dilation,
        0,
        state_update_capacity,
        *_NO_DENSE_ATTRIBUTES,
    )
