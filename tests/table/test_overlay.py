"""Overlays on tables and layers. Expected rows are NumPy's float32 arithmetic."""

import dataclasses
import gc

import numpy as np
import pytest
from support import DTYPES, assert_accurate, qwen_model, write_qwen, write_safetensors
from support.checkpoints import qwen_config, qwen_tensors
from support.deepseek import write_deepseek
from support.formats import TABLE, write_checkpoint
from support.graphs import Graph
from support.tables import FORMATS, assert_rows, write_table_in

import flash_engram as fe

everywhere = pytest.mark.parametrize("placement", ["device", "host", "disk"])


def some_rows(rng, ids, width, mode="add"):
    return fe.Overlay(ids, rng.standard_normal((len(ids), width), np.float32) / 3, mode)


def changed(table, *overlays):
    table = table.astype(np.float32)
    for overlay in sorted(overlays, key=lambda overlay: overlay.mode == "add"):
        kept = 0 if overlay.mode == "replace" else table[overlay.row_ids]
        table[overlay.row_ids] = kept + overlay.values
    return table


@everywhere
@pytest.mark.parametrize(("name", "dtype"), [*zip(FORMATS, [*DTYPES, "float32"], strict=True)])
def test_rows_are_added_to_and_replaced(place, tmp_path, rng, placement, name, dtype):
    model, _ = write_table_in(name, tmp_path)
    order = rng.permutation(len(model.table))
    overlays = [some_rows(rng, order[:90], 160), some_rows(rng, order[90:120], 160, "replace")]
    options = {"device": place.device, "dtype": dtype, "placement": placement}
    table = fe.Table.load(tmp_path, overlay=overlays, **options)
    assert table.overlays == tuple(overlays)
    wanted = changed(model.table, *overlays)
    for ids in (order[:1], order[-1:], rng.integers(-1, table.rows, 2500)):
        assert_rows(place.call(table.lookup, ids), wanted, ids)
    assert_rows(place.call(lambda ids: table.wait(table.prefetch(ids)), ids), wanted, ids)
    stored = place.call(table.lookup_stored, ids)
    assert_rows(place.call(table.dequantize, stored, ids), wanted, ids)
    with pytest.raises(ValueError, match=r"^row_ids: .*overlay"):
        place.call(table.dequantize, stored)

    table.set_overlay(None)
    assert table.overlays == ()
    assert_rows(place.call(table.lookup, ids), model.table, ids)
    assert_rows(place.call(table.dequantize, stored), model.table, ids)


@pytest.mark.parametrize("seed", range(6))
def test_any_width_and_any_number_of_rows(place, tmp_path, seed):
    rng = np.random.default_rng(seed)
    width, count = [(1, 0), (37, 1), (8, 7), (6, 8), (24, 4095), (3, 5000)][seed]
    matrix = rng.standard_normal((5000, width), np.float32) * np.float32(2.0**-126)
    write_safetensors(tmp_path / "m.safetensors", {"m.weight": matrix})
    tiny = rng.standard_normal((count, width), np.float32) * np.float32(2.0**-128)
    overlay = fe.Overlay(rng.permutation(5000)[:count], tiny)
    table = fe.Table.load(tmp_path / "m.safetensors", "m", device=place.device, overlay=overlay)
    ids = rng.permutation(5000)
    assert_rows(place.call(table.lookup, ids), changed(matrix, overlay), ids)


def test_ranges_add_up_and_change_each_row_once(place, checkpoint, model, rng):
    overlays = [some_rows(rng, [3, 200], 16), some_rows(rng, [5, 300], 16, "replace")]
    parts = [
        fe.Table.load(checkpoint, device=place.device, shard=(rank, 3), overlay=overlays)
        for rank in range(3)
    ]
    ids, wanted = np.array([3, 5, 4, 200, 300, -1]), changed(model.table, *overlays)
    assert_rows(sum(place.call(part.lookup, ids) for part in parts), wanted, ids)
    stored = sum(place.call(part.lookup_stored, ids) for part in parts)
    assert_rows(place.call(parts[2].dequantize, stored, ids), wanted, ids)


