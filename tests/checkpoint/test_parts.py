"""A table, a hash or the dense weights, read without the rest of their checkpoint."""

import json
import os

import numpy as np
import pytest
from support import QWEN_PREFIX, assert_accurate, qwen_config, qwen_tensors
from support.containers import onnx_export, write_onnx
from support.deepseek import write_deepseek
from support.formats import TABLE, dense_tensors, write_checkpoint, write_format

import flash_engram as fe


def assert_holds(values, path, tensor=None, **options):
    table = fe.Table.load(path, tensor, dtype="float32", **options)
    np.testing.assert_array_equal(table.lookup(np.arange(table.rows)), values)


def assert_hashes(model, path, **options):
    ids, _ = model.inputs(np.random.default_rng(0), (2, 20))
    np.testing.assert_array_equal(fe.Hasher.load(path, **options)(ids), model.row_ids(ids))


@pytest.mark.parametrize(
    ("name", "width"),
    [("bf16", 42), ("fp8", 42), ("nvfp4", 42), ("mlx-mxfp4", 64), ("Q4_0", 64)],
)
def test_the_table_by_default_by_name_and_converted(tmp_path, name, width):
    source, converted = tmp_path / "source", tmp_path / "converted.safetensors"
    model = write_format(source, name, width)
    fe.convert(source, converted)
    for path in (source, converted):
        assert_holds(model.table, path)
        assert_hashes(model, path)
    assert_holds(model.table, source, "per_layer_token_embd.weight" if name == "Q4_0" else TABLE)


def test_affine_codes_that_fit_two_widths_need_the_config(tmp_path):
    model = write_format(tmp_path, "affine4-32-bfloat16", 160)
    config = json.loads((tmp_path / "config.json").read_text())
    config.pop("quantization", None)
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fe.CheckpointError, match="quantization"):
        fe.Table.load(tmp_path, TABLE)
    config["quantization"] = {"bits": 4, "group_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_holds(model.table, tmp_path, TABLE)


def test_each_part_needs_only_its_own_files(model, rng, tmp_path):
    rows = {name: t for name, t in qwen_tensors(model).items() if name.startswith(TABLE)}
    for absent in (1, 2):
        folder = write_checkpoint(
            tmp_path / str(absent), qwen_config(model), dense_tensors(model), rows
        )
        (folder / f"model-0000{absent}-of-00002.safetensors").unlink()
    layer = fe.Layer.load(tmp_path / "2", table=fe.Table.load(tmp_path / "1"))
    ids, hidden = model.inputs(rng, (2, 20))
    assert_accurate(layer(ids, hidden), model, ids, hidden)
    assert_hashes(model, tmp_path / "2")


def test_deepseek(tmp_path):
    model = write_deepseek(tmp_path)[14]
    assert_holds(model.table, tmp_path, layer=14)
    (tmp_path / "layer14.safetensors").unlink()
    assert_hashes(model, tmp_path, layer=14)


def test_onnx(model, tmp_path):
    write_onnx(tmp_path, onnx_export(model), divided=True)
    assert_holds(model.key_weight.T, tmp_path, "key_weight")
    (tmp_path / "model.onnx").unlink()
    assert_holds(model.table, tmp_path)
    assert_hashes(model, tmp_path)


def test_a_tensor_has_no_layer(checkpoint):
    with pytest.raises(ValueError, match="layer"):
        fe.Table.load(checkpoint, f"{QWEN_PREFIX}key_proj", layer=1)


def test_a_table_in_memory_keeps_no_file_open(model, tmp_path):
    write_checkpoint(tmp_path, qwen_config(model), qwen_tensors(model))

    def is_open():
        links = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
        return str(tmp_path / "model.safetensors") in links

    loaded = [fe.Layer.load(tmp_path, table="host"), fe.Table.load(tmp_path, placement="host")]
    assert not is_open()
    loaded.append(fe.Table.load(tmp_path, placement="disk"))
    assert is_open()
