"""Each tensor and setting that concerns the layer is applied, harmless, or refused by name."""

import dataclasses
import json

import numpy as np
import pytest
from support import QWEN_PREFIX, qwen_config, qwen_model, qwen_tensors, write_safetensors
from support.containers import gguf_blocks, write_gguf
from support.deepseek import fp8_blocks, write_deepseek
from support.formats import TABLE, dense_tensors, random_matrix, write_checkpoint
from support.opening import assert_opens, assert_refused

import flash_engram as fe

FP8 = "float8_e4m3fn"
ONE = np.ones(1, np.float32)


def table_tensors(planes, shared, shard="shard_"):
    tensors = {f"{TABLE}.{suffix}": tensor for suffix, tensor in shared.items()}
    for suffix, plane in planes.items():
        parts = enumerate(np.array_split(plane, 3))
        tensors |= {f"{TABLE}.{shard}{k}.{suffix}": part for k, part in parts}
    return tensors


@pytest.mark.parametrize(
    "name",
    [
        "conv1d.bias",
        "key_proj.bias",
        "key_proj.pre_quant_scale",
        "value_proj.lora_A.weight",
        "value_proj.scales",
        "norm_key.bias",
        "out_proj.weight",
        "ple_embedding.token_map",
        "ple_embedding.ngram_embedding.weight",
        "ple_embedding.ngram_embedding.head_bias",
        "ple_embedding.ngram_embedding.weight_scale_2",
        "ple_embedding.ngram_embedding.shard_1.weight_zero_point",
        "ple_embedding.ngram_embedding.shard_1.biases",
        "ple_embedding.ngram_embedding.shards.0.weight",
    ],
)
def test_a_tensor_that_would_be_left_out(tmp_path, model, name):
    tensors = qwen_tensors(model, table_dtype=FP8, shards=2) | {QWEN_PREFIX + name: ONE}
    assert_refused(write_checkpoint(tmp_path, qwen_config(model), tensors), name)
    with pytest.raises(fe.CheckpointError, match=name):
        fe.inspect(tmp_path)


def test_no_name_under_the_prefix_slips_through(tmp_path, rng):
    """Names made of the words that real ones have, beside tables of every kind."""
    model = qwen_model(row_width=32, head_size=5)
    table = TABLE.removeprefix(QWEN_PREFIX)
    modules = ["", "key_proj.", "conv1d.", "ple_embedding.", f"{table}.", f"{table}.shard_1."]
    leaves = ["bias", "biases", "scale", "scales", "weight_scale", "weight_scale_inv", "g_idx"]
    leaves += ["weight_scale_2", "weight_global_scale", "weight_packed", "0.weight", "weight"]
    ids, hidden = model.inputs(rng, (1, 9))
    for kind in ("bf16", "fp8", "mxfp8", "nvfp4", "mlx-nvfp4", "mxfp4", "affine4-32-float32"):
        planes, shared, _ = random_matrix(kind, model.table.shape, rng)
        tensors = dense_tensors(model) | table_tensors(planes, shared)
        plain = fe.Layer.load(
            write_checkpoint(tmp_path, qwen_config(model), tensors), dtype="float32"
        )
        before = plain(ids, hidden)
        for name in {QWEN_PREFIX + m + leaf for m in modules for leaf in leaves} - set(tensors):
            write_safetensors(tmp_path / "more.safetensors", tensors | {name: 3 * ONE})
            try:
                layer = fe.Layer.load(tmp_path / "more.safetensors", dtype="float32")
            except fe.CheckpointError:
                continue
            assert not np.array_equal(layer(ids, hidden), before), f"{kind} ignores {name}"


def test_harmless_tensors_and_those_of_other_modules(tmp_path, model):
    names = ["key_proj.input_scale", "value_proj.input_global_scale", "ple_embedding.token_lookup"]
    names += ["ple_embedding.hashstats_hits", "ple_embedding.ngram_embedding.input_scale"]
    more = {QWEN_PREFIX + name: 3 * ONE for name in names}
    more |= dict.fromkeys(["model.layers.1.mlp.bias", "model.layers.11.ple.conv1d.bias"], ONE)
    assert_opens(write_checkpoint(tmp_path, qwen_config(model), qwen_tensors(model) | more), model)


def test_a_layer_under_two_prefixes(tmp_path, model):
    other = {"language_model." + QWEN_PREFIX + "key_proj.weight": ONE}
    write_checkpoint(tmp_path, qwen_config(model), qwen_tensors(model) | other)
    assert_refused(tmp_path, "both model.layers.1.ple. and language_model.model.layers.1.ple.")


