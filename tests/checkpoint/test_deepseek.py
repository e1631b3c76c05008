"""DeepSeek V4.1-Flash."""

import json

import numpy as np
import pytest
from support import DTYPES, Hole, assert_accurate, write_safetensors
from support.deepseek import byte_level_tokenizer, compressed_ids, write_deepseek

import flash_engram as fe


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return folder, write_deepseek(folder)


def assert_same_hash(layer, model):
    """Every token, so that each entry of the map counts."""
    ids = np.arange(model.vocab_size)[None]
    np.testing.assert_array_equal(layer.row_ids(ids), model.row_ids(ids))


@pytest.mark.parametrize(("index", "dtype"), [(1, "float32"), *((14, dtype) for dtype in DTYPES)])
def test_both_layers_with_image_tokens(device, deepseek, rng, index, dtype):
    folder, models = deepseek
    layer = fe.Layer.load(folder, index, device, dtype)
    assert (layer.family, layer.table_format, layer.conv_kernel) == ("deepseek_v41", "mxfp8", 0)
    assert_same_hash(layer, models[index])
    for shape in ((1, 1), (3, 50)):
        ids, hidden = models[index].inputs(rng, shape, dtype)
        mask = (rng.random(shape) > 0.2) | (ids.size == 1)
        found = layer.row_ids(ids, mask=mask)
        np.testing.assert_array_equal(found, models[index].row_ids(ids, mask=mask))
        assert_accurate(layer(ids, hidden, mask=mask), models[index], ids, hidden, mask=mask)


def test_constants_of_the_released_model(tmp_path):
    config = {
        "model_type": "deepseek_v41",
        "vocab_size": 129280,
        "hidden_size": 5120,
        "hc_mult": 4,
        "engram_layer_ids": [1, 14],
        "engram_max_ngram_size": 4,
        "engram_n_heads": 8,
        "engram_head_dim": 256,
        "engram_vocab_size": 16_000_000,
        "engram_compressed_vocab_size": 99092,
    }
    rows = {1: 384_006_168, 14: 384_016_682}
    tensors = {
        f"layers.{layer}.engram.{name}": Hole(*tensor)
        for layer in rows
        for name, tensor in {
            "embed.weight": ((rows[layer], 256), "float8_e4m3fn"),
            "embed.scale": ((rows[layer], 8), "float8_e8m0fnu"),
            "wkv.weight": ((25600, 6144), "float8_e4m3fn"),
            "wkv.scale": ((800, 192), "float8_e8m0fnu"),
            "q_weight": ((4, 5120), "bfloat16"),
            "k_weight": ((4, 5120), "bfloat16"),
        }.items()
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_safetensors(tmp_path / "model.safetensors", tensors)
    first, second = fe.inspect(tmp_path)["layers"]
    assert first["multipliers"] == [76632096046245, 4839876093313, 35959672319349, 73987337458391]
    assert second["multipliers"] == [67716810739261, 51510806800915, 30921347202721, 82619226485591]
    assert (first["head_sizes"][0], second["head_sizes"][0]) == (16_000_057, 16_000_477)
    assert [sum(layer["head_sizes"]) for layer in (first, second)] == list(rows.values())
    assert (first["dtype"], first["projection_format"]) == ("bfloat16", "mxfp8")
    assert first["table_bytes"] == rows[1] * (256 + 8)
    assert 25600 * 6144 < first["memory_bytes"] - first["table_bytes"] < 25600 * 6144 * 1.01


def test_token_map_of_random_text(tmp_path, rng):
    """Letters, marks, compatibility forms and spaces of many scripts, some newer than Unicode 9."""
    ranges = [(9, 0x250), (0x300, 0x530), (0x900, 0xA00), (0x1AB0, 0x1B00), (0x1D00, 0x2190)]
    ranges += [(0x3000, 0x3400), (0xFB00, 0x10000), (0x1F100, 0x1F270)]
    characters = [chr(code) for span in ranges for code in range(*span)]
    words = ["".join(rng.choice(characters + [" "] * 500, 3)) for _ in range(500)]
    model = write_deepseek(tmp_path, byte_level_tokenizer(characters + words))[1]
    assert model.token_map.max() < 0.7 * model.vocab_size
    assert_same_hash(fe.Layer.load(tmp_path, 1), model)


def test_a_ready_map(tmp_path):
    model = write_deepseek(tmp_path)[14]
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(fe.CheckpointError, match=r"tokenizer\.json: .* missing"):
        fe.Layer.load(tmp_path, 14)
    assert_same_hash(fe.Layer.load(tmp_path, 14, token_map=model.token_map), model)
    for wrong in (model.token_map // 2, model.token_map - 1, model.token_map[:2]):
        with pytest.raises(ValueError, match=r"^token_map: "):
            fe.Layer.load(tmp_path, 14, token_map=wrong)
    (tmp_path / "engram_token_map.json").write_text(json.dumps(model.token_map.tolist()))
    assert_same_hash(fe.Layer.load(tmp_path, 14), model)


def test_another_models_tokenizer(tmp_path):
    write_deepseek(tmp_path)
    other = byte_level_tokenizer(["other"])
    other.save(str(tmp_path / "tokenizer.json"))
    message = f"from 0 to {compressed_ids(other).max()}, but engram_compressed_vocab_size is"
    with pytest.raises(fe.CheckpointError, match=message):
        fe.Layer.load(tmp_path, 1)


@pytest.mark.parametrize("index", [None, 2, -1])
def test_the_layer_must_be_chosen(deepseek, index):
    with pytest.raises(ValueError, match=r"^layer: .* counted from 0: 1, 14$"):
        fe.Layer.load(deepseek[0], index)
