"""The layer's call against the float64 model."""

import numpy as np
import pytest
from support import DTYPES, assert_accurate, qwen_model, relative_error, to_numpy, write_qwen

import flash_engram as fe

ODD_SHAPES = {
    "smallest": {"width": 3, "streams": 1, "order": 2, "heads_per_order": 1, "row_width": 1},
    "no-vector-fits": {"width": 67, "streams": 3, "heads_per_order": 3, "row_width": 7},
    "long-history": {"width": 10, "streams": 2, "order": 5, "row_width": 6, "conv_kernel": 6},
    "one-tap": {"width": 33, "streams": 5, "conv_kernel": 1},
    "wide": {"width": 520, "streams": 2, "row_width": 40},
}


@pytest.mark.parametrize("dtype", DTYPES)
def test_dense_batch(place, load, model, rng, dtype):
    ids, hidden = model.inputs(rng, (3, 37), dtype)
    assert_accurate(place.call(load(place.device, dtype), ids, hidden), model, ids, hidden)


@pytest.mark.parametrize("dtype", DTYPES)
def test_masked_ids_are_never_checked(place, load, model, rng, dtype):
    ids, hidden = model.inputs(rng, (3, 29), dtype)
    mask = rng.random(ids.shape) < 0.7
    ids[~mask] = rng.choice([-100, 2**40], (~mask).sum())
    out = place.call(load(place.device, dtype), ids, hidden, mask=mask)
    assert_accurate(out, model, ids, hidden, mask=mask)


@pytest.mark.parametrize("mask_type", ["bool", "uint8", "int32", "int64"])
@pytest.mark.parametrize("id_type", ["int32", "int64"])
def test_row_ids_are_exact(place, layer, model, rng, id_type, mask_type):
    ids = model.inputs(rng, (4, 21), eos_share=0.2)[0].astype(id_type)
    mask = (rng.random(ids.shape) < 0.8).astype(mask_type)
    found = place.call(layer.row_ids, ids, mask=mask)
    assert found.dtype == np.int64
    np.testing.assert_array_equal(found, model.row_ids(ids, mask=mask))


def test_packed_batch_with_empty_sequences_and_a_tail(place, layer, model, rng):
    offsets = [0, 0, 1, 14, 14, 16, 50, 50]
    ids, hidden = model.inputs(rng, 55)
    ids[50:] = -5
    out = place.call(layer, ids, hidden, cu_seqlens=offsets)
    assert_accurate(out, model, ids, hidden, cu_seqlens=offsets)
    np.testing.assert_array_equal(out[50:], hidden[50:])
    found = place.call(layer.row_ids, ids, cu_seqlens=offsets)
    np.testing.assert_array_equal(found, model.row_ids(ids, cu_seqlens=offsets))


def test_hidden_may_have_an_axis_of_streams(place, layer, model, rng):
    ids, hidden = model.inputs(rng, (2, 9))
    hidden = hidden.reshape(2, 9, model.streams, model.width)
    assert_accurate(place.call(layer, ids, hidden), model, ids, hidden)


def test_in_place(place, layer, model, rng):
    ids, hidden = model.inputs(rng, (2, 70))
    both = place.put(hidden.copy())
    assert layer(place.put(ids), both, out=both) is both
    assert_accurate(both, model, ids, hidden)


@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (0, 0)])
def test_no_tokens(place, layer, model, rng, shape):
    ids, hidden = model.inputs(rng, shape)
    assert place.call(layer, ids, hidden).shape == hidden.shape
    rows = place.call(layer.row_ids, ids)
    assert place.call(layer.lookup, rows).shape == (*shape, model.heads, layer.row_width)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stored", [*DTYPES, "float8_e4m3fn"])