@pytest.mark.parametrize("name", ["affine4-32-bfloat16", "affine3-32-float16", "mlx-mxfp4"])
@pytest.mark.parametrize("table", ["host", "disk"])
def test_mlx_shards_times_one_scale(device, tmp_path, rng, name, table):
    model = qwen_model(row_width=64)
    planes, _, values = random_matrix(name, model.table.shape, rng, 5000)
    scale = np.array([0.00019931793], "bfloat16")
    files = table_tensors(planes, {}, "shards."), {f"{TABLE}.weight_scale": scale}
    write_checkpoint(tmp_path, qwen_config(model), dense_tensors(model), *files)
    model = dataclasses.replace(model, table=values * np.float32(scale[0]))
    assert_opens(tmp_path, model, device, table=table)
    fe.convert(tmp_path, tmp_path / "layer")
    assert_opens(tmp_path / "layer", model)


@pytest.mark.parametrize("stem", [TABLE, QWEN_PREFIX + "key_proj"])
def test_plain_floats_with_a_scale(tmp_path, model, stem):
    name = f"{stem}.weight_scale"
    write_checkpoint(tmp_path, qwen_config(model), qwen_tensors(model) | {name: ONE})
    assert_opens(tmp_path, model)
    write_checkpoint(tmp_path, qwen_config(model), qwen_tensors(model) | {name: ONE / 8})
    assert_refused(tmp_path, f"{name} is the scale of F32 values")


def test_nvfp4_with_scales_as_bytes(tmp_path, model, rng):
    planes, shared, values = random_matrix("nvfp4", model.table.shape, rng)
    planes["weight_scale"] = planes["weight_scale"].view(np.uint8)
    config, dense = qwen_config(model), dense_tensors(model)
    write_checkpoint(tmp_path, config, dense | table_tensors(planes, shared))
    assert_opens(tmp_path, dataclasses.replace(model, table=values))
    write_checkpoint(tmp_path, config, dense | table_tensors(planes, {}))
    assert_refused(tmp_path, "ngram_embedding.weight_scale_2 is missing")


def test_scale_bytes_of_no_known_format(tmp_path, rng):
    model = qwen_model(row_width=128)
    planes, _, _ = random_matrix("mlx-mxfp4", model.table.shape, rng)
    planes["scales"] = planes["scales"][:, :2]
    write_checkpoint(tmp_path, qwen_config(model), dense_tensors(model) | table_tensors(planes, {}))
    assert_refused(tmp_path, "a byte for each 64 elements")


def test_affine_groups_are_even(tmp_path, rng):
    """Two groups in 192 elements have 96 each, and not 128 and 64."""
    model = qwen_model(row_width=192, head_size=5)
    planes, _, values = random_matrix("affine4-96-float32", model.table.shape, rng)
    write_checkpoint(tmp_path, qwen_config(model), dense_tensors(model) | table_tensors(planes, {}))
    assert_opens(tmp_path, dataclasses.replace(model, table=values))


@pytest.mark.parametrize(
    ("reshape", "message"),
    [(np.transpose, "is transposed"), (lambda scales: scales[:, 0], "does not divide")],
)
def test_block_scales_of_another_shape(tmp_path, rng, reshape, message):
    model = qwen_model(width=32)
    codes, scales, _ = fp8_blocks((128, 64), (32, 32), rng, -9)
    stem = QWEN_PREFIX + "key_proj.weight"
    tensors = qwen_tensors(model) | {stem: codes, stem + "_scale": reshape(scales)}
    assert_refused(write_checkpoint(tmp_path, qwen_config(model), tensors), message)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("norm_query.weight", (4, 24), (24, 4)),
        ("norm_conv.weight", (1, 96), (2, 48)),
        ("ple_embedding.ngram_heads_offsets", (2, 3), (3, 2)),
    ],
)
def test_shapes_count_and_not_only_elements(tmp_path, name, good, bad):
    model = qwen_model(heads_per_order=3)
    tensors, name = qwen_tensors(model), QWEN_PREFIX + name
    write_checkpoint(tmp_path, qwen_config(model), tensors | {name: tensors[name].reshape(good)})
    assert_opens(tmp_path, model)
    write_checkpoint(tmp_path, qwen_config(model), tensors | {name: tensors[name].reshape(bad)})
    assert_refused(tmp_path, f"{name} has the shape")


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("ple_conv_dilation", "does not know"),
        ("use_ngram_bias", "does not know"),
        ("engram_rotation_config", "does not know"),
        ("ple_storage", "the table is in a file of its own"),
    ],
)
def test_a_setting_that_would_be_left_out(tmp_path, model, nested, key, message):
    text, top = ({key: 2}, {}) if nested else ({}, {key: 2})
    config = {"model_type": "qwen4_exp", "text_config": qwen_config(model) | text} | top
    assert_refused(write_checkpoint(tmp_path, config, qwen_tensors(model)), f"{key} .*{message}")


