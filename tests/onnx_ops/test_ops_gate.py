"""EngramGate."""

import numpy as np
import pytest
from support import DTYPES, relative_error
from support.operator_cases import gate_case
from support.operators import assert_same, assert_within_bound, oracle

TYPES = pytest.mark.parametrize("dtype", DTYPES)


def exact(case):
    wide = case.cast(np.float64)
    epsilon = case.attributes.get("epsilon", 1e-5)

    def norm(x, scale):
        return scale * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon)

    key = norm(wide["key"], wide["key_norm_scale"])
    query = norm(wide["query"], wide["query_norm_scale"])
    dot = np.sum(key * query, -1, keepdims=True) / np.sqrt(key.shape[-1])
    gate = 1 / (1 + np.exp(-np.sign(dot) * np.sqrt(np.maximum(np.abs(dot), 1e-6))))
    output = gate * wide["value"][:, :, None]
    scale = wide["conv_norm_scale"]
    return output, None if scale is None else norm(output, scale)


def assert_accurate(case, place):
    for found, expected in zip(case.run(place), exact(case), strict=True):
        assert (found is None) == (expected is None), case
        if found is not None:
            assert found.dtype == case["key"].dtype
            assert_within_bound(found, expected, case)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-5), ("float16", 1e-3)])
def test_random_cases_agree_with_onnxruntime(place, dtype, bound):
    for seed in range(20):
        case = gate_case(seed, dtype)
        for found, expected in zip(case.run(place), oracle(case, place), strict=True):
            assert (found is None) == (expected is None), case
            assert found is None or relative_error(found, expected) < bound, case


@TYPES
def test_random_cases_meet_the_bounds(place, dtype):
    for seed in range(20):
        assert_accurate(gate_case(seed, dtype), place)


@TYPES
def test_widths_that_are_no_multiple_of_a_vector(place, dtype):
    for width in (1, 2, 3, 5, 15, 17, 31, 33, 63, 65, 250, 1031):
        assert_accurate(gate_case(width, dtype, shape=(1, 3, 3, width), everything=True), place)


@TYPES
@pytest.mark.parametrize(
    "shape", [(1, 9, 4, 2560), (1, 2, 4, 5120), (1, 1, 2, 33000), (3, 200, 4, 32), (1, 2, 70, 8)]
)
def test_real_and_extreme_shapes(place, dtype, shape):
    assert_accurate(gate_case(0, dtype, shape=shape, everything=True), place)


@TYPES
def test_a_dot_product_of_zero_gives_half_the_value(place, dtype):
    case = gate_case(0, dtype, shape=(1, 3, 2, 40))
    key, query = case["key"].copy(), case["query"].copy()
    key[..., ::2] = query[..., 1::2] = 0
    key[0, 1] = query[0, 2] = 0
    half = np.broadcast_to(case["value"].astype(np.float32)[:, :, None] / 2, key.shape)
    assert_same(case.but(key=key, query=query).run(place)[:1], (half.astype(dtype),))


@pytest.mark.parametrize("sign", [1, -1])
def test_a_tiny_dot_product_counts_as_a_millionth(place, sign):
    ones = np.ones((1, 2), np.float32)
    case = gate_case(0, shape=(1, 1, 1, 2)).but(
        key=np.float32([[[[1, 0]]]]),
        query=np.float32([[[[sign * 1e-12, 1]]]]),
        value=ones[None],
        key_norm_scale=ones,
        query_norm_scale=ones,
        conv_norm_scale=None,
    )
    np.testing.assert_allclose(case.run(place)[0], 1 / (1 + np.exp(-sign * 1e-3)), rtol=1e-6)


def test_float16_is_summed_in_float32(place):
    case = gate_case(0, "float16", shape=(1, 2, 2, 512), everything=True)
    large = {name: case[name] * np.float16(300) for name in ("key", "query", "value")}
    assert_accurate(case.but(**large), place)


def test_a_value_of_zero_stays_zero(place):
    case = gate_case(0, everything=True)
    output, normed = case.but(value=np.zeros_like(case["value"])).run(place)
    assert not output.any() and not normed.any()


@pytest.mark.devices("reference", "cpu", "cuda")  # WGSL leaves arithmetic on a NaN undefined
def test_a_nan_spoils_its_own_stream_only(place):
    case = gate_case(0, shape=(1, 3, 4, 40), everything=True)
    case["key"][0, 1, 2, 7] = np.nan
    spoiled = np.zeros((1, 3, 4, 40), bool)
    spoiled[0, 1, 2] = True
    for result in case.run(place):
        np.testing.assert_array_equal(np.isnan(result), spoiled)


def test_the_normed_output_without_its_scale_is_an_error(place):
    case = gate_case(0).but(conv_norm_scale=None)
    assert case.run(place)[1] is None
    with pytest.raises(ValueError, match="gated_value_normed: .* needs conv_norm_scale"):
        case.run(place, out=(None, np.empty_like(case["key"])))


@pytest.mark.parametrize("shape", [(0, 3, 2, 8), (2, 0, 2, 8), (2, 3, 0, 8), (2, 3, 2, 0)])
def test_empty_tensors(place, shape):
    results = gate_case(0, shape=shape, everything=True).run(place)
    assert [result.shape for result in results] == [shape, shape]
