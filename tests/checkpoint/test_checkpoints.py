"""Qwen's safetensors as people have them, whole and damaged."""

import dataclasses
import json
import os

import numpy as np
import pytest
from support import QWEN_PREFIX, qwen_config, qwen_model, qwen_tensors
from support.formats import TABLE, dense_tensors, random_matrix, write_checkpoint
from support.opening import LFS_POINTER, assert_opens, assert_refused
from support.tables import SparseTable

import flash_engram as fe

FP8 = "float8_e4m3fn"
SCALE = f"{TABLE}.weight_scale"


@pytest.fixture
def indexed(tmp_path, model):
    """Four files: the dense weights, 12 FP8 shards, their scale, and another layer's."""
    tensors = qwen_tensors(model, table_dtype=FP8, shards=12)
    scale = {SCALE: tensors.pop(SCALE)}
    shards = {name: tensors[name] for name in sorted(tensors) if name.startswith(TABLE)}
    other = {"model.layers.0.mlp.weight": np.ones(3, np.float32)}
    config = qwen_config(model, shards=12)
    return write_checkpoint(tmp_path / "m", config, dense_tensors(model), shards, scale, other)


def part(folder, number):
    return folder / f"model-{number:05}-of-00004.safetensors"


def test_scale_in_another_file_and_shards_in_numeric_order(device, indexed, model):
    assert_opens(indexed, model, device)


def test_any_file_stands_for_its_checkpoint(indexed, model):
    for path in (
        indexed / "config.json",
        indexed / "model.safetensors.index.json",
        part(indexed, 2),
    ):
        assert_opens(path, model)
    (indexed / "model.safetensors.index.json").unlink()
    (indexed / "._model-00001-of-00004.safetensors").write_bytes(b"left by macOS")
    assert_opens(indexed, model)


def test_files_of_other_layers_may_be_absent(indexed, model):
    part(indexed, 4).unlink()
    assert_opens(indexed, model)


@pytest.mark.parametrize(
    ("name", "lost", "message"),
    [
        ("fp8", "weight_scale", "ngram_embedding.weight_scale is missing"),
        ("nvfp4", "weight_scale_2", "weight_scale_2 is missing"),
        ("nvfp4", "weight_scale", "scales are missing"),
        ("affine4-16-bfloat16", "biases", "biases are missing"),
    ],
)
def test_a_scale_that_is_nowhere_is_never_one(tmp_path, model, rng, name, lost, message):
    planes, shared, _ = random_matrix(name, model.table.shape, rng)
    table = {f"{TABLE}.{k}": tensor for k, tensor in (planes | shared).items() if k != lost}
    write_checkpoint(tmp_path, qwen_config(model), dense_tensors(model) | table)
    assert_refused(tmp_path, message)


def test_the_tensors_type_decides_not_the_config(tmp_path, model):
    claim = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
    write_checkpoint(tmp_path, qwen_config(model) | claim, qwen_tensors(model, table_dtype=FP8))
    assert assert_opens(tmp_path, model).table_format == "fp8"


@pytest.mark.parametrize("number", [1, 2, 3])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "cut short"),
        (lambda path: os.truncate(path, 20), "cut short"),
        (lambda path: os.truncate(path, 0), "empty"),
        (lambda path: path.write_bytes(LFS_POINTER), "Git LFS pointer"),
        (lambda path: path.write_bytes(b"<html>Sign in</html>"), "not a safetensors file"),
    ],
)
def test_a_damaged_file_is_named(indexed, number, damage, message):
    damage(part(indexed, number))
    assert_refused(indexed, f"{part(indexed, number).name}: .*{message}")


@pytest.mark.parametrize("lost", [0, 2, 3])
def test_a_missing_shard_is_named(tmp_path, model, lost):
    tensors = qwen_tensors(model, shards=4)
    del tensors[f"{TABLE}.shard_{lost}.weight"]
    assert_refused(
        write_checkpoint(tmp_path, qwen_config(model), tensors), f"shard_{lost}.* missing"
    )