def test_lookup_is_exact(place, model, rng, tmp_path, stored, dtype):
    write_qwen(tmp_path, model, table_dtype=stored, shards=3)
    layer = fe.Layer.load(tmp_path, device=place.device, dtype=dtype)
    ids = rng.permutation(len(model.table)).reshape(2, -1, 4)
    found = place.call(layer.lookup, ids)
    assert found.dtype == dtype
    np.testing.assert_array_equal(found.astype(np.float32), model.table[ids])


def test_rows_take_the_place_of_the_table(place, layer, model, rng):
    ids, hidden = model.inputs(rng, (2, 11))
    other = (ids + 1) % model.vocab_size
    rows = model.table[model.row_ids(other)]
    assert_accurate(place.call(layer, ids, hidden, rows=rows), model, other, hidden)
    pending = layer.prefetch(place.put(ids), rows=place.put(rows.reshape(2, 11, -1)))
    assert_accurate(layer.apply(pending, place.put(hidden)), model, other, hidden)


def test_gates(place, layer, model, rng):
    ids, hidden = model.inputs(rng, (2, 19))
    mask = rng.random(ids.shape) < 0.8
    found = place.call(layer.gates, ids, hidden, mask=mask)
    assert found.dtype == np.float32
    assert relative_error(found, model.gates(ids, hidden, mask=mask)) < 1e-4


def test_hidden_state_of_zeros_gives_gates_of_one_half(place, layer, model, rng):
    ids, hidden = model.inputs(rng, (1, 12))
    hidden[:] = 0
    gates = place.put(np.zeros((1, 12, model.streams), np.float32))
    assert_accurate(place.call(layer, ids, hidden, gates=gates), model, ids, hidden)
    np.testing.assert_allclose(to_numpy(gates), 0.5, rtol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", ODD_SHAPES)
def test_odd_shapes_whole_and_in_chunks(device, rng, tmp_path, shape, dtype):
    model = qwen_model(2, **ODD_SHAPES[shape])
    layer = fe.Layer.load(write_qwen(tmp_path, model, dtype, "float8_e4m3fn"), device=device)
    ids, hidden = model.inputs(rng, (5, 61), dtype)
    np.testing.assert_array_equal(layer.row_ids(ids), model.row_ids(ids))
    assert_accurate(layer(ids, hidden), model, ids, hidden)
    state = layer.new_state(5)
    cuts = [slice(0, 1), slice(1, 3), slice(3, 40), slice(40, 41), slice(41, 61)]
    chunks = [layer(ids[:, cut], hidden[:, cut], state=state) for cut in cuts]
    assert_accurate(np.concatenate(chunks, 1), model, ids, hidden)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("chunk", [1, 2, 5, 14])
def test_eos_at_every_place_and_pair_of_places(place, load, model, rng, chunk, dtype):
    length = 14
    places = [(i, j) for i in range(length) for j in range(i, min(i + 4, length))]
    ids, hidden = model.inputs(rng, (len(places), length), dtype, eos_share=0)
    for row, both in zip(ids, places, strict=True):
        row[list(both)] = model.eos
    layer = load(place.device, dtype)
    state = layer.new_state(len(places))
    rows, outs = [], []
    for first in range(0, length, chunk):
        cut = slice(first, first + chunk)
        rows.append(place.call(layer.row_ids, ids[:, cut], state=state))
        outs.append(place.call(layer, ids[:, cut], hidden[:, cut], state=state))
    np.testing.assert_array_equal(np.concatenate(rows, 1), model.row_ids(ids))
    assert_accurate(np.concatenate(outs, 1), model, ids, hidden)


def test_attributes_describe_the_checkpoint(layer, device, model):
    assert layer.device.startswith(device)
    assert (layer.layer, layer.dtype, layer.vocab_size) == (1, "float32", model.vocab_size)
    assert (layer.streams, layer.width, layer.order, layer.heads) == (4, 24, 3, 4)
    assert (layer.table_rows, layer.row_width) == model.table.shape
    assert layer.table_bytes == model.table.nbytes
    assert layer.table in ("device", "host", "disk")
