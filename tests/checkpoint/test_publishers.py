"""Packs that differ from a release only in their names and their tables' types."""

import dataclasses
import json

import numpy as np
import pytest
from support import qwen_config, qwen_tensors
from support.formats import random_matrix, write_checkpoint
from support.opening import assert_opens
from support.side_tables import deepseek_apart

import flash_engram as fe


@pytest.mark.parametrize("nested", [False, True])
def test_qwens_earlier_model_type(tmp_path, model, nested):
    config = qwen_config(model) | {"model_type": "qwen3_8_flash_next_text"}
    if nested:
        config = {"model_type": "qwen3_8_flash_next", "text_config": config}
    assert_opens(write_checkpoint(tmp_path, config, qwen_tensors(model)), model)


def repacked(folder, name, prefix, scale):
    """DeepSeek with layer 14's table in another format. Returns that layer's model."""
    models, config, dense, _ = deepseek_apart(folder)
    planes, _, values = random_matrix(name, models[14].table.shape, np.random.default_rng(0))
    for leaf, plane in planes.items():
        dense["layers.14.engram.embed." + leaf.replace("weight_scale", scale)] = plane
    tensors = {prefix + name.replace("wkv.scale", f"wkv.{scale}"): t for name, t in dense.items()}
    write_checkpoint(folder, config, tensors, {"head.weight": np.ones(1, np.float32)})
    return dataclasses.replace(models[14], table=values)


@pytest.mark.parametrize(
    ("name", "prefix", "scale"),
    [
        ("mxfp4", "", "scale"),  # NVIDIA's
        ("mxfp8", "model.", "weight_scale_inv"),  # the port to transformers
        ("mlx-mxfp8", "language_model.", "scale"),
        ("affine4-32-bfloat16", "language_model.", "scale"),
    ],
)
def test_deepseek_in_safetensors(tmp_path, name, prefix, scale):
    assert_opens(tmp_path, repacked(tmp_path, name, prefix, scale), layer=14)


@pytest.mark.parametrize("name", ["bf16", "int8-32-float8_e8m0fnu", "int8-32-float32"])
def test_modelslim(device, tmp_path, name):
    model = repacked(tmp_path, name, "", "scale")
    index = tmp_path / "model.safetensors.index.json"
    index.rename(tmp_path / "quant_model_weights.safetensors.index.json")
    assert_opens(tmp_path, model, device, layer=14)

    config = json.loads((tmp_path / "config.json").read_text())
    config["engram_rotation_config"] = {"value_basis": "quarot_global"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fe.CheckpointError, match="engram_rotation_config says .* rotated"):
        fe.Layer.load(tmp_path, 14)
    rows = fe.Table.load(tmp_path, layer=14, dtype="float32").lookup(np.arange(len(model.table)))
    np.testing.assert_array_equal(rows, model.table)