def test_additions_are_summed_and_follow_a_replacement(checkpoint, model):
    def row(value, mode="add"):
        return fe.Overlay([9], np.full((1, 16), value, np.float32), mode)

    table = fe.Table.load(checkpoint, overlay=[row(1), row(8, "replace"), row(2)])
    assert (table.lookup([9]) == 11).all()
    with pytest.raises(ValueError, match=r"^overlay: it replaces row 9, and so does another"):
        table.set_overlay([row(1, "replace"), row(2, "replace")])
    with pytest.raises(ValueError, match=r"row 9 overflows"):
        table.set_overlay([row(3e38), row(3e38)])
    assert (table.lookup([9]) == 11).all()
    assert len(table.overlays) == 3


@everywhere
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_layer_fetches_the_changed_rows(place, checkpoint, model, rng, placement, dtype):
    overlay = some_rows(rng, rng.permutation(len(model.table))[:200], 16)
    layer = fe.Layer.load(checkpoint, None, place.device, dtype, placement, overlay=overlay)
    taught = dataclasses.replace(model, table=changed(model.table, overlay))
    for shape in [(3, 1), (2, 150)]:
        ids, hidden = model.inputs(rng, shape, dtype)
        mask = rng.random(shape) < 0.9
        assert_accurate(place.call(layer, ids, hidden, mask=mask), taught, ids, hidden, mask=mask)
    pending = layer.prefetch(place.put(ids))
    assert_accurate(place.call(layer.apply, pending, hidden), taught, ids, hidden)
    layer.embedding.set_overlay(None)
    assert_accurate(place.call(layer, ids, hidden), model, ids, hidden)


def test_layers_that_share_a_table_share_its_overlay(checkpoint, model, rng):
    table = fe.Table.load(checkpoint)
    layer = fe.Layer.load(checkpoint, table=table)
    overlay = some_rows(rng, np.arange(300), 16)
    table.set_overlay(overlay)
    ids, hidden = model.inputs(rng, (1, 20))
    taught = dataclasses.replace(model, table=changed(model.table, overlay))
    assert_accurate(layer(ids, hidden), taught, ids, hidden)
    with pytest.raises(ValueError, match=r"^overlay: .*set it there"):
        fe.Layer.load(checkpoint, table=table, overlay=overlay)


@pytest.mark.devices("cuda")
@everywhere
def test_graphs_see_every_later_overlay(checkpoint, model, rng, placement):
    layer = fe.Layer.load(checkpoint, device="cuda", table=placement)
    table = layer.embedding
    ids, hidden = model.inputs(rng, (2, 40))
    rows = rng.integers(-1, table.rows, 3000)
    whole = Graph(layer, input_ids=ids, hidden=hidden)
    lookup = Graph(table.lookup, row_ids=rows)
    for count in (5, 400, None, 17, 0, None):
        overlays = [] if count is None else [some_rows(rng, rng.permutation(400)[:count], 16)]
        table.set_overlay(overlays)
        wanted = changed(model.table, *overlays)
        assert_rows(lookup(), wanted, rows)
        assert_accurate(whole(), dataclasses.replace(model, table=wanted), ids, hidden)


@pytest.mark.devices("cuda")
def test_a_graph_that_could_not_apply_an_overlay_refuses_one(tmp_path, rng):
    import torch

    model = qwen_model(width=128, row_width=64)
    write_qwen(tmp_path, model, "bfloat16", "float8_e4m3fn")
    layer = fe.Layer.load(tmp_path, device="cuda", projection="fp8")
    overlay = some_rows(rng, np.arange(len(model.table)), 64, "replace")
    ids, hidden = model.inputs(rng, (2, 40), "bfloat16")
    term = dataclasses.replace(model, table=overlay.values).term(ids, hidden)
    if torch.cuda.get_device_capability() >= (8, 9):
        graph = Graph(layer, input_ids=ids, hidden=hidden)
        with pytest.raises(ValueError, match=r"^overlay: a CUDA graph .*the table's FP8 codes"):
            layer.embedding.set_overlay(overlay)

    other = fe.Layer.load(tmp_path, device="cuda", projection="fp8")
    other.embedding.set_overlay(fe.Overlay([], np.zeros((0, 64))))
    graph = Graph(other, input_ids=ids, hidden=hidden)
    other.embedding.set_overlay(overlay)
    error = graph().astype(np.float64) - hidden.astype(np.float64) - term
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(term)  # the bound of projection="fp8"

    stored = np.zeros((3, other.embedding.row_bytes), np.uint8)
    other.embedding.set_overlay(None)
    graph = Graph(other.embedding.dequantize, stored=stored)
    with pytest.raises(ValueError, match=r"^overlay: a CUDA graph .*without their ids"):
        other.embedding.set_overlay(overlay)
    del graph
    gc.collect()


