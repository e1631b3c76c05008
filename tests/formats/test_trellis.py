"""Reading EXL3's and NGQ2's tables."""

import dataclasses

import numpy as np
import pytest
from support import assert_accurate
from support.command import engram
from support.formats import TABLE
from support.opening import assert_opens, assert_refused
from support.tables import assert_rows
from support.trellis import EXL3_FILE, ngq2_entries, read_by_exllamav3, write_exl3, write_ngq2

import flash_engram as fe

pytestmark = pytest.mark.foreign


def write(folder, name, width=160):
    return write_ngq2(folder, width) if name == "ngq2" else write_exl3(folder, int(name[-1]), width)


@pytest.mark.parametrize(
    ("name", "width"),
    [
        *((f"trellis{bits}", width) for bits in range(1, 9) for width in (160, 96)),
        *[("trellis1", 16), ("trellis4", 4), ("trellis4", 44), ("trellis8", 2), ("trellis8", 38)],
        *[("ngq2", 160), ("ngq2", 8), ("ngq2", 104)],
    ],
)
def test_every_row_bit_for_bit(device, tmp_path, name, width):
    layer = assert_opens(tmp_path, write(tmp_path, name, width), device)
    assert layer.table_format == name


@pytest.mark.parametrize("placement", ["device", "host", "disk"])
@pytest.mark.parametrize("name", ["trellis2", "trellis5", "ngq2"])
def test_every_way_to_a_row_knows_its_head(place, tmp_path, rng, placement, name):
    model = write(tmp_path, name)
    options = {"device": place.device, "dtype": "bfloat16", "placement": placement}
    table = fe.Table.load(tmp_path, **options)
    for ids in (model.offsets, model.offsets - 1, rng.integers(-1, table.rows, 5000)):
        assert_rows(place.call(table.lookup, ids), model.table, ids)
    assert_rows(place.call(lambda ids: table.wait(table.prefetch(ids)), ids), model.table, ids)

    ranks = [fe.Table.load(tmp_path, shard=(rank, 3), **options) for rank in range(3)]
    assert_rows(sum(place.call(rank.lookup, ids) for rank in ranks), model.table, ids)
    stored = sum(place.call(rank.lookup_stored, ids) for rank in ranks)
    assert_rows(place.call(ranks[1].dequantize, stored, ids), model.table, ids)

    changed = model.table.copy()
    changed[ids[:50].clip(0)] += 1
    rows = np.unique(ids[:50].clip(0))
    overlay = fe.Overlay(rows, np.ones((len(rows), 160)))
    layer = fe.Layer.load(tmp_path, None, place.device, "float32", placement, overlay=overlay)
    taught = dataclasses.replace(model, table=changed)
    for shape in [(3, 1), (2, 150)]:
        tokens, hidden = model.inputs(rng, shape)
        assert_accurate(place.call(layer, tokens, hidden), taught, tokens, hidden)
    pending = layer.prefetch(place.put(tokens))
    assert_accurate(place.call(layer.apply, pending, hidden), taught, tokens, hidden)


def test_stored_rows_need_their_ids(tmp_path):
    write_exl3(tmp_path, 3)
    table = fe.Table.load(tmp_path)
    with pytest.raises(ValueError, match="trellis3 decode only with their ids"):
        table.dequantize(table.lookup_stored([1]))


def test_the_ngq2_oracle_gives_the_published_entries():
    entries, negated = ngq2_entries(((37 * np.arange(40) + 5) % 256).astype(np.uint8)[None])
    assert entries[0, [0, 1, 2, 79]].tolist() == [490, 224, 106, 391]
    assert negated[0, [0, 1, 2, 79]].tolist() == [False, False, True, True]


@pytest.mark.parametrize("name", ["trellis1", "trellis6", "ngq2"])
def test_a_converted_file_keeps_the_codes(device, tmp_path, name):
    model = write(tmp_path / "source", name)
    fe.convert(tmp_path / "source", tmp_path / "layer")
    assert assert_opens(tmp_path / "layer", model, device).table_format == name
    assert fe.inspect(tmp_path / "source")["layers"][0]["table_format"] == name


