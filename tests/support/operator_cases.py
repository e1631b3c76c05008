"""Seeded cases of each operator, which cross its options. A keyword fixes one choice."""

import ml_dtypes
import numpy as np

from .operators import Case

FLOAT8 = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
FLOAT_CODES = (*FLOAT8, "float4_e2m1fn")
CODES = (*FLOAT_CODES, "int4", "uint4", "uint8")
EOS = 3


def int32(*values):
    return np.array(values, np.int32)


def offsets_of(lengths):
    return np.cumsum([0, *lengths], dtype=np.int32)


def _pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _maybe(rng, value, always=False):
    return value if rng.random() < 0.6 or always else None


def _lengths(rng):
    return [_pick(rng, 1, 1, 2, 3, 5, 17, 70) for _ in range(rng.integers(1, 6))]


def _captures(rng, sequences, always):
    capacity = _pick(rng, 1, 3, 8) if rng.random() < 0.6 or always else 0
    counts = rng.integers(-1, 11, sequences, np.int32) if capacity else None
    return {"state_update_capacity": capacity, "capture_count": counts}


def hash_case(seed, *, packed=False, lengths=None, order=None, dtype=None, everything=False):
    """`everything` gives every optional input."""
    rng = np.random.default_rng(seed)
    dtype = dtype or _pick(rng, "int32", "int64")
    order, per_order = order or _pick(rng, 2, 3, 3, 4, 7), _pick(rng, 1, 2, 3, 8)
    heads, most = (order - 1) * per_order, np.iinfo(dtype).max
    lengths = lengths or _lengths(rng)
    shape = sum(lengths) if packed else (len(lengths), lengths[0])
    state = (len(lengths), order - 1)

    def up_to(top, size, signed=True):
        return rng.integers(-top - 1 if signed else 1, top, size, dtype, endpoint=True)

    def tokens(size):
        ids = up_to(_pick(rng, 9, 250_000, most), size, signed=rng.random() < 0.3)
        return np.where(rng.random(size) < 0.15, EOS, ids).astype(dtype)

    def segments(size):
        return np.cumsum(rng.random(size) < 0.2, -1, np.int32) % 2 - 1

    sizes = up_to(_pick(rng, 5, 1000, 20_000_000, 2**31 - 1, most), heads, signed=False)
    offsets = up_to(_pick(rng, 10**8, most), heads, signed=packed)
    if not packed:  # where ONNX Runtime refuses an offset that is negative or wraps
        offsets = np.minimum(offsets, most - sizes)
    arguments = {
        "input_ids": tokens(shape),
        "multipliers": up_to(_pick(rng, 99, most >> 18, most), order + rng.integers(2), seed % 2),
        "vocab_sizes": sizes,
        "past_ids": _maybe(rng, tokens(state), everything),
        "head_offsets": _maybe(rng, offsets, everything),
        "eos_token_id": _maybe(rng, np.array(EOS, dtype), everything),
        "segment_ids": _maybe(rng, segments(shape), everything),
        "max_ngram_size": order,
        "n_head_per_ngram": per_order,
        "pad_id": _pick(rng, 0, -2, 7),
        "reset_on_eos": int(everything or rng.random() < 0.7),
    }
    if not packed:
        return Case("NGramHashMapping", arguments)
    if arguments["segment_ids"] is not None:
        arguments["past_segment_ids"] = _maybe(rng, segments(state), everything)
    arguments["cumulative_sequence_length"] = offsets_of(lengths)
    return Case("VarlenNGramHashMapping", arguments | _captures(rng, len(lengths), everything))


