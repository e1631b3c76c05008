"""FP8 rows and weights with a power of two for each block, as DeepSeek has them.

Hopper folds those scales into the codes. Each case here would spoil a careless folding, and must
stay within the bounds on every device.
"""

import dataclasses
import os

import ml_dtypes
import numpy as np
import pytest
from support import arguments_of, assert_accurate, qwen_model
from support.graphs import Graph

import flash_engram as fe

BLOCK = 32


@dataclasses.dataclass
class Blocks:
    """A matrix as codes, and the exponent of each block's scale."""

    codes: np.ndarray
    exponents: np.ndarray

    @classmethod
    def random(cls, rng, shape, block_rows, exponent):
        codes = (64 * rng.standard_normal(shape)).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        counts = shape[0] // block_rows, shape[1] // BLOCK
        return cls(codes, rng.integers(exponent - 1, exponent + 2, counts))

    def values(self):
        block = np.ones(np.floor_divide(self.codes.shape, self.exponents.shape))
        return self.codes.astype(float) * np.kron(np.exp2(self.exponents), block)

    def stored(self):
        return fe.Quantized(self.codes, np.exp2(self.exponents).astype(ml_dtypes.float8_e8m0fnu))


class Case:
    """A layer without a convolution, whose matrices a test may change before it loads them."""

    def __init__(self, rng, width=96, row_width=64, streams=4, biased=False):
        self.base = qwen_model(width=width, row_width=row_width, streams=streams)
        self.table = Blocks.random(rng, self.base.table.shape, 1, -6)
        self.key = Blocks.random(rng, self.base.key_weight.shape, BLOCK, -10)
        self.value = Blocks.random(rng, self.base.value_weight.shape, BLOCK, -10)
        self.bias = rng.integers(-8, 9, (streams + 1) * width) / 8 if biased else None

    def model(self):
        base = self.base
        biases = (0.0, 0.0) if self.bias is None else np.split(self.bias, [base.channels])
        return dataclasses.replace(
            base,
            table=self.table.values(),
            key_weight=self.key.values(),
            value_weight=self.value.values(),
            key_bias=biases[0],
            value_bias=biases[1],
            conv=None,
        )

    def layer(self, device, dtype="bfloat16", **options):
        arguments = arguments_of(self.base) | {
            "table": self.table.stored(),
            "key_projection": self.key.stored(),
            "value_projection": self.value.stored(),
            "conv": None,
            "conv_norm": None,
        }
        return fe.Layer.from_arrays(
            **arguments, bias=self.bias, device=device, dtype=dtype, **options
        )

    def first_head(self):
        """Its rows of the table, and its blocks among the weights' columns."""
        return slice(self.base.sizes[0]), slice(self.table.exponents.shape[1])


def close_scales(case, rng):
    pass


def rows_spread(case, rng):
    case.table.exponents = rng.integers(-28, -3, case.table.exponents.shape)


def weights_spread(case, rng):
    for weights in (case.key, case.value):
        weights.exponents = rng.integers(-30, -5, weights.exponents.shape)


def both_spread(case, rng):
    rows_spread(case, rng)
    weights_spread(case, rng)


def zero_rows_with_large_scales(case, rng):
    zeros = rng.random(len(case.table.codes)) < 0.3
    case.table.codes[zeros] = 0
    case.table.exponents[zeros] = 20


def zero_weights_with_large_scales(case, rng):
    case.value.codes[:BLOCK, :BLOCK] = 0
    case.value.exponents[0, 0] = 20
    case.key.codes[BLOCK : 2 * BLOCK] = 0


def small_rows_meet_large_weights(case, rng):
    rows, blocks = case.first_head()
    case.table.exponents[rows] -= 24
    for weights in (case.key, case.value):
        weights.exponents[:, blocks] += 24


def large_rows_meet_small_weights(case, rng):
    """The weights alone fold without loss, but the other heads' rows would not."""
    rows, blocks = case.first_head()
    case.table.exponents[rows] += 24
    for weights in (case.key, case.value):
        weights.codes[:, : blocks.stop * BLOCK] = 0


def zero_rows_meet_a_few_large_weights(case, rng):
    rows, _ = case.first_head()
    case.table.codes[rows] = 0
    case.value.exponents[0, 0] += 24