@pytest.mark.parametrize("shards", [1, 3])
def test_exl3s_file_alone(tmp_path, shards):
    model = write_exl3(tmp_path / "model", 4, 96, shards)
    ids = np.arange(len(model.table))
    beside = fe.Table.load(tmp_path / "model" / EXL3_FILE, dtype="float32")
    alone = (tmp_path / "model" / EXL3_FILE).rename(tmp_path / "table.safetensors")
    for table in (beside, fe.Table.load(alone), fe.Table.load(alone, TABLE)):
        np.testing.assert_array_equal(table.lookup(ids), model.table)
    with pytest.raises(ValueError, match=r"^layer: found 14"):
        fe.Table.load(alone, layer=14)


@pytest.mark.parametrize("where", ["in its model", "alone", "alone in a folder"])
def test_inspect_and_convert_take_exl3s_file(tmp_path, where):
    model, path = write_exl3(tmp_path / "model", 4, 32), tmp_path / "model" / EXL3_FILE
    if where != "in its model":
        path = path.rename(tmp_path / EXL3_FILE)
        path = path if where == "alone" else tmp_path
    summary = fe.inspect(path)
    (table,), rows = summary["tables"], len(model.table)
    assert (summary["family"], summary["layers"], table["tensor"]) == ("matrix", [], TABLE)
    assert (table["table_format"], table["table_bytes"]) == ("trellis4", rows * 18)
    assert table["multipliers"] == model.multipliers.tolist()
    assert f"{rows} rows of 32, trellis4" in engram("inspect", path)
    with pytest.raises(fe.CheckpointError, match="matrix alone, and no layer; give its model's"):
        fe.Layer.load(path)

    (out := tmp_path / "out").mkdir()
    engram("convert", path, out / "same")
    fe.convert(out / "same", out / "wide", "bf16")
    assert fe.inspect(out / "wide")["tables"][0]["table_bytes"] == rows * 64
    for name, expected in ("same", model.table), ("wide", model.table.astype("bfloat16")):
        found = fe.Table.load(out / name, dtype="float32").lookup(np.arange(rows))
        np.testing.assert_array_equal(found, expected.astype(np.float32))
    if where == "in its model":
        fe.convert(path, out / EXL3_FILE)
        np.testing.assert_array_equal(read_by_exllamav3(out / EXL3_FILE), model.table)
    else:
        with pytest.raises(ValueError, match="the source does not tell them"):
            fe.convert(path, out / EXL3_FILE)


def test_a_shard_of_exl3_does_not_know_its_heads(tmp_path):
    write_exl3(tmp_path, 4, 32, decode=False)
    with pytest.raises(fe.CheckpointError, match=f"one shard of a trellis.* name {TABLE}, and"):
        fe.Table.load(tmp_path / EXL3_FILE, f"{TABLE}.shard_1")


def test_ngq2_by_its_name(tmp_path):
    model = write_ngq2(tmp_path)
    table = fe.Table.load(tmp_path, TABLE, dtype="float32")
    np.testing.assert_array_equal(table.lookup(np.arange(table.rows)), model.table)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": "exl4"}, "format is 'exl4', which is not supported"),
        ({"format": "pt"}, "whose metadata has the format 'exl3_ngram_trellis'"),
        ({"version": "2"}, "version is '2', but only '1' is supported"),
        ({"codebook": "mcg"}, "codebook is 'mcg', but only 'mul1' is supported"),
        ({"K": "4"}, "the metadata gives rows of 160 codes of 4 bits"),
        ({"K": "9"}, "K"),
        ({"tensors": {"head_bias": np.ones((3, 160), np.float16)}}, r"float16 \(heads, 160\)"),
        ({"tensors": {"head_bias": np.ones((4, 160), np.float32)}}, r"float16 \(heads, 160\)"),
        ({"tensors": {"head_offsets": np.array([0, 220, 101, 325])}}, "101 follows 220"),
        ({"tensors": {"signs": np.ones(160, np.float16)}}, "signs is not one that"),
    ],
)
def test_another_exl3_is_refused(tmp_path, change, message):
    write_exl3(tmp_path, 3, decode=False, **change)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version is 2, but only 1 is supported"),
        ({"L": 12}, "L is 12, but only 16 is supported"),
        ({"code": "qtip_1mad"}, "code is 'qtip_1mad'"),
        ({"book_shape": (256, 4)}, r"must be float32 \(512, 2\)"),
    ],
)
def test_another_ngq2_is_refused(tmp_path, change, message):
    write_ngq2(tmp_path, **change)
    assert_refused(tmp_path, message)
