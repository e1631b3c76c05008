"""Layers from arrays in memory."""

import dataclasses
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from support import arguments_of, assert_accurate, qwen_model, to_torch
from support.containers import gguf_blocks
from support.deepseek import fp8_blocks
from support.formats import random_matrix

import flash_engram as fe

NVFP4 = np.ones((500, 8), np.uint8), np.ones((500, 1), ml_dtypes.float8_e4m3fn)


def assert_runs(layer, model, rng):
    ids, hidden = model.inputs(rng, (2, 30))
    mask = rng.random(ids.shape) > 0.2
    np.testing.assert_array_equal(layer.row_ids(ids, mask=mask), model.row_ids(ids, mask=mask))
    assert_accurate(layer(ids, hidden, mask=mask), model, ids, hidden, mask=mask)


def test_deepseeks_demo(device, rng):
    """Compressed ids, no EOS, biases, and a convolution whose norm has its own epsilon."""
    qwen = qwen_model()
    token_map = rng.integers(0, 60, qwen.vocab_size)
    bias = rng.standard_normal(qwen.channels + qwen.width)
    model = dataclasses.replace(
        qwen,
        eos=None,
        fill=token_map[2],
        token_map=token_map,
        key_bias=bias[: qwen.channels],
        value_bias=bias[qwen.channels :],
        conv_epsilon=0.05,
    )
    more = {"token_map": token_map, "vocab_size": None, "pad_id": 2, "conv_epsilon": 0.05}
    layer = fe.Layer.from_arrays(**arguments_of(model) | more, bias=bias, device=device)
    assert_runs(layer, model, rng)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("stored", ["float32", "float8_e4m3fn"])
def test_biases_with_any_number_of_tokens(device, rng, stored, dtype):
    """Backends choose their product by the weights' type and the tokens."""
    qwen = qwen_model(width=256, row_width=32)

    def exact(values):
        return (values * 8).astype(ml_dtypes.float8_e4m3fn).astype(np.float64) / 8

    bias = exact(rng.standard_normal(qwen.channels + qwen.width))
    model = dataclasses.replace(
        qwen,
        key_weight=exact(qwen.key_weight),
        value_weight=exact(qwen.value_weight),
        key_bias=bias[: qwen.channels],
        value_bias=bias[qwen.channels :],
    )
    arguments = arguments_of(model)
    for name in ("key_projection", "value_projection") if stored != "float32" else ():
        arguments[name] = fe.Quantized((arguments[name] * 8).astype(stored), scale=1 / 8)
    layer = fe.Layer.from_arrays(**arguments, bias=bias, device=device, dtype=dtype)
    for tokens in (3, 30, 130, *([1024] if device == "cuda" else [])):
        ids, hidden = model.inputs(rng, (1, tokens), dtype)
        assert_accurate(layer(ids, hidden), model, ids, hidden)


@pytest.mark.parametrize(
    "name", ["bf16", "fp8", "mxfp8", "nvfp4", "mlx-nvfp4", "affine3-32-float16", "Q5_1"]
)
def test_a_table_in_any_format_and_place(place, rng, name):
    model = qwen_model(row_width=32)
    if name == "Q5_1":
        blocks, values = gguf_blocks(name, model.table.shape, rng)
        table = fe.Quantized(place.put(blocks), gguf_type=name)
    else:
        planes, shared, values = random_matrix(name, model.table.shape, rng)
        table = fe.Quantized(
            *map(place.put, planes.values()), scale=next(iter(shared.values()), None)
        )
    layer = fe.Layer.from_arrays(**arguments_of(model) | {"table": table}, device=place.device)
    del table
    np.testing.assert_array_equal(layer.lookup(np.arange(len(values))), values)
    assert_runs(layer, dataclasses.replace(model, table=values), rng)


def test_one_fp8_projection_and_no_convolution(device, rng):
    model = qwen_model(width=32)
    codes, scales, values = fp8_blocks((160, 64), (32, 32), rng, -8)
    change = {"key_projection": fe.Quantized(codes, scales), "value_projection": None}
    change |= {"conv": None, "conv_norm": None}
    layer = fe.Layer.from_arrays(**arguments_of(model) | change, device=device)
    model = dataclasses.replace(
        model, key_weight=values[:128], value_weight=values[128:], conv=None
    )
    assert_runs(layer, model, rng)


