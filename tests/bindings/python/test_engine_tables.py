"""What the engines' plug-ins share. tests/engines has them inside the engines."""

import dataclasses
import logging
import os

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import qwen_model, write_qwen
from support.deepseek import write_deepseek
from support.formats import TABLE
from support.trellis import EXL3_FILE, write_exl3, write_ngq2

import flash_engram as fe
from flash_engram.strip import strip
from flash_engram_engines.settings import Settings
from flash_engram_engines.tables import ServedTable, ServedTables
from flash_engram_engines.weights import files_to_load


def opened(folder, model, **asked):
    tables = ServedTables(Settings.parse(asked), [1], logging.getLogger())
    tables.add(ServedTable(1, int(model.sizes.sum()), model.table.shape[1], "float32"))
    tables.open(folder, "cpu")
    return tables


def test_settings(monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    assert Settings.parse({}) == Settings("auto")
    given = {"table": "disk", "path": {"14": "~/t"}, "cache_bytes": 0, "threads": 2}
    settings = Settings.parse(given)
    assert (settings.table, settings.cache_bytes, settings.threads) == ("disk", 0, 2)
    assert (settings.path_of(1), settings.path_of(14)) == (None, "/home/a/t")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (True, "found True, but it must be an object"),
        ({"placement": "disk"}, "'placement' is not one of the keys table, path"),
        ({"table": "gpu"}, "table is 'gpu', but must be one of auto, device, host, disk"),
        ({"table": ["disk"]}, r"table is \['disk'\]"),
        ({"path": ""}, "path is '', but must be the name"),
        ({"path": {"first": "a"}}, "path has the key 'first'"),
        ({"path": {"1": 5}}, "path of layer 1 is 5"),
        ({"overlay": {"1": "a"}}, "overlay is {'1': 'a'}, but must be the name"),
        ({"overlay": ["a", None]}, "overlay is None"),
        ({"cache_bytes": "1GB"}, "cache_bytes is '1GB', but must be an integer of 0 or more"),
        ({"threads": 0}, "threads is 0"),
        ({"threads": True}, "threads is True"),
    ],
)
def test_refused_settings(given, message):
    with pytest.raises(ValueError, match=f"^flash_engram: {message}"):
        Settings.parse(given)


def test_another_models_table_is_refused(checkpoint, model, tmp_path):
    same_shape = write_qwen(tmp_path / "same shape", qwen_model(seed=1))
    with pytest.raises(ValueError, match="same shape has another model's table"):
        opened(checkpoint, model, path=same_shape)
    wider = dataclasses.replace(qwen_model(row_width=32), multipliers=model.multipliers)
    same_hash = write_qwen(tmp_path / "same hash", wider)
    with pytest.raises(
        ValueError, match=r"rows of 32, but layer 1 of the model reads \d+ rows of 16"
    ):
        opened(checkpoint, model, path=same_hash)


@pytest.mark.foreign
@pytest.mark.parametrize("placement", ["host", "disk"])
def test_published_trellis_tables(tmp_path, placement):
    exl3, ngq2 = write_exl3(tmp_path / "exl3", 5), write_ngq2(tmp_path / "ngq2")
    for unneeded in (tmp_path / "exl3").glob("model*"):
        unneeded.unlink()
    strip(tmp_path / "ngq2", tmp_path / "model")
    assert "ngq2" not in "".join(path.read_text() for path in (tmp_path / "model").glob("*.json"))
    ids = np.arange(len(exl3.table))
    for path, model in {"exl3": exl3, f"exl3/{EXL3_FILE}": exl3, "ngq2": ngq2}.items():
        tables = opened(tmp_path / "model", model, path=tmp_path / path, table=placement)
        tables.advise([1, 2, 3])
        np.testing.assert_array_equal(tables[1].table.lookup(ids), model.table)


def test_one_layers_file_is_refused_for_another(tmp_path):
    models = write_deepseek(tmp_path / "model")
    fe.convert(tmp_path / "model", file := tmp_path / "first.safetensors", layer=1)
    tables = ServedTables(Settings.parse({"path": file}), [1, 14], logging.getLogger())
    for layer, model in models.items():
        tables.add(ServedTable(layer, *model.table.shape, "float32"))
    with pytest.raises(ValueError, match=r"first\.safetensors has no table for layer 14"):
        tables.open(tmp_path / "model", "cpu")


def test_each_table_takes_its_own_parts_of_the_overlays(tmp_path):
    models = write_deepseek(tmp_path / "model")
    width = models[1].table.shape[1]

    def replacing(row, layer):
        return fe.Overlay([row], np.full((1, width), layer, "f4"), "replace", layer=layer)

    fe.Overlay.join([replacing(0, 1), replacing(1, 14)]).save(both := tmp_path / "both")
    replacing(2, 14).save(one := tmp_path / "one")
    tables = ServedTables(Settings.parse({"overlay": [both, one]}), [1, 14], logging.getLogger())
    for layer, model in models.items():
        tables.add(ServedTable(layer, *model.table.shape, "float32"))
    tables.open(tmp_path / "model", "cpu")
    for layer, changed in {1: [0], 14: [1, 2]}.items():
        expected = models[layer].table[:4].astype(np.float32)
        expected[changed] = layer
        np.testing.assert_array_equal(tables[layer].table.lookup(np.arange(4)), expected)


@pytest.mark.parametrize(
    ("layer", "message"),
    [(None, r"does not say which of the layers \[1, 14\]"), (2, "has rows for layer 2, but")],
)
def test_an_overlay_for_no_one_table_is_refused(tmp_path, layer, message):
    parts = [fe.Overlay([0], [[1.0]], layer=each) for each in (1, layer)]
    fe.Overlay.join(parts).save(file := tmp_path / "facts")
    with pytest.raises(ValueError, match=f"facts {message}"):
        ServedTables(Settings.parse({"overlay": file}), [1, 14], logging.getLogger())


@pytest.mark.parametrize("name", ["trained_ids", "overlay_ids"])
def test_another_table_is_refused_where_it_would_drop_trained_rows(tmp_path, name):
    save_file({f"{TABLE}.{name}": np.arange(2)}, file := str(tmp_path / "rows.safetensors"))
    assert files_to_load([file], Settings(path={14: "other"}), None) == ([], False)
    for path in ("other", {1: "other"}):
        with pytest.raises(ValueError, match=r"rows\.safetensors has trained rows"):
            files_to_load([file], Settings(path=path), None)


def test_a_second_model_is_refused(checkpoint, model):
    with pytest.raises(ValueError, match="a second model"):
        opened(checkpoint, model).add(ServedTable(2, 1, 1, "float32"))


@pytest.mark.parametrize("start", [0, 1, 7, 20, 21])
def test_advice_is_the_rows_of_the_tokens_still_to_come(checkpoint, model, rng, monkeypatch, start):
    advised = []
    monkeypatch.setattr(fe.Table, "advise", lambda table, ids: advised.extend(ids.tolist()))
    tokens = rng.integers(0, model.vocab_size, 20)
    opened(checkpoint, model, table="disk").advise(tokens.tolist(), start)
    assert advised == model.row_ids(tokens[None])[0, start:].tolist()


def test_placeholders_outside_the_vocabulary_do_not_fail_a_request(checkpoint, model):
    tables = opened(checkpoint, model, table="disk")
    tables.advise([3, -1, 2**40])
    while (stats := tables[1].table.stats())["advice_pending"]:
        os.sched_yield()
    assert stats["advice_read"] == len(np.unique(model.row_ids(np.array([[3, 0, 99]]))))
