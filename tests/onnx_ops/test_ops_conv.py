"""CausalConvWithState and VarlenCausalConvWithState."""

import itertools

import numpy as np
import pytest
from support import DTYPES, to_numpy
from support.operator_cases import conv_case, int32
from support.operators import Case, assert_same, assert_within_bound, oracle

import flash_engram as fe

TYPES = pytest.mark.parametrize("dtype", DTYPES)
LAYOUTS = pytest.mark.parametrize("layout", ["first", "last", "packed"])


def one_by_one(case):
    """The dense case of each sequence of a packed one."""
    shared = {name: case[name] for name in ("weight", "bias", "activation", "dilation")}
    for b, (begin, end) in enumerate(itertools.pairwise(case["cumulative_sequence_length"])):
        own = {"input": case["input"][begin:end].T[None], "past_state": case["initial_state"][[b]]}
        yield Case("CausalConvWithState", shared | own)


def joined(results):
    """The output and state of a packed case, from those of one_by_one()."""
    outputs, states = zip(*results, strict=True)
    return np.concatenate([output[0].T for output in outputs]), np.concatenate(states)


def assert_right(case, place):
    """ONNX Runtime computes in float32, whose error is far below any bound."""
    output, *states = oracle(case.cast("float32"), place)
    found, dtype = case.run(place), case["input"].dtype
    assert found[0].dtype == dtype
    assert_within_bound(found[0], output, case)
    assert_same(found[1:], [None if s is None else s.astype(dtype) for s in states], case)


@TYPES
@LAYOUTS
def test_random_cases_agree_with_onnxruntime(place, layout, dtype):
    for seed in range(12):
        assert_right(conv_case([seed, DTYPES.index(dtype)], dtype, layout=layout), place)


@LAYOUTS
@pytest.mark.parametrize(
    ("lengths", "channels", "taps"),
    [([3001], 40, (4, 3)), ([11, 2], 10240, (4, 3)), ([90, 3], 5, (33, 2)), ([40], 9, (3, 100))],
)
def test_long_wide_and_deep_shapes(place, layout, lengths, channels, taps):
    sizes = {"lengths": lengths, "channels": channels, "taps": taps}
    assert_right(conv_case(0, "bfloat16", layout=layout, everything=True, **sizes), place)


@TYPES
@LAYOUTS
@pytest.mark.parametrize("dilation", [1, 3])
def test_the_real_models_filters(place, layout, dilation, dtype):
    """These have kernels of their own, for decoding and for rows that start anywhere."""
    sizes = {"layout": layout, "channels": 264, "taps": (4, dilation)}
    for seed, lengths in enumerate([[1] * 3, [1], [4] * 3, [9] * 2, [37] * 3, [64]]):
        assert_right(conv_case(seed, dtype, lengths=lengths, everything=seed == 0, **sizes), place)


def test_taps_run_from_oldest_to_newest(place):
    arguments = {
        "input": np.float32([[[5, 6, 7]]]),
        "weight": np.float32([[[100, 10, 1]]]),
        "past_state": np.float32([[[1, 2, 3, 4]]]),
        "dilation": 2,
    }
    output, state = Case("CausalConvWithState", arguments).run(place)
    assert output.tolist() == [[[135, 246, 357]]]
    assert state.tolist() == [[[4, 5, 6, 7]]]


@TYPES
@LAYOUTS
@pytest.mark.parametrize("channels", [70, 72])
def test_chunks_equal_the_whole_bit_for_bit(place, layout, channels, dtype):
    case = conv_case(1, dtype, layout=layout, lengths=[150], channels=channels, taps=(4, 3))
    case = case.but(activation="silu")
    axis = {"first": 2, "last": 1, "packed": 0}[layout]
    name = "initial_state" if layout == "packed" else "past_state"
    state, outputs = case[name], []
    for chunk in np.split(case["input"], [1, 2, 5, 14, 15, 32, 99], axis):
        part = case.but(input=chunk, **{name: state})
        if layout == "packed":
            part = part.but(cumulative_sequence_length=int32(0, len(chunk)))
        output, state = part.run(place)[:2]
        outputs.append(output)
    assert_same((np.concatenate(outputs, axis), state), case.run(place)[:2])


@TYPES
def test_packed_equals_one_by_one(place, dtype):
    case = conv_case(2, dtype, layout="packed", lengths=[1, 40, 2, 9, 1], taps=(4, 3), channels=21)
    assert_same(case.run(place)[:2], joined(alone.run(place) for alone in one_by_one(case)))