def test_shards_of_two_formats(tmp_path, model):
    tensors = qwen_tensors(model, shards=2)
    tensors[f"{TABLE}.shard_1.weight"] = tensors[f"{TABLE}.shard_1.weight"].astype(np.float16)
    assert_refused(write_checkpoint(tmp_path, qwen_config(model), tensors), "shard_1 is f16")


def test_constants_are_derived_with_the_seed_1234(tmp_path):
    model = qwen_model(vocab_size=248320)
    tensors = {name: t for name, t in qwen_tensors(model).items() if t.dtype != np.int64}
    write_checkpoint(tmp_path, qwen_config(model), tensors)
    released = np.array([23703573157769, 20109073645365, 8052911324071])
    assert_opens(tmp_path, dataclasses.replace(model, multipliers=released))
    write_checkpoint(tmp_path, qwen_config(model) | {"seed": 0}, tensors)
    assert not set(fe.inspect(tmp_path)["layers"][0]["multipliers"]) & set(released)


@pytest.mark.parametrize(("last", "message"), [(10**6, "range ends at"), (-5, "head 3 has")])
def test_a_head_beyond_the_table(tmp_path, model, last, message):
    beyond = dataclasses.replace(model, offsets=np.append(model.offsets[:-1], last))
    assert_refused(write_checkpoint(tmp_path, qwen_config(model), qwen_tensors(beyond)), message)


def test_rows_past_two_and_four_gibibytes(device, tmp_path):
    table = SparseTable(tmp_path)
    ids = np.array([13_421_772, 13_421_773, 26_843_545, 26_843_546, 320_001_535])
    table.plant(ids)
    layer = fe.Layer.load(tmp_path, device=device, table="disk")
    np.testing.assert_array_equal(layer.lookup(ids), table[ids])
    summary = fe.inspect(tmp_path)["layers"][0]
    assert (summary["table_bytes"], summary["table_shards"]) == (320_001_536 * 160, 128)


def test_a_cache_of_read_only_links(indexed, tmp_path, model):
    snapshot, blobs = tmp_path / "snapshots" / "abc", tmp_path / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, file in enumerate(sorted(indexed.iterdir())):
        file.rename(blobs / str(number)).chmod(0o444)
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    snapshot.chmod(0o555)
    assert_opens(snapshot, model)
    assert_opens(part(snapshot, 1), model)
    snapshot.chmod(0o755)


def mlx_tensors(model, prefix, shard, sizes, whole_norms):
    tensors = dense_tensors(model)
    conv = QWEN_PREFIX + "conv1d.weight"
    tensors[conv] = tensors[conv].transpose(0, 2, 1)
    tensors |= {name: t + 1 for name, t in tensors.items() if ".norm_" in name and whole_norms}
    for k, rows in enumerate(np.split(model.table, np.cumsum(sizes)[:-1])):
        tensors[f"{TABLE}.{shard}{k}.weight"] = rows
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("whole_norms", [False, True])
@pytest.mark.parametrize(("prefix", "shard"), [("language_model.", "shards."), ("", "shard_")])
def test_mlx_norms_get_their_one_once(tmp_path, model, prefix, shard, whole_norms):
    tensors = mlx_tensors(model, prefix, shard, [200, 200, 200], whole_norms)
    config = {"model_type": "qwen4_exp", "text_config": qwen_config(model)}
    assert_opens(write_checkpoint(tmp_path, config, tensors), model)


@pytest.mark.parametrize("table", ["host", "disk"])
def test_mlx_lm_has_one_table_for_each_head(device, tmp_path, model, table):
    """Its norms are whole however small they are."""
    norms = {name: getattr(model, name) - 0.75 for name in ("key_norm", "query_norm", "conv_norm")}
    model = dataclasses.replace(model, table=model.table[: model.sizes.sum()], **norms)
    write_checkpoint(tmp_path, qwen_config(model), mlx_tensors(model, "", "", model.sizes, True))
    assert_opens(tmp_path, model, device, table=table)