@pytest.mark.parametrize(
    ("ids", "values", "mode", "message"),
    [
        ([4, 2, 4], np.ones((3, 16)), "add", "row 4 is named twice"),
        ([4, -1], np.ones((2, 16)), "add", "row -1 is negative"),
        ([4, 5], [[0.0] * 16, [np.nan] * 16], "add", "row 5 has the value nan"),
        ([4, 5], np.ones((3, 16)), "add", r"^values: .*\(3, 16\)"),
        ([4], np.ones(16), "add", "^values: "),
        ([4], np.ones((1, 16)), "set", "^mode: 'set'"),
        ([4], np.ones((1, 17)), "add", "17 elements, but the table's have 16"),
        ([4, 424], np.ones((2, 16)), "add", "row 424, but the table has 424 rows"),
    ],
)
def test_bad_rows_are_refused_by_name(checkpoint, ids, values, mode, message):
    with pytest.raises(ValueError, match=message):
        fe.Table.load(checkpoint, overlay=fe.Overlay(ids, values, mode))


def test_an_overlay_records_its_table_and_is_refused_by_another(checkpoint, tmp_path, rng):
    overlay = some_rows(rng, [1, 2], 16)
    assert overlay.layer is None
    fe.Layer.load(checkpoint, overlay=overlay)
    assert overlay.layer == 1
    overlay.save(path := tmp_path / "facts.safetensors")
    fe.Table.load(checkpoint, overlay=path)
    for number, (other, message) in enumerate(
        [(qwen_model(1), "other multipliers"), (qwen_model(head_size=50), "table of 424 rows")]
    ):
        folder = write_qwen(tmp_path / str(number), other)
        for load in (fe.Table.load, fe.Layer.load):
            with pytest.raises(ValueError, match=rf"^overlay .*facts.safetensors: .*{message}"):
                load(folder, overlay=path)
    with pytest.raises(ValueError, match="it is for layer 3, but the table is that of layer 1"):
        fe.Table.load(checkpoint, overlay=fe.Overlay([1], np.ones((1, 16)), layer=3))


def test_each_layer_takes_its_own_part(tmp_path, rng):
    write_deepseek(tmp_path)
    numbers = [layer["layer"] for layer in fe.inspect(tmp_path)["layers"]]
    tables = [fe.Table.load(tmp_path, layer=number, dtype="float32") for number in numbers]
    values = rng.standard_normal((2, 1, tables[0].width), np.float32)
    parts = [fe.Overlay([6], v, "replace", table=t) for v, t in zip(values, tables, strict=True)]
    fe.Overlay.join(parts).save(path := tmp_path / "facts.safetensors")
    both = fe.Overlay.load(path)
    assert [part.layer for part in both.parts] == numbers
    with pytest.raises(ValueError, match=r"^row_ids: this overlay has 2 parts"):
        _ = both.row_ids
    for number, row in zip(numbers, values, strict=True):
        table = fe.Table.load(tmp_path, layer=number, dtype="float32", overlay=both)
        np.testing.assert_array_equal(table.lookup([6]), row)
    with pytest.raises(ValueError, match=f"it is for layer {numbers[0]}, but"):
        tables[1].set_overlay(parts[0])


@pytest.mark.parametrize("name", ["trained", "overlay"])
def test_a_checkpoints_trained_rows_are_a_part_of_its_table(place, model, tmp_path, rng, name):
    own = some_rows(rng, np.arange(0, 400, 2), 16)
    beside = {f"{TABLE}.{name}_ids": own.row_ids, f"{TABLE}.{name}_delta": own.values}
    write_checkpoint(tmp_path, qwen_config(model), qwen_tensors(model) | beside)
    trained = changed(model.table, own)
    layer = fe.Layer.load(tmp_path, device=place.device)
    ids, hidden = model.inputs(rng, (1, 20))
    taught = dataclasses.replace(model, table=trained)
    assert_accurate(place.call(layer, ids, hidden), taught, ids, hidden)

    more = some_rows(rng, [2, 3], 16, "replace")
    table, rows = fe.Table.load(tmp_path, device=place.device, overlay=more), np.arange(6)
    assert_rows(place.call(table.lookup, rows), changed(trained, more), rows)
    table.set_overlay(None)
    assert_rows(place.call(table.lookup, rows), trained, rows)
