"""Folders with more than one model: the file that is named is the one that is read."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from support import QWEN_PREFIX, qwen_config, qwen_model, qwen_tensors, write_qwen
from support.containers import onnx_export, write_gguf, write_onnx
from support.formats import write_checkpoint
from support.opening import LFS_POINTER, assert_opens, assert_refused
from support.variants import other_weights, write_variant

INDEX = "model.safetensors.index.json"


def write_parts(folder, model):
    other = {"lm_head.weight": np.ones(3, np.float32)}
    return write_checkpoint(folder, qwen_config(model), qwen_tensors(model), other)


@pytest.mark.parametrize("write", [write_qwen, write_parts])
def test_a_variant_beside_the_model(tmp_path, model, write):
    write(tmp_path, model)
    ema = other_weights(model)
    index, *parts = write_variant(tmp_path, ema, "ema")
    for name in (index, *parts):
        assert_opens(tmp_path / name, ema)
    (tmp_path / index).unlink()
    assert_opens(tmp_path / parts[0], ema)
    for number, name in enumerate(parts, 1):  # as diffusers has named them
        part = (tmp_path / name).rename(tmp_path / f"model-0000{number}-of-00002.ema.safetensors")
    assert_opens(part, ema)
    assert_opens(tmp_path, model)


def test_parts_that_a_later_whole_file_hides(tmp_path, model):
    write_parts(tmp_path, model)
    write_qwen(tmp_path, newer := other_weights(model))
    assert_opens(tmp_path, newer)
    for name in (INDEX, "model-00002-of-00002.safetensors"):
        assert_opens(tmp_path / name, model)


def test_parts_that_a_later_index_has_dropped(tmp_path, model):
    write_checkpoint(tmp_path, qwen_config(model), qwen_tensors(model), {}, {})
    write_parts(tmp_path, other_weights(model))
    assert_opens(tmp_path / "model-00003-of-00003.safetensors", model)


def test_a_part_of_two_variants_or_of_an_unreadable_one(tmp_path, model):
    write_qwen(tmp_path, model)
    index, part, _ = write_variant(tmp_path, model, "a")
    twin = shutil.copy(tmp_path / index, tmp_path / "model.safetensors.index.b.json")
    assert_refused(tmp_path / part, "2 models; .*index.a.json, .*index.b.json")
    twin.write_bytes(LFS_POINTER)
    assert_opens(tmp_path / part, model)
    (tmp_path / index).unlink()
    assert_refused(tmp_path / part, "index.b.json: .*Git LFS pointer")


def test_without_an_index_no_part_may_be_missing(tmp_path, model):
    """It might have held a scale or the hash's constants, which a layer can also do without."""
    (write_parts(tmp_path, model) / INDEX).unlink()
    first, second = sorted(tmp_path.glob("*.safetensors"))
    from_zero = second.rename(tmp_path / "model-00000-of-00002.safetensors")
    assert_opens(first, model)
    from_zero.unlink()
    for path in (tmp_path, first):
        assert_refused(path, f"{second.name}: .* missing, and there is no index")


def test_tensors_that_the_index_omits(tmp_path, model):
    def write(*more):
        parts = (
            {f"other.{i}": np.ones(1), "twice": np.ones(1)} | each for i, each in enumerate(more)
        )
        write_checkpoint(tmp_path, qwen_config(model), tensors, *parts)
        index = json.loads((tmp_path / INDEX).read_text())
        for name in {"twice"}.union(*more):
            del index["weight_map"][name]
        (tmp_path / INDEX).write_text(json.dumps(index))

    tensors, name = qwen_tensors(model), QWEN_PREFIX + "ple_embedding.layer_multipliers"
    multipliers = {name: tensors.pop(name)}
    write(multipliers, {})
    assert_opens(tmp_path, model)
    write(multipliers, {QWEN_PREFIX + "key_proj.bias": np.ones(3)})
    assert_refused(tmp_path, "key_proj.bias is not one that FlashEngram can apply")
    write(multipliers, multipliers)
    assert_refused(tmp_path, "both have the tensor .*layer_multipliers")


def test_a_config_under_another_name(tmp_path, model):
    write_qwen(tmp_path, model)
    path = tmp_path / "other_config.json"
    path.write_text(json.dumps(qwen_config(model) | {"rms_norm_eps": 0.5}))
    assert_opens(path, dataclasses.replace(model, epsilon=0.5))
    (tmp_path / "model.safetensors").unlink()
    write_gguf(tmp_path / "m.gguf", model)
    assert_refused(path, "gguf, which has settings of its own")


def test_an_onnx_config_stands_for_its_own_decoder(tmp_path, model):
    pytest.importorskip("onnx")
    write_onnx(tmp_path, onnx_export(model), model.vocab_size, divided=True)
    other = qwen_model(width=8)
    (tmp_path / "a.onnx").write_bytes(onnx_export(other).SerializeToString())
    write_qwen(tmp_path, other)
    for name, expected in [("genai_config.json", model), ("engram.onnx", model), ("a.onnx", other)]:
        assert_opens(tmp_path / name, expected)


def test_a_gguf_that_only_has_the_name_of_a_part(tmp_path, model):
    write_gguf(tmp_path / "m-00001-of-00002.gguf", model)
    second = write_gguf(tmp_path / "m-00002-of-00002.gguf", other_weights(model))
    assert_refused(second, "but that model has only 1")


def test_gguf_parts_that_have_the_same_tensor(tmp_path, model):
    write_gguf(tmp_path / "m.gguf", model, split_max_tensors=7, small_first_shard=True)
    shutil.copy(tmp_path / "m-00002-of-00003.gguf", tmp_path / "m-00003-of-00003.gguf")
    assert_refused(tmp_path, "is there twice")
