"""What the operators' contracts forbid. A message names the input and its value."""

import ml_dtypes
import numpy as np
import pytest
from support import Place, to_numpy
from support.operator_cases import full_cases, int32
from support.operators import SCHEMAS, assert_same

import flash_engram as fe

HASH, PACKED_HASH, GATE, GATHER, CONV, PACKED_CONV = SCHEMAS
REFERENCE = Place("reference")
FP8 = {"data": np.zeros((9, 40), ml_dtypes.float8_e4m3fn), "zero_points": None}
INT4 = {"data": np.zeros((9, 80), ml_dtypes.int4), "zero_points": None}
NARROW_IDS = {"input_ids": np.zeros((3, 5), np.int32)}


def floats(*shape):
    return np.zeros(shape, np.float32)


LAST = {"input": floats(3, 5, 6), "past_state": None, "channels_last": 1}


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (HASH, {"max_ngram_size": 1}, "max_ngram_size: it is 1, but must be at least 2"),
        (HASH, {"max_ngram_size": 2**62}, "max_ngram_size: .* limit of 1024 heads"),
        (HASH, {"n_head_per_ngram": 0}, "n_head_per_ngram: it is 0"),
        (HASH, {"pad_id": 2**63}, "pad_id: 9223372036854775808 does not fit"),
        (HASH, NARROW_IDS | {"pad_id": 2**31}, "pad_id: 2147483648 does not fit int32"),
        (HASH, NARROW_IDS | {"multipliers": [1, 2**40, 3]}, "multipliers: 1099511627776 does not"),
        (HASH, {"multipliers": np.array([1, 2])}, r"multipliers: the shape is \(2\), .* least 3"),
        (HASH, {"eos_token_id": np.array([1, 2])}, r"eos_token_id: the shape is \(2\)"),
        (PACKED_HASH, {"segment_ids": None}, "past_segment_ids: this needs segment_ids"),
        (PACKED_HASH, {"state_update_capacity": 9}, "state_update_capacity: 9 is not from 0 to 8"),
        (PACKED_HASH, {"state_update_capacity": 0}, "capture_count: it is not allowed .* is 0"),
        (PACKED_HASH, {"cumulative_sequence_length": int32(0)}, "length: 1 offsets cannot rise"),
        (PACKED_HASH, {"cumulative_sequence_length": int32()}, r"length: the shape is \(0\)"),
        (GATHER, {"block_size": 8}, "block_size: it is 8, but must be a power of two"),
        (GATHER, {"block_size": 48}, "block_size: it is 48"),
        (GATHER, {"block_size": 0}, "block_size: it is 0, .* for uint8 data"),
        (GATHER, FP8 | {"block_size": -16}, "block_size: it is -16, but must be 0 or a power"),
        (GATHER, {"bits": 3}, "bits: it is 3, but must be 2, 4 or 8"),
        (GATHER, INT4 | {"bits": 8}, "bits: it is 8, but must be 4 for int4"),
        (GATHER, {"gather_axis": 1}, "gather_axis: it is 1, but must be 0 for uint8"),
        (GATHER, {"gather_axis": -3}, "gather_axis: -3 is not from -2 to 1"),
        (GATHER, {"quantize_axis": 2}, "quantize_axis: 2 is not from -2 to 1"),
        (GATHER, {"out_of_range": "clip"}, "out_of_range: 'clip' is unknown"),
        (GATHER, {"data": np.zeros((1,) * 9, np.uint8)}, "data: .* 1 to 8 axes"),
        (GATHER, {"indices": np.zeros((1,) * 16, np.int32)}, "indices: .* limit of 16 axes"),
        (GATHER, INT4 | {"scales": floats(1, 5)}, r"scales: the shape is \(1, 5\), .* \(9, 5\)"),
        (GATHER, FP8 | {"scales": floats(9, 1)}, r"scales: the shape is \(9, 1\), .* \(9, 3\)"),
        (GATHER, FP8 | {"scales": floats(2, 3)}, r"scales: the shape is \(2, 3\)"),
        (GATHER, FP8 | {"scales": floats(1)}, r"scales: the shape is \(1\)"),
        (GATHER, {"data": FP8["data"], "scales": floats(9, 3)}, "zero_points: .* float8_e4m3fn"),
        (CONV, {"activation": "relu"}, "activation: 'relu' is unknown"),
        (CONV, {"dilation": 0}, "dilation: 0 is not from 1"),
        (CONV, {"dilation": 2**30}, "dilation: 1073741824 with a kernel of 4"),
        (CONV, {"dilation": 2}, r"past_state: the shape is \(3, 6, 9\), .* \(3, 6, 6\)"),
        (CONV, {"weight": floats(6, 2, 4)}, r"weight: the shape is \(6, 2, 4\), .* \(6, 1, "),
        (CONV, {"weight": floats(6, 1, 0)}, r"weight: the shape is \(6, 1, 0\)"),
        (CONV, {"input": floats(3, 6), "channels_last": 1}, r"input: the shape is \(3, 6\)"),
        (CONV, {"channels_last": -1}, "channels_last: it is -1, but must be 0 or 1"),
        (CONV, {"state_window": 9}, "state_window: 9 is not from 0 to 8"),
        (CONV, {"state_window": 2}, r"past_state: the shape is \(3, 6, 9\), .* \(2, 3, 6, 9\)"),
        (CONV, {"state_length": 9}, "state_length: it needs channels_last = 1, .* are 0, "),
        (CONV, {"state_update_capacity": 1}, "state_update_capacity: it needs channels_last"),
        (CONV, LAST | {"state_window": 1, "input_channels": 6}, r"input_channels: .* 6\) and 1"),
        (CONV, LAST | {"input": floats(3, 5, 2, 3), "state_channels_last": 0}, r"last: .* 2, 3\)"),
        (CONV, LAST | {"state_channels_last": 2}, "state_channels_last: 2 is not from -1 to 1"),
        (CONV, LAST | {"state_length": 8}, "state_length: it is 8, but must be 0, or from 9 "),
        (CONV, LAST | {"state_length": 2**31}, "state_length: it is 2147483648"),
        (CONV, LAST | {"state_update_capacity": 9}, "state_update_capacity: 9 is not from 0 to 8"),
        (CONV, LAST | {"input_channels": 7}, "input_channels: 7 is not from 0 to 6"),
        (CONV, LAST | {"input_channels": 4}, r"weight: the shape is \(6, 1, 4\), .* \(4, 1, "),
        (
            CONV,
            LAST | {"input_channel_offset": 1},
            "offset: it is 1, .* 0 to 0 for 6 of 6 channels",
        ),
        (CONV, LAST | {"input_channels": 4, "input_channel_offset": -1}, "offset: it is -1"),
        (PACKED_CONV, {"initial_state": None}, "initial_state: this array is required"),
        (PACKED_CONV, {"capture_count": None}, "capture_count: it is required"),
        (PACKED_CONV, {"state_update_capacity": -1}, "state_update_capacity: -1"),
        (GATE, {"out": (None,)}, "out: it has 1 entries, but this call has 2 results"),
        (GATE, {"out": (False, None)}, "output: this array is required"),
        (GATE, {"out": floats(2, 3, 96)}, r"output: the shape is \(2, 3, 96\)"),
        (GATE, {"out": np.broadcast_to(floats(1), (2, 3, 4, 24))}, "output: .* read-only"),
    ],
)
def test_bad_values(op, changes, message):
    case = full_cases()[op].but(**changes)
    with pytest.raises(ValueError, match=message):
        case.function(**case.placed(REFERENCE))


