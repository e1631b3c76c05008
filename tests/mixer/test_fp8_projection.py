"""Every device computes with the same weights, whether it keeps FP8 codes or quantizes."""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest
from support import arguments_of, assert_accurate, qwen_model

import flash_engram as fe

pytestmark = pytest.mark.devices("cpu", "cuda", "webgpu")

FP8 = ml_dtypes.float8_e4m3fn
WHOLE_TILES = {"width": 64, "row_width": 24}
SHORT_TILES = {"width": 37, "row_width": 11}
SHAPES = [pytest.param(WHOLE_TILES, id="whole-tiles"), pytest.param(SHORT_TILES, id="short-tiles")]


def layer_of(model, key, value, **options):
    projections = {"key_projection": key, "value_projection": value}
    return fe.Layer.from_arrays(**arguments_of(model) | projections, **options)


def assert_has_weights(layer, model, key, value, rng):
    """In float32, one code that is a step off in a typical weight is past the bound."""
    model = dataclasses.replace(model, key_weight=key, value_weight=value)
    for tokens in (3, 40, 120):
        # The bound of a 16-bit type compares two errors, and so needs more tokens than one call.
        ids, hidden = model.inputs(rng, (120 // tokens, 1, tokens), layer.dtype)
        out = np.concatenate([layer(*call) for call in zip(ids, hidden, strict=True)])
        assert_accurate(out, model, ids[:, 0], hidden[:, 0])


def quantized(key, value):
    """Each weight as e4m3, times the smallest power of two that clips nothing."""
    largest = max(np.abs(key).max(), np.abs(value).max())
    scale = min(2.0**e for e in range(-100, 100) if largest <= 448 * 2.0**e)
    return [(w / scale).astype(FP8).astype(np.float64) * scale for w in (key, value)]


def stored_as_fp8(shape, block, factor, rng):
    """A matrix whose blocks have scales of `factor` times a power of two, and its values."""
    codes = rng.standard_normal(shape).astype(FP8)
    if block is None:
        scale = np.float32(factor * 2.0 ** rng.integers(-5, -2))
        return fe.Quantized(codes, scale=float(scale)), codes.astype(np.float32) * scale
    counts = [-(-size // side) for size, side in zip(shape, block, strict=True)]
    scales = np.float32(factor * 2.0 ** rng.integers(-5, -2, counts))
    each = scales.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]
    return fe.Quantized(codes, scales), codes.astype(np.float32) * each


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", SHAPES)
def test_fp8_rounds_with_one_power_of_two(device, rng, shape, dtype):
    """The outlier leaves most weights subnormal codes, so any other scale gives other values."""
    model = qwen_model(**shape)
    key, value = model.key_weight.astype(np.float32), model.value_weight.astype(np.float32)
    key[-1, -1] = 448 * 16  # the most that a scale of 16 holds
    layer = layer_of(model, key, value, device=device, dtype=dtype, projection="fp8")
    assert_has_weights(layer, model, *quantized(key, value), rng)


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_token_gives_the_same_bits_among_few_and_many(rng, dtype):
    """Few tokens read the codes, and many read a widened copy."""
    model = qwen_model(**SHORT_TILES)
    key, value = model.key_weight.astype(np.float32), model.value_weight.astype(np.float32)
    layer = layer_of(model, key, value, device="cpu", dtype=dtype, projection="fp8")
    ids, hidden = model.inputs(rng, (10, 9), dtype)
    np.testing.assert_array_equal(layer(ids[:1], hidden[:1]), layer(ids, hidden)[:1])


def test_fp8_clips_nothing(device, rng):
    model = qwen_model(**WHOLE_TILES)
    key, value = model.key_weight.astype(np.float32), model.value_weight.astype(np.float32)
    value[5, 7] = -500 * 2.0**-7
    layer = layer_of(model, key, value, device=device, dtype="float32", projection="fp8")
    assert_has_weights(layer, model, *quantized(key, value), rng)


@pytest.mark.parametrize("projection", ["default", "fp8"])
@pytest.mark.parametrize("factor", [1, 0.7])
@pytest.mark.parametrize(
    ("shape", "block"),
    [(WHOLE_TILES, block) for block in (None, (32, 32), (8, 32), (1, 32), (1, 96))]
    + [(SHORT_TILES, block) for block in (None, (32, 32), (1, 44))],
)
def test_weights_that_are_stored_as_fp8(device, rng, shape, block, factor, projection):
    """Each backend keeps the codes of some of these, and dequantizes the others."""
    model = qwen_model(**shape)
    shapes = model.key_weight.shape, model.value_weight.shape
    stored, values = zip(*(stored_as_fp8(s, block, factor, rng) for s in shapes), strict=True)
    layer = layer_of(model, *stored, device=device, dtype="float32", projection=projection)
    assert_has_weights(layer, model, *(quantized(*values) if projection == "fp8" else values), rng)


def test_fp8_of_stored_scales_that_lie_far_apart(device, rng):
    """Codes move up, move down into the subnormals, or vanish. A block of zeros has any scale."""
    model = qwen_model(**WHOLE_TILES)
    shape = (model.channels + model.width, model.key_weight.shape[1])
    codes = rng.standard_normal(shape).astype(FP8)
    scales = np.float32(2.0 ** rng.integers(-24, -2, (shape[0] // 32, shape[1] // 32)))
    scales[0, 0], codes[:32, :32] = 2.0**127, 0
    scales[1, 1], scales[2, 2] = 2.0**-90, -0.25
    values = codes.astype(np.float64) * np.kron(scales, np.ones((32, 32)))
    stored = fe.Quantized(codes, scales)
    layer = layer_of(model, stored, None, device=device, dtype="float32", projection="fp8")
    assert_has_weights(layer, model, *quantized(*np.split(values, [model.channels])), rng)


@pytest.mark.parametrize("weight", [np.nan, np.inf, -np.inf, 2.0**101])
@pytest.mark.parametrize("part", ["key", "value"])
def test_fp8_refuses_a_weight_that_it_cannot_hold(device, part, weight):
    model = qwen_model(**WHOLE_TILES)
    weights = {name: getattr(model, f"{name}_weight").astype("f") for name in ("key", "value")}
    weights[part][33, 70] = weights["value"][60, 2] = weight
    found = re.escape(str(np.float32(weight)))
    with pytest.raises(ValueError, match=f"the {part} projection has {found} in row 33, column 70"):
        layer_of(model, **weights, device=device, projection="fp8")


def test_fp8_refuses_a_stored_nan(device, rng):
    model = qwen_model(**WHOLE_TILES)
    key, value = (w.astype(FP8) for w in (model.key_weight, model.value_weight))
    key[9, 4] = np.nan
    stored = (fe.Quantized(codes, scale=1.0) for codes in (key, value))
    with pytest.raises(ValueError, match="the key projection has nan in row 9, column 4"):
        layer_of(model, *stored, device=device, projection="fp8")