@pytest.mark.parametrize(
    "config", [{"model_type": "llama"}, {"model_type": "qwen4_exp_text", "ple_layer_ids": []}, {}]
)
def test_a_model_without_this_layer(tmp_path, config):
    write_checkpoint(tmp_path, config, {"lm_head.weight": np.ones(3, np.float32)})
    assert_refused(tmp_path, "has no Engram layer")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": "24"}, 'config.json: hidden_size is "24", but must be an integer'),
        ({"hidden_size": 25}, "key_proj.weight has 96 rows, but this layer needs 100"),
        ({"ple_embed_dim": 65}, "ple_embed_dim is 65, but must be a multiple of the 4 heads"),
        ({"ple_embed_dim": 32}, "does not make rows of 8 elements"),
        ({"ple_layer_ids": [0]}, "ple_layer_ids.0 is 0"),
        ({"ple_layer_ids": [1]}, r"no tensor \*layers.0.ple"),
        ({"eos_token_id": None}, "eos_token_id is missing"),
        ({"rms_norm_eps": -1}, "rms_norm_eps is -1"),
        ({"rms_norm_eps": np.nan}, 'rms_norm_eps is "NaN", but must be a number'),
        ({"seed": -np.inf}, 'seed is "-Infinity"'),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, model, change, message):
    write_checkpoint(tmp_path, qwen_config(model) | change, qwen_tensors(model))
    assert_refused(tmp_path, message)


def test_a_config_with_pythons_infinity_and_nan(tmp_path, model):
    unused = {"limit": [-np.inf, np.inf], "loss": np.nan, "note": 'a "NaN" \\', "last": np.nan}
    assert_opens(
        write_checkpoint(tmp_path, qwen_config(model) | unused, qwen_tensors(model)), model
    )
    write_checkpoint(tmp_path, {"model_type": "NaN Infinity"} | unused, {})
    assert_refused(tmp_path, r"\(NaN Infinity\) has no Engram layer")


def test_a_config_as_windows_saves_it(tmp_path, model):
    config = qwen_config(model) | {"hidden_size": 24.0, "eos_token_id": [model.eos, 1]}
    write_checkpoint(tmp_path, config, qwen_tensors(model))
    text = json.dumps(config, indent=2).replace("\n", "\r\n")
    (tmp_path / "config.json").write_text(text, "utf-8-sig")
    assert_opens(tmp_path, model)
    (tmp_path / "config.json").write_text(text, "utf-16")
    assert_refused(tmp_path, "config.json: this is not valid UTF-8 JSON")


@pytest.mark.parametrize("name", ["../m/x.safetensors", "/etc/passwd", "a/../../x", "x\0y", ""])
def test_an_index_cannot_leave_its_folder(indexed, name):
    index = indexed / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {SCALE: name}}))
    assert_refused(indexed, "outside the checkpoint's folder")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data_offsets": [2**63 - 8, 2**63 - 1]}, "data_offsets.0 is"),
        ({"data_offsets": [2**62, 2**62 + 24]}, "the file ends at"),
        ({"data_offsets": [24, 0]}, "-24 bytes"),
        ({"data_offsets": [0, 16]}, "has 16 bytes, but I64 of the shape .3. needs 24"),
        ({"shape": [2**32, 2**32]}, "may have from 0 to"),
        ({"shape": [1] * 9}, "9 axes, more than the limit of 8"),
        ({"dtype": "C64"}, "has the type C64"),
        ({"more": json.loads("[" * 70 + "]" * 70)}, "nested deeper than the limit of 64"),
    ],
)
def test_a_header_that_lies(tmp_path, model, change, message):
    path = write_checkpoint(tmp_path, qwen_config(model), qwen_tensors(model)) / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    header[QWEN_PREFIX + "ple_embedding.layer_multipliers"] |= change
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])
    assert_refused(tmp_path, message)


def test_limits_on_size(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes((2**30).to_bytes(8, "little") + b"{")
    os.truncate(path, 2**31)
    assert_refused(path, "more than the limit of 100000000")
    path.write_bytes((2**24).to_bytes(8, "little") + b"{" + b"," * 2**24)
    assert_refused(path, "more values than the limit of 8000000")