def test_the_table_is_borrowed_and_all_else_copied(model, rng):
    given = {name: np.copy(a) if np.ndim(a) else a for name, a in arguments_of(model).items()}
    given["key_projection"] = np.asfortranarray(given["key_projection"])
    layer = fe.Layer.from_arrays(**given)
    table, others = weakref.ref(given.pop("table")), weakref.ref(given["value_projection"])
    for array in filter(np.ndim, given.values()):
        array[:] = 0
    del given, array
    gc.collect()
    assert others() is None
    assert_runs(layer, model, rng)
    table()[5] = 3
    assert (layer.lookup([5]) == 3).all()
    del layer
    assert table() is None


def test_parameters_of_a_module(model, rng):
    torch = pytest.importorskip("torch")
    given = arguments_of(model)
    for name in ("table", "key_projection", "key_norm"):
        given[name] = torch.nn.Parameter(to_torch(given[name]))
    assert_runs(fe.Layer.from_arrays(**given), model, rng)


@pytest.mark.parametrize(
    ("change", "exception", "message"),
    [
        ({"table": np.ones((9, 16), np.float32)}, ValueError, "head 0 has 101 rows"),
        ({"table": np.ones((16, 500), np.float32).T}, ValueError, "^table: .* contiguous"),
        ({"table": np.ones((500, 16), ml_dtypes.float8_e4m3fn)}, ValueError, "need their scale"),
        ({"table": np.ones((500, 8), np.uint8)}, ValueError, "scales are missing"),
        ({"table": None}, ValueError, "^table: "),
        ({"table": fe.Quantized(np.ones((500, 9), np.uint8), gguf_type="Q4_0")}, ValueError, "18"),
        ({"head_sizes": [3, 5, 7]}, ValueError, "^head_sizes: there are 3 for 3 multipliers"),
        ({"multipliers": [1.0, 3.0, 5.0]}, TypeError, "^multipliers: "),
        ({"key_norm": np.ones(96)}, ValueError, r"^key_norm: .*\(streams, width\)"),
        ({"query_norm": np.ones((4, 23))}, ValueError, r"^query_norm .* needs \(4, 24\)"),
        ({"query_norm": np.ones((24, 4))}, ValueError, r"^query_norm .* needs \(4, 24\)"),
        ({"conv_norm": np.ones((24, 4))}, ValueError, r"^conv_norm .* needs \(4, 24\)"),
        ({"bias": np.ones((24, 5))}, ValueError, r"^bias .* needs \(5, 24\)"),
        ({"head_sizes": np.full((3, 2), 5), "row_width": 16}, ValueError, r"needs \(2, 3\)"),
        ({"token_map": np.ones((10, 10), int)}, ValueError, r"^token_map has the shape"),
        ({"table": fe.Quantized(*NVFP4)}, ValueError, "^table: NVFP4 codes need the whole"),
        (
            {"table": fe.Quantized(np.ones((500, 16), np.float32), NVFP4[1])},
            ValueError,
            "no scales",
        ),
        ({"value_projection": None}, ValueError, "found 96, but this layer needs 120"),
        ({"conv": np.ones((4, 96))}, ValueError, r"^conv .* needs \(96, 1, 4\)"),
        ({"conv_norm": None}, ValueError, "^conv_norm: "),
        ({"vocab_size": None}, ValueError, "^vocab_size: "),
        ({"pad_id": 100}, ValueError, "^pad_id"),
        ({"eos_id": None}, TypeError, "^pad_id"),
        ({"token_map": np.full(100, -1)}, ValueError, "^token_map has the id -1"),
        ({"epsilon": float("nan")}, ValueError, "^epsilon"),
    ],
)
def test_arrays_that_do_not_fit(model, change, exception, message):
    with pytest.raises(exception, match=message):
        fe.Layer.from_arrays(**arguments_of(model) | change)