def test_nothing_leaks_over_a_boundary(place):
    case = conv_case(0, layout="packed", lengths=[4, 1, 7], channels=8, taps=(4, 2))
    clean = case.run(place)
    case["input"][:4] = case["initial_state"][0] = np.nan
    output, state, _ = case.run(place)
    assert_same((output[4:], state[1:]), (clean[0][4:], clean[1][1:]))


@LAYOUTS
@pytest.mark.parametrize("length", [1, 4, 9, 300])
@pytest.mark.parametrize("channels", [37, 40])
def test_the_state_in_and_out_in_one_buffer(place, layout, length, channels):
    sizes = {"lengths": [length] * 3, "channels": channels, "taps": (4, 3)}
    case = conv_case(length, "float16", layout=layout, everything=True, **sizes)
    expected = case.run(place)
    given = case.placed(place)
    state = given["initial_state" if layout == "packed" else "past_state"]
    results = case.function(**given, out=(None, state, None)[: len(expected)])
    assert results[1] is state
    assert_same(tuple(map(to_numpy, results)), expected)


@TYPES
@pytest.mark.parametrize("kernel", [1, 3])
def test_state_update_holds_the_first_inputs_and_then_zeros(place, dtype, kernel):
    case = conv_case(0, dtype, layout="packed", lengths=[5, 2, 4, 3], channels=7, taps=(kernel, 1))
    case = case.but(state_update_capacity=3, capture_count=int32(9, 3, 1, -2))
    expected = np.zeros((4, 3, 7), dtype)
    for b, (begin, count) in enumerate([(0, 3), (5, 2), (7, 1)]):
        expected[b, :count] = case["input"][begin : begin + count]
    assert_same(case.run(place, out=(None, None, np.ones_like(expected)))[2:], (expected,))


def test_silu_of_large_sums_is_finite(place):
    values = np.float32([[[-1e30, -200, -20, 0, 20, 200, 1e30]]])
    arguments = {"input": values, "weight": np.ones((1, 1, 1), "f4"), "activation": "silu"}
    output, _ = Case("CausalConvWithState", arguments).run(place)
    np.testing.assert_allclose(output, np.maximum(values, 0), rtol=1e-6, atol=1e-7)


@pytest.mark.resident
@pytest.mark.parametrize(
    "offsets", [(1, 3, 9), (0, 3, 8), (0, 3, 99), (0, 0, 9), (0, 12, 9), (0, -(2**31), 9)]
)
def test_malformed_offsets_on_the_device_give_nan_and_keep_the_state(place, offsets):
    case = conv_case(0, layout="packed", lengths=[3, 6], taps=(4, 3), everything=True)
    assert_nan_and_the_old_state(case, offsets, place)


@pytest.mark.resident
@pytest.mark.parametrize("lengths", [[1, 1], [3, 2], [30, 20]])
def test_malformed_offsets_with_a_real_models_filter(place, lengths):
    case = conv_case(0, layout="packed", lengths=lengths, channels=16, taps=(4, 3), everything=True)
    assert_nan_and_the_old_state(case, (0, 99, sum(lengths)), place)


def assert_nan_and_the_old_state(case, offsets, place):
    out = tuple(np.ones_like(result) for result in case.run(place))
    output, state, updates = case.but(cumulative_sequence_length=int32(*offsets)).run(
        place, out=out
    )
    with pytest.raises(ValueError, match=r"^cumulative_sequence_length: entry"):
        fe.ops.check(place.device, wait=False)
    assert np.isnan(output).all() and not updates.any()
    assert_same((state,), (case["initial_state"],))
    assert_right(case, place)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_no_tokens_keep_the_past(place, layout):
    case = conv_case(0, layout=layout, lengths=[0, 0], taps=(3, 2), everything=True)
    assert_same(case.run(place), (case["input"], case["past_state"]))
    ones = np.ones_like(case["past_state"])
    assert not case.but(past_state=None).run(place, out=(None, ones))[1].any()


def test_no_sequences_or_no_channels(place):
    for shape in [(0, 2, 5), (2, 0, 5)]:
        arguments = {"input": np.zeros(shape, "f4"), "weight": np.zeros((shape[1], 1, 4), "f4")}
        results = Case("CausalConvWithState", arguments).run(place)
        assert [result.shape for result in results] == [shape, (*shape[:2], 3)]
