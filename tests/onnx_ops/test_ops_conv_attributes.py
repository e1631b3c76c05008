"""CausalConvWithState's window and its extended attributes, which ONNX Runtime has only on CUDA."""

import numpy as np
import pytest
from support import DTYPES, to_numpy
from support.conv_arithmetic import convolved
from support.operator_cases import extended_case, later_conv_cases, window_case
from support.operators import Case, assert_same, assert_within_bound

TYPES = pytest.mark.parametrize("dtype", DTYPES)


def assert_right(case, place):
    """The outputs start as ones, so that zeros must be written."""
    output, *states = convolved(case)
    ones = tuple(np.ones(result.shape, case["input"].dtype) for result in (output, *states))
    found = case.run(place, out=ones)
    assert_within_bound(found[0], output, case)
    assert_same(found[1:], states, case)


@TYPES
def test_random_cases_agree_with_arithmetic(place, dtype):
    first = 12 * DTYPES.index(dtype)
    for case in later_conv_cases(range(first, first + 12), dtype):
        assert_right(case, place)


@pytest.mark.parametrize("layout", ["first", "last"])
@pytest.mark.parametrize("taps", [(4, 1), (4, 3), (3, 2)])
def test_drafts_shorter_and_longer_than_their_window(place, layout, taps):
    sizes = {"layout": layout, "taps": taps, "channels": 136, "everything": True}
    for length in (1, 2, 4, 7):
        assert_right(window_case(length, "float16", window=4, lengths=[length] * 2, **sizes), place)


def test_a_window_holds_the_state_after_each_of_the_last_tokens(place):
    arguments = {
        "input": np.float32([[[5, 6]]]),
        "weight": np.float32([[[100, 10, 1]]]),
        "past_state": np.float32([[9, 9], [9, 9], [3, 4]]).reshape(3, 1, 1, 2),
        "state_window": 3,
    }
    output, state = Case("CausalConvWithState", arguments).run(place)
    assert output.tolist() == [[[345, 456]]]
    assert state[:, 0, 0].tolist() == [[0, 0], [4, 5], [5, 6]]


def test_a_slice_of_the_channels_with_a_longer_state_that_has_channels_first(place):
    arguments = {
        "input": np.float32([[[9, 4, 8, 9], [9, 5, 9, 9]]]),
        "weight": np.float32([[[10, 1]], [[10, 1]]]),
        "past_state": np.float32([[[1, 2, 3], [5, 6, 7]]]),
        "channels_last": 1,
        "input_channels": 2,
        "input_channel_offset": 1,
        "state_channels_last": 0,
        "state_length": 3,
        "state_update_capacity": 3,
    }
    output, state, update = Case("CausalConvWithState", arguments).run(place)
    assert output.tolist() == [[[34, 78], [45, 89]]]
    assert state.tolist() == [[[3, 4, 5], [7, 8, 9]]]
    assert update.tolist() == [[[4, 8], [5, 9], [0, 0]]]


def test_the_state_in_place_and_outputs_left_out(place):
    for case in later_conv_cases(range(16), "float16"):
        expected = case.run(place)
        rest = (None,) * (len(expected) - 2)
        assert_same(case.run(place, out=(None, False, *rest)), (expected[0], None, *expected[2:]))
        if case["past_state"] is not None:
            given = case.placed(place)
            results = case.function(**given, out=(None, given["past_state"], *rest))
            assert_same(tuple(map(to_numpy, results)), expected, case)


def test_no_tokens_keep_the_last_state(place):
    sizes = {"lengths": [0, 0], "taps": (3, 2), "everything": True}
    case = window_case(0, window=3, **sizes)
    _, state = case.run(place, out=(None, np.ones_like(case["past_state"])))
    assert_same((state[2],), (case["past_state"][2],))
    assert not state[:2].any()
    for kernel in (1, 3):
        case = extended_case(0, **sizes | {"taps": (kernel, 1)})
        ones = np.ones((2, case["state_update_capacity"], len(case["weight"])), np.float32)
        _, state, update = case.run(place, out=(None, None, ones))
        assert_same((state,), (case["past_state"],))
        assert not update.any()