@pytest.mark.parametrize(
    ("op", "changes", "message"),
    [
        (HASH, {"max_ngram_size": 3.0}, "max_ngram_size: 3.0 is not an integer"),
        (HASH, {"multipliers": [1.5, 2, 3]}, "multipliers: the type is float64"),
        (HASH, NARROW_IDS, "multipliers: the type is int64, but must be int32"),
        (GATE, {"epsilon": "small"}, "epsilon: 'small' is not a number"),
        (GATE, {"value": np.zeros((2, 3, 24), np.float16)}, "value: the type is float16"),
        (GATE, {"out": np.zeros((2, 3, 4, 24))}, "output: the type is float64"),
        (CONV, {"activation": None}, "activation: None is not a str"),
    ],
)
def test_bad_types(op, changes, message):
    case = full_cases()[op].but(**changes)
    with pytest.raises(TypeError, match=message):
        case.function(**case.arguments, device="reference")


@pytest.mark.parametrize("op", SCHEMAS)
def test_every_input_has_its_type_and_shape_checked(op):
    case = full_cases()[op]
    for name, array in case.inputs.items():
        with pytest.raises(TypeError, match=f"^{name}: the type is int16"):
            case.but(**{name: array.astype(np.int16)}).run(REFERENCE)
        if name not in ("data", "indices"):  # any rank will do for these
            with pytest.raises(ValueError, match=rf"^{name}: the shape is \(2"):
                case.but(**{name: np.stack([array, array])}).run(REFERENCE)


@pytest.mark.parametrize("op", [HASH, PACKED_HASH])
@pytest.mark.parametrize("size", [0, -5])
def test_a_vocabulary_size_that_is_not_positive(place, op, size):
    case = full_cases()[op]
    case["vocab_sizes"][1] = size
    given = case.placed(place)
    before = case["past_ids"].copy()
    for present in (given["past_ids"], False):
        with pytest.raises(ValueError, match=f"vocab_sizes: entry 1 is {size}, but must be pos"):
            case.function(**given, out=(None, present, False, False)[: len(case.outputs)])
    assert_same((to_numpy(given["past_ids"]),), (before,))


@pytest.mark.parametrize(
    ("op", "state"), [(PACKED_HASH, "past_ids"), (PACKED_CONV, "initial_state")]
)
@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ((1, 5, 6, 18), "entry 0 is 1, but must be 0"),
        ((0, 5, 5, 18), "entry 2 is 5, but must be above the one before it, 5"),
        ((0, 50, 6, 18), "entry 2 is 6, but must be above the one before it, 50"),
        ((0, 5, 6, 17), "the last entry is 17, but must be the number of tokens, 18"),
        ((0, 5, 6, 19), "the last entry is 19"),
    ],
)
def test_malformed_offsets_on_the_host_change_nothing(device, op, state, offsets, message):
    case = full_cases()[op].but(cumulative_sequence_length=int32(*offsets))
    before = case[state].copy()
    out = (None, case[state], None, None)[: len(case.outputs)]
    with pytest.raises(ValueError, match=f"cumulative_sequence_length: {message}"):
        case.run(Place(device), out=out)
    assert_same((case[state],), (before,))


def test_present_segments_need_segments():
    case = full_cases()[PACKED_HASH].but(segment_ids=None, past_segment_ids=None)
    with pytest.raises(ValueError, match="present_segment_ids: this output needs segment_ids"):
        case.run(REFERENCE, out=(None, None, np.zeros((3, 2), np.int32), None))


def test_an_unknown_or_missing_device():
    case = full_cases()[GATE]
    with pytest.raises(ValueError, match="device: 'tpu' is unknown"):
        case.run(Place("tpu"))
    with pytest.raises(fe.DeviceError, match="cuda:99"):
        case.run(Place("cuda:99"))