def test_harmless_settings(tmp_path, model):
    more = {"no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "do_sample": False}
    more |= {"ple_embedding_dtype": FP8, "ple_offload_embedding": True, "ple_storage": None}
    more |= {"quantization": {QWEN_PREFIX + "key_proj": False}, "multiple_of": 8}
    assert_opens(write_checkpoint(tmp_path, qwen_config(model) | more, qwen_tensors(model)), model)


def test_a_setting_beside_the_text_config(tmp_path):
    model = qwen_model(order=4)
    text, top = qwen_config(model), {"model_type": "qwen4_exp", "ngram_size": 4}
    write_checkpoint(
        tmp_path, top | {"text_config": text | {"ngram_size": None}}, qwen_tensors(model)
    )
    assert_opens(tmp_path, model)
    write_checkpoint(tmp_path, top | {"text_config": text, "ngram_size": 3}, qwen_tensors(model))
    assert_refused(tmp_path, "text_config.ngram_size and .*: ngram_size differ")


def test_derived_sizes_must_fill_qwens_table(tmp_path, model):
    derived = ("ngram_heads_vocab_sizes", "ngram_heads_offsets")
    tensors = {name: t for name, t in qwen_tensors(model).items() if not name.endswith(derived)}
    assert_opens(write_checkpoint(tmp_path, qwen_config(model), tensors), model)
    smaller = qwen_config(model) | {"ngram_vocab_size_base": 97}  # 97 + 101 + 103 + 107
    assert_refused(write_checkpoint(tmp_path, smaller, tensors), "has 424 rows, .* give it 408")
    assert_opens(write_checkpoint(tmp_path, smaller, qwen_tensors(model)), model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"engram_layer_ids": [14]}, "has 552 rows, but engram_vocab_size and engram_layer_ids"),
        ({"engram_vocab_size": 40}, "has 552 rows, but"),
        ({"engram_num_embeddings": [552]}, "has 1 entries, but engram_layer_ids has 2"),
        ({"engram_num_embeddings": [384, 560]}, "a table of 560 rows, but .* give it 552"),
        ({"engram_rotation_config": {"value_basis": "quarot_global"}}, "hidden states are rotated"),
        ({"engram_seed": 7}, "engram_seed is a setting"),
        ({"engram_pad_id": 3}, "engram_pad_token_id and .*engram_pad_id differ"),
        ({"norm_eps": 1e-6}, "rms_norm_eps and .*norm_eps differ"),
    ],
)
def test_deepseeks_config_against_its_tensors(tmp_path, change, message):
    write_deepseek(tmp_path, engram_num_embeddings=None)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fe.CheckpointError, match=message):
        fe.Layer.load(tmp_path, 14)


@pytest.mark.parametrize("name", ["wkv.bias", "conv.weight", "embed.offset"])
def test_a_tensor_that_deepseek_does_not_have(tmp_path, name):
    write_deepseek(tmp_path)
    path = tmp_path / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    index["weight_map"][f"layers.14.engram.{name}"] = "absent.safetensors"
    path.write_text(json.dumps(index))
    assert fe.Layer.load(tmp_path, 1).layer == 1
    with pytest.raises(fe.CheckpointError, match=f"layers.14.engram.{name} is not one"):
        fe.Layer.load(tmp_path, 14)


@pytest.mark.parametrize(
    "name",
    ["blk.1.ple_conv1d.bias", "blk.1.ple_value.scale", "per_layer_token_embd.bias"],
)
def test_a_gguf_tensor_that_would_be_left_out(tmp_path, model, name):
    assert_refused(write_gguf(tmp_path / "m.gguf", model, more={name: 3 * ONE}), f"{name} is not")


def test_gguf_keys(tmp_path, model, rng):
    blocks, values = gguf_blocks("Q8_0", model.key_weight.shape, rng, 0.1)
    more = {"blk.1.ple_key.input_scale": 3 * ONE}
    path = tmp_path / "m.gguf"
    harmless = {"ple.image_token_id": 5, "ple.row_count": len(model.table), "ple.seed": 1234}
    write_gguf(path, model, {"key": ("Q8_0", blocks)}, more=more, keys=harmless)
    assert_opens(path, dataclasses.replace(model, key_weight=values))
    write_gguf(path, model, keys={"ple.ngram_encoding": 1})
    assert_refused(path, "qwen4exp.ple.ngram_encoding says that the table has an encoding")
    write_gguf(path, model, keys={"ple.conv_dilation": 2})
    assert_refused(path, "qwen4exp.ple.conv_dilation is a setting")


@pytest.mark.parametrize("name", ["conv_bias", "table.scales", "table.zeros", "projection.2.codes"])
def test_a_converted_file_with_more_tensors(tmp_path, model, name):
    from safetensors import safe_open
    from safetensors.numpy import load_file, save_file

    path = tmp_path / "layer.safetensors"
    fe.convert(write_checkpoint(tmp_path / "m", qwen_config(model), qwen_tensors(model)), path)
    tensors = load_file(path)
    with safe_open(path, "np") as file:
        header = json.loads(file.metadata()["flash_engram"]) | {"a_later_key": 1}
    save_file(tensors, path, {"flash_engram": json.dumps(header)})
    assert_opens(path, model)
    save_file(tensors | {name: ONE}, path, {"flash_engram": json.dumps(header)})
    assert_refused(path, name)
