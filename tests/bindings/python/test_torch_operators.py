"""The six operators under torch.ops.flash_engram. What they compute is tested through fe.ops."""

import numpy as np
import pytest
from support import to_numpy, to_torch

import flash_engram as fe

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.foreign]


def floats(*shape, dtype="float32"):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def integers(*shape, dtype="int64", below=200):
    return np.random.default_rng(shape).integers(0, below, shape).astype(dtype)


HASH = [np.array([11, 13, 17]), np.array([101, 103, 107, 109])]
NGRAM = {"max_ngram_size": 3, "n_head_per_ngram": 2, "pad_id": 0}
OFFSETS = np.array([0, 2, 3, 7], np.int32)
CAPTURE = {"capture_count": np.array([1, 0, 4], np.int32), "state_update_capacity": 5}
GATE = [floats(2, 3, 4, 10), floats(2, 3, 4, 10)[::-1], floats(2, 3, 10), *floats(2, 4, 10)]
PACKED_CONV = [floats(7, 6), floats(6, 1, 3), OFFSETS, floats(3, 6, 2)]

CALLS = [
    ("ngram_hash_mapping", [integers(3, 5), *HASH], {**NGRAM, "past_ids": integers(3, 2)}),
    ("varlen_ngram_hash_mapping", [integers(7), *HASH, OFFSETS], NGRAM),
    (
        "varlen_ngram_hash_mapping",
        [integers(7), *HASH, OFFSETS],
        {**NGRAM, **CAPTURE, "segment_ids": integers(7, dtype="int32", below=2)},
    ),
    ("engram_gate", GATE, {}),
    ("engram_gate", GATE, {"conv_norm_scale": floats(4, 10), "epsilon": 0.5}),
    (
        "gather_block_quantized",
        [integers(5, 8, dtype="uint8"), integers(2, 3, below=5), floats(5, 2, dtype="bfloat16")],
        {"bits": 2, "block_size": 16},
    ),
    (
        "gather_block_quantized",
        [floats(5, 9, dtype="float8_e4m3fn"), integers(2, 3, below=9), floats(1, 1)],
        {"gather_axis": -1, "block_size": 0},
    ),
    (
        "gather_block_quantized",
        [integers(40, dtype="uint8"), integers(3, below=5), floats(5, 1)],
        {
            "zero_points": integers(3, dtype="uint8"),
            "data_type": "int4",
            "data_shape": [5, 16],
            "block_size": 16,
        },
    ),
    ("causal_conv_with_state", [floats(2, 6, 5), floats(6, 1, 3)], {"activation": "silu"}),
    (
        "causal_conv_with_state",
        [floats(2, 5, 3, 2), floats(6, 1, 3)],
        {"channels_last": 1, "dilation": 2},
    ),
    ("causal_conv_with_state", [floats(2, 6, 5), floats(6, 1, 3)], {"state_window": 3}),
    (
        "causal_conv_with_state",
        [floats(2, 5, 9), floats(6, 1, 3)],
        {"channels_last": 1, "state_channels_last": 0, "state_length": 4}
        | {"input_channels": 6, "input_channel_offset": 2, "state_update_capacity": 3},
    ),
    ("varlen_causal_conv_with_state", PACKED_CONV, {}),
    ("varlen_causal_conv_with_state", PACKED_CONV, CAPTURE),
]


def through_numpy(name, inputs, keywords, device):
    keywords = dict(keywords)
    if kind := keywords.pop("data_type", None):
        inputs = [fe.Packed(inputs[0], kind, keywords.pop("data_shape")), *inputs[1:]]
        keywords["zero_points"] = fe.Packed(keywords["zero_points"], kind, inputs[2].shape)
    return getattr(fe.ops, name)(*inputs, **keywords, device=device)


def test_fake_kernels_and_one_compiled_graph(device):
    import torch

    import flash_engram.torch  # noqa: F401

    def put(value):
        return to_torch(value, device) if isinstance(value, np.ndarray) else value

    calls = [
        (getattr(torch.ops.flash_engram, name), tuple(map(put, inputs)), dict(keywords))
        for name, inputs, keywords in CALLS
    ]
    for operator, inputs, keywords in calls:
        keywords.update({name: put(value) for name, value in keywords.items()})
        torch.library.opcheck(operator, inputs, keywords, test_utils="test_faketensor")

    @torch.compile(fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    def all_of_them():
        return [operator(*inputs, **keywords) for operator, inputs, keywords in calls]

    def plain(result):
        results = result if isinstance(result, tuple | list) else [result]
        return [None if array is None else to_numpy(array).tolist() for array in results]

    for call, found in zip(CALLS, all_of_them(), strict=True):
        assert plain(found) == plain(through_numpy(*call, device)), call[0]
