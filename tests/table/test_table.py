"""A table on its own, and as a part of layers."""

import dataclasses
import gc
import os
import subprocess
import sys

import numpy as np
import pytest
from support import (
    DTYPES,
    Place,
    assert_accurate,
    qwen_model,
    to_numpy,
    write_qwen,
    write_safetensors,
)
from support.graphs import Graph
from support.tables import FORMATS, write_table_in

import flash_engram as fe

everywhere = pytest.mark.parametrize("placement", ["device", "host", "disk"])


@pytest.fixture(scope="module")
def matrix():
    return np.random.default_rng(2).standard_normal((1000, 37)).astype("bfloat16")


@pytest.fixture(scope="module")
def file(matrix, tmp_path_factory):
    """Two matrices and a vector, with no config."""
    path = tmp_path_factory.mktemp("plain") / "model.safetensors"
    write_safetensors(path, {"a.weight": matrix[::-1], "b.weight": matrix, "b.bias": matrix[0]})
    return path


def expected(matrix, ids, dtype="bfloat16", first=0, end=1000):
    return np.where(((first <= ids) & (ids < end))[..., None], matrix[ids], 0).astype(dtype)


def same_bits(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert found.tobytes() == wanted.tobytes()


@everywhere
@pytest.mark.parametrize("dtype", [None, *DTYPES])
def test_any_matrix_by_its_name(place, file, matrix, rng, placement, dtype):
    table = fe.Table.load(file, "b.weight", device=place.device, dtype=dtype, placement=placement)
    assert (table.rows, table.width, table.format, table.nbytes) == (1000, 37, "bf16", 74_000)
    assert (table.placement, table.dtype) == (placement, dtype or "bfloat16")
    for shape in [(), (0,), (3, 5), (9000,)]:
        ids = np.asarray(rng.integers(-1, 1000, shape))
        same_bits(place.call(table.lookup, ids), expected(matrix, ids, table.dtype))


@everywhere
def test_lookups_in_two_halves_finish_in_any_order(place, file, matrix, rng, placement):
    table = fe.Table.load(file, "b.weight", device=place.device, placement=placement)
    each = [rng.integers(-1, 1000, count) for count in (1, 0, 300, 9000)]
    outs = [place.put(np.ones((len(ids), 37), "bfloat16")) for ids in each]
    pending = [table.prefetch(place.put(ids), out=out) for ids, out in zip(each, outs, strict=True)]
    table.prefetch(place.put(each[3]))  # dropped
    for i in (2, 0, 3, 1):
        assert table.wait(pending[i]) is outs[i]
        same_bits(to_numpy(outs[i]), expected(matrix, each[i]))
    with pytest.raises(ValueError, match=r"^pending: .*already"):
        table.wait(pending[0])
    with pytest.raises(ValueError, match=r"^pending: .*another table"):
        fe.Table.load(file, "a.weight").wait(table.prefetch([1]))


@pytest.mark.devices("cpu", "cuda")
@everywhere
def test_a_prefetch_copies_its_ids(place, file, matrix, rng, placement):
    table = fe.Table.load(file, "b.weight", device=place.device, placement=placement)
    ids = rng.integers(0, 1000, 9000)
    given = place.put(ids.copy())
    pending = table.prefetch(given)
    given[:] = 0
    same_bits(to_numpy(table.wait(pending)), expected(matrix, ids))


@everywhere
@pytest.mark.parametrize("name", FORMATS)
def test_ranges_add_up_to_the_table(place, tmp_path, rng, placement, name):
    model, stored = write_table_in(name, tmp_path)
    rows = len(stored)
    ids = rng.integers(-1, rows, (3, 40))
    options = {"device": place.device, "dtype": "float32", "placement": placement}
    parts = [fe.Table.load(tmp_path, row_range=r, **options) for r in [(0, 7), (7, 7), (7, rows)]]
    assert [(part.rows, part.held_rows) for part in parts] == [(rows, n) for n in (7, 0, rows - 7)]
    wanted = expected(model.table, ids, "float32", end=rows)
    np.testing.assert_array_equal(sum(place.call(part.lookup, ids) for part in parts), wanted)
    codes = sum(place.call(part.lookup_stored, ids) for part in parts)
    same_bits(codes, expected(stored, ids, "uint8", end=rows))
    np.testing.assert_array_equal(place.call(parts[1].dequantize, codes, ids), wanted)


@pytest.mark.resident
@everywhere
@pytest.mark.parametrize("name", FORMATS)
def test_a_bad_id_gives_nan_also_through_the_stored_rows(place, tmp_path, placement, name):
    model, _ = write_table_in(name, tmp_path)
    table = fe.Table.load(tmp_path, device=place.device, dtype="float32", placement=placement)
    for lookup, decode in [(table.lookup, np.copy), (table.lookup_stored, table.dequantize)]:
        out = place.call(lookup, [3, table.rows, -2, 4])
        with pytest.raises(ValueError, match=r"^row_ids: entry [12] is"):
            table.lookup(place.put([0]))
        assert np.isnan(decode(out)[1:3]).all()
        np.testing.assert_array_equal(decode(out)[[0, 3]], model.table[3:5])


@pytest.mark.devices("cuda")
def test_a_failed_read_gives_nan_in_its_own_rows(matrix, tmp_path):
    write_safetensors(tmp_path / "model.safetensors", {"w": matrix})
    table, place = (
        fe.Table.load(tmp_path, "w", device="cuda", placement="disk"),
        Place("cuda", True),
    )
    table.lookup([5])  # now in the cache
    os.truncate(tmp_path / "model.safetensors", 100)
    out = place.call(table.lookup, [900, 5, -1])
    with pytest.raises(fe.CheckpointError, match="cut short"):
        table.check(wait=False)
    assert np.isnan(out[0]).all()
    same_bits(out[1:], expected(matrix, np.array([5, -1])))


@pytest.mark.devices("cuda")
@everywhere
@pytest.mark.parametrize("count", [16, 200_000])
def test_prefetch_and_wait_in_two_graphs(file, matrix, rng, placement, count):
    table, pending = fe.Table.load(file, "b.weight", device="cuda", placement=placement), []
    first = Graph(lambda ids: pending.append(table.prefetch(ids)), ids=np.zeros(count, np.int64))
    second = Graph(lambda one: table.wait(pending.pop()) * one, one=np.ones(1, "bfloat16"))
    for _ in range(3):
        ids, others = rng.integers(0, 1000, (2, count))
        first(ids=ids)
        same_bits(table.lookup(others), matrix[others])
        same_bits(second(), matrix[ids])


@pytest.mark.devices("cuda")
def test_needs_no_cublas(file):
    program = f"""
import flash_engram as fe
fe.Table.load({str(file)!r}, "b.weight", device="cuda", dtype="float32").lookup([1])
assert "cublas" not in open("/proc/self/maps").read()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_one_table_from_another_file_serves_two_layers(device, checkpoint, tmp_path, rng):
    model, second = qwen_model(), qwen_model(5)
    model.table = second.table = qwen_model(6).table
    write_safetensors(tmp_path / "rows.safetensors", {"rows": model.table.astype(np.float32)})
    table = fe.Table.load(tmp_path / "rows.safetensors", "rows", device=device)
    layers = [
        fe.Layer.load(checkpoint, device=device, table=table),
        fe.Layer.load(write_qwen(tmp_path / "second", second), None, device, "bfloat16", table),
    ]
    assert layers[0].embedding is layers[1].embedding is table
    del table
    gc.collect(0)
    for layer, oracle in zip(layers, (model, second), strict=True):
        ids, hidden = oracle.inputs(rng, (4, 60), layer.dtype)
        assert_accurate(layer(ids, hidden), oracle, ids, hidden)


def test_the_larger_table_of_another_layer(checkpoint, model, tmp_path):
    other = qwen_model(head_size=151)
    fe.convert(write_qwen(tmp_path / "other", other), theirs := tmp_path / "theirs")
    fe.convert(checkpoint, ours := tmp_path / "ours")
    for path in (checkpoint, ours):
        with pytest.raises(ValueError, match=r"^table: .* heads have other sizes"):
            fe.Layer.load(path, table=fe.Table.load(theirs))
    for table, rows in ((fe.Table.load(theirs, "table"), other), (fe.Table.load(ours), model)):
        layer = fe.Layer.load(checkpoint, table=table)
        np.testing.assert_array_equal(layer.lookup([3, 90]), rows.table[[3, 90]])


def test_a_table_of_the_same_size_for_other_multipliers(checkpoint, model, tmp_path):
    other = write_qwen(tmp_path, dataclasses.replace(model, multipliers=model.multipliers + 2))
    with pytest.raises(ValueError, match=r"^table: .* hash has other multipliers"):
        fe.Layer.load(checkpoint, table=fe.Table.load(other))


def test_a_name_is_not_taken_for_a_longer_one(tmp_path):
    rows = np.ones((4, 8), np.float32)
    write_safetensors(path := tmp_path / "rows", {"a": rows, "a.weight": 2 * rows})
    with pytest.raises(fe.CheckpointError, match=r"the tensor a\.weight is not one"):
        fe.Table.load(path, "a")
    np.testing.assert_array_equal(fe.Table.load(path, "a.weight").lookup([1]), 2 * rows[:1])


def test_a_table_that_does_not_fit_the_layer(file, checkpoint, load):
    with pytest.raises((ValueError, fe.CheckpointError), match=r"37.*16|16.*37"):
        fe.Layer.load(checkpoint, table=fe.Table.load(file, "b.weight"))
    with pytest.raises(ValueError, match=r"^table: .*shard"):
        fe.Layer.load(checkpoint, table=load("cpu").embedding, shard=(0, 2))


@pytest.mark.devices("cuda", "webgpu")
def test_a_table_on_another_device(layer, checkpoint):
    with pytest.raises(ValueError, match=r"^table: it is on .*but the layer runs on cpu"):
        fe.Layer.load(checkpoint, table=layer.embedding)


@pytest.mark.parametrize(
    ("arguments", "exception", "message"),
    [
        ({"tensor": "c.weight"}, fe.CheckpointError, "c.weight"),
        ({"tensor": "b.bias"}, fe.CheckpointError, "b.bias"),
        ({"tensor": None}, fe.CheckpointError, "config.json"),
        ({"tensor": 3}, TypeError, "^tensor: 3"),
        ({"placement": "tape"}, ValueError, "^placement: .tape."),
        ({"row_range": (5, 4)}, ValueError, r"^row_range: \(5, 4\)"),
        ({"row_range": (0, 1001)}, ValueError, "^row_range: .*1000 rows"),
        ({"row_range": 7}, TypeError, "^row_range: 7"),
        ({"row_range": (0, 9), "shard": (0, 2)}, ValueError, "^row_range: .*both"),
    ],
)
def test_wrong_load_argument(file, arguments, exception, message):
    with pytest.raises(exception, match=message):
        fe.Table.load(file, **{"tensor": "b.weight", **arguments})