CHANGES = [
    close_scales,
    rows_spread,
    weights_spread,
    both_spread,
    zero_rows_with_large_scales,
    zero_weights_with_large_scales,
    small_rows_meet_large_weights,
    large_rows_meet_small_weights,
    zero_rows_meet_a_few_large_weights,
]


def assert_runs(layer, model, rng, tokens, dtype="bfloat16"):
    ids, hidden = model.inputs(rng, (1, tokens), dtype)
    mask = rng.random(ids.shape) > 0.1
    mask[0, 0] = True
    assert_accurate(layer(ids, hidden, mask=mask), model, ids, hidden, mask=mask)


@pytest.mark.parametrize("change", CHANGES)
def test_scales_far_apart(device, rng, change):
    case = Case(rng)
    change(case, rng)
    layer, model = case.layer(device), case.model()
    for tokens in (20, 150):
        assert_runs(layer, model, rng, tokens)


def test_sums_of_one_sign(device, rng):
    """FP8 tensor cores truncate what they add, which cancels only where the signs do."""
    case = Case(rng, width=32, row_width=1536)
    for matrix in (case.table, case.value):
        matrix.codes = np.abs(matrix.codes)
    assert_runs(case.layer(device), case.model(), rng, 40)


def test_a_token_whose_rows_are_all_zeros(device, rng):
    case = Case(rng)
    case.table.codes[:] = 0
    ids, hidden = case.model().inputs(rng, (1, 5), "bfloat16")
    np.testing.assert_array_equal(case.layer(device)(ids, hidden), hidden)


@pytest.mark.parametrize("spoil", ["code", "overflow"])
def test_a_row_that_is_not_finite_spoils_only_its_tokens(device, rng, spoil):
    case = Case(rng)
    model = case.model()
    ids, hidden = model.inputs(rng, (1, 30), "bfloat16")
    rows = model.row_ids(ids)[0]
    if spoil == "code":
        case.table.codes[rows[7, 1], 5] = np.nan
    else:
        case.table.exponents[rows[7, 1], 0] = 127
    out = case.layer(device)(ids, hidden).astype(float)
    spoiled = (rows == rows[7, 1]).any(-1)
    assert not np.isfinite(out[0, spoiled]).any()
    assert np.isfinite(out[0, ~spoiled]).all()


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("rows", ["folded", "overlaid", "float16"])
@pytest.mark.parametrize(
    "shape",
    [
        {"width": 32, "row_width": 32, "streams": 1},
        {"width": 224, "row_width": 96, "streams": 2, "biased": True},
        {"width": 5120, "row_width": 32, "biased": True},
        {"width": 5472, "row_width": 32},  # more tiles than multiprocessors
        {"width": 64, "row_width": 1536},
        {"width": 64, "row_width": 1568},  # too wide to fold
    ],
    ids=str,
)
def test_every_tile(device, rng, shape, rows):
    case, dtype = Case(rng, **shape), "float16" if rows == "float16" else "bfloat16"
    layer, model = case.layer(device, dtype), case.model()
    if rows == "overlaid":
        layer.embedding.set_overlay(fe.Overlay(np.arange(1), np.zeros((1, shape["row_width"]))))
    many = (700,) if shape["width"] > 1000 else (513, 2300, 4500)
    for tokens in (1, 9, 33, 64, 65, 128, 129, 257, *many):
        assert_runs(layer, model, rng, tokens, dtype)


@pytest.mark.devices("cuda")
def test_a_graph_never_leaves_an_overlay_out(device, rng):
    import torch

    case = Case(rng)
    model = case.model()
    ids, hidden = model.inputs(rng, (1, 20), "bfloat16")
    changed = np.unique(model.row_ids(ids))
    overlay = fe.Overlay(changed, np.ones((len(changed), 64)), mode="replace")
    if torch.cuda.get_device_capability() == (9, 0) and "90" in os.getenv("CUDAARCHS", "90"):
        folded = case.layer(device)
        graph = Graph(folded, input_ids=ids, hidden=hidden)
        with pytest.raises(ValueError, match=r"^overlay: a CUDA graph .*the table's FP8 codes"):
            folded.embedding.set_overlay(overlay)
        assert_accurate(graph(), model, ids, hidden)

    layer = case.layer(device)
    layer.embedding.set_overlay(fe.Overlay([], np.zeros((0, 64))))
    graph = Graph(layer, input_ids=ids, hidden=hidden)
    layer.embedding.set_overlay(overlay)
    model.table[changed] = 1
    assert_accurate(graph(), model, ids, hidden)