def _normal(rng, dtype, *shape):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def gate_case(seed, dtype="float32", *, shape=None, everything=False):
    rng = np.random.default_rng(seed)
    sizes = (_pick(rng, 1, 2), _pick(rng, 1, 3, 9), _pick(rng, 1, 2, 4, 5))
    b, s, c, d = shape or (*sizes, _pick(rng, 7, 16, 40, 64, 129, 256))
    arguments = {
        "key": _normal(rng, dtype, b, s, c, d),
        "query": _normal(rng, dtype, b, s, c, d),
        "value": _normal(rng, dtype, b, s, d),
        "key_norm_scale": _normal(rng, dtype, c, d),
        "query_norm_scale": _normal(rng, dtype, c, d),
        "conv_norm_scale": _maybe(rng, _normal(rng, dtype, c, d), everything),
    }
    return Case("EngramGate", arguments | _pick(rng, {}, {"epsilon": 1e-6}, {"epsilon": 0.5}))


def random_codes(rng, dtype, shape):
    """Every code is as likely as any other, NaN included."""
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    return rng.integers(16 if "4" in dtype.name[:6] else 256, size=shape, dtype=np.uint8).view(
        dtype
    )


def gather_case(seed, codes, dtype="float32", *, shape=None, broadcast=None, **attributes):
    """`broadcast` names the axes on which the scales have a size of 1."""
    rng = np.random.default_rng(seed)
    is_float, is_bytes = codes in FLOAT_CODES, codes == "uint8"
    rank = len(shape) if shape else _pick(rng, 2, 2, 2, 3, 3, 4)
    chosen = {
        "gather_axis": 0 if is_bytes or rng.random() < 0.5 else int(rng.integers(-rank, rank)),
        "quantize_axis": -1 if is_bytes or rng.random() < 0.5 else int(rng.integers(-rank, rank)),
        "block_size": _pick(rng, 16, 16, 32, 128, *[0] * is_float),
        "bits": _pick(rng, 2, 4, 8) if is_bytes else 4,
    } | attributes
    axis = chosen["quantize_axis"] % rank
    if not shape:
        shape = [_pick(rng, 1, 2, 3, 5, 9) for _ in range(rank)]
        shape[axis] = _pick(rng, 1, 15, 16, 33, 64, 70, 160)
    per_byte = 8 // chosen["bits"] if is_bytes else 1
    blocks = [*shape[:-1], shape[-1] * per_byte]
    blocks[axis] = -(-blocks[axis] // (chosen["block_size"] or blocks[axis]))
    if broadcast is None:
        broadcast = [a for a in range(rank) if is_float and a != axis and rng.random() < 0.4]
    blocks = [1 if a in broadcast else size for a, size in enumerate(blocks)]
    zeros = random_codes(rng, codes, (*blocks[:-1], -(-blocks[-1] // per_byte)))
    rows = shape[chosen["gather_axis"]]
    index_shape = _pick(rng, (), (1,), (2,), (7,), (2, 5))
    arguments = {
        "data": random_codes(rng, codes, shape),
        "indices": rng.integers(-rows - 1, rows + 1, index_shape, _pick(rng, "int32", "int64")),
        "scales": _normal(rng, dtype, *blocks),
        "zero_points": None if is_float else _maybe(rng, zeros),
    }
    return Case("GatherBlockQuantized", arguments | chosen)


def conv_case(
    seed, dtype="float32", *, layout=None, lengths=None, channels=None, taps=None, everything=False
):
    """`layout` is "first", "last" or "packed", and `taps` the kernel's size and its dilation."""
    rng = np.random.default_rng(seed)
    layout = layout or _pick(rng, "first", "last")
    lengths = lengths or _lengths(rng)
    channels = channels or _pick(rng, 1, 3, 8, 18, 64, 70)
    kernel, dilation = taps or (_pick(rng, 1, 2, 4, 4, 5), _pick(rng, 1, 2, 3))
    b, s, history = len(lengths), lengths[0], (kernel - 1) * dilation
    arguments = {
        "weight": _normal(rng, dtype, channels, 1, kernel),
        "bias": _maybe(rng, _normal(rng, dtype, channels), everything),
        "activation": _pick(rng, "none", "silu", "swish"),
        "dilation": dilation,
    }
    if layout == "packed":
        arguments["input"] = _normal(rng, dtype, sum(lengths), channels)
        arguments["initial_state"] = _normal(rng, dtype, b, channels, history)
        arguments["cumulative_sequence_length"] = offsets_of(lengths)
        return Case("VarlenCausalConvWithState", arguments | _captures(rng, b, everything))
    if layout == "last":
        split = (2, channels // 2) if channels % 2 == 0 and rng.random() < 0.5 else (channels,)
        shapes = (b, s, *split), (b, history, *split)
    else:
        shapes = (b, channels, s), (b, channels, history)
    arguments["input"] = _normal(rng, dtype, *shapes[0])
    arguments["past_state"] = _maybe(rng, _normal(rng, dtype, *shapes[1]), everything)
    return Case("CausalConvWithState", arguments | {"channels_last": int(layout == "last")})


def window_case(seed, dtype="float32", *, window=None, **choices):
    """A dense convolution with a `state_window`. No two slots of its past are alike."""
    rng, case = np.random.default_rng([1, seed]), conv_case(seed, dtype, **choices)
    window, past = window or _pick(rng, 1, 2, 3, 8), case["past_state"]
    past = None if past is None else _normal(rng, dtype, window, *past.shape)
    return case.but(state_window=window, past_state=past)


def extended_case(seed, dtype="float32", *, everything=False, **choices):
    """A dense convolution with the attributes that ONNX Runtime calls extended."""
    rng = np.random.default_rng([2, seed])
    case = conv_case(seed, dtype, layout="last", everything=everything, **choices)
    (b, s), (channels, _, kernel) = case["input"].shape[:2], case["weight"].shape
    before, after = (_pick(rng, 0, 0, 3, 8, 16) for _ in range(2))
    spare = _pick(rng, 0, 0, 1, 5)
    length, layout = (kernel - 1) * case["dilation"] + spare, _pick(rng, -1, 0, 0, 1)
    past = _normal(rng, dtype, *((b, length, channels) if layout else (b, channels, length)))
    return case.but(
        input=_normal(rng, dtype, b, s, before + channels + after),
        past_state=_maybe(rng, past, everything),
        input_channels=channels if before + after else _pick(rng, 0, channels),
        input_channel_offset=before,
        state_length=length if spare else _pick(rng, 0, length),
        state_channels_last=layout,
        state_update_capacity=_pick(rng, 1, 3, 8, *[0, 0] * (not everything)),
    )


def later_conv_cases(seeds, dtype="float32"):
    """What only ONNX Runtime's CUDA kernels have. Every other pair has a real model's filter."""
    for seed in seeds:
        rng = np.random.default_rng([3, seed])
        real = {"taps": (4, _pick(rng, 1, 3)), "channels": _pick(rng, 8, 72, 520)}
        real["lengths"] = [_pick(rng, 1, 1, 3, 8, 41)] * 3
        for make in (window_case, extended_case):
            yield make(seed, dtype, **(real if seed % 2 else {}))


def full_cases(seed=0):
    """One case of each operator, with every optional input."""
    lengths, taps = [5, 1, 12], (4, 3)
    cases = (
        hash_case(seed, lengths=lengths, order=3, dtype="int64", everything=True),
        hash_case(seed, packed=True, lengths=lengths, order=3, dtype="int64", everything=True),
        gate_case(seed, shape=(2, 3, 4, 24), everything=True),
        gather_case(seed, "uint8", shape=(9, 40), block_size=16, bits=4).but(
            indices=np.array([[8, 0, -2], [3, 3, 5]]), zero_points=np.full((9, 3), 0x79, np.uint8)
        ),
        conv_case(seed, layout="first", lengths=lengths, channels=6, taps=taps, everything=True),
        conv_case(seed, layout="packed", lengths=lengths, channels=6, taps=taps, everything=True),
    )
    return {case.op: case for case in cases}
