"""Whether Qwen's norm weights hold their 1: by the file's marks, the option, or the mean."""

import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import QWEN_PREFIX, qwen_config, qwen_model, write_qwen
from support.containers import write_gguf
from support.deepseek import write_deepseek
from support.formats import TABLE, dense_tensors
from support.opening import assert_opens, assert_refused

import flash_engram as fe

NORMS = {"key_norm": "norm_key", "query_norm": "norm_query", "conv_norm": "norm_conv"}
# The prefix, the shards' word, MLX's convolution or not, the metadata's format, and config keys.
TRANSFORMERS = "", "shard_", False, "pt", {}
MLX_LM = "", "", True, "mlx", {}
MLX_VLM = "language_model.", "shards.", True, "mlx", {}


def with_mean(mean):
    """A layer whose whole norm factors have this mean."""
    model = qwen_model()
    norms = {name: getattr(model, name) for name in NORMS}
    return dataclasses.replace(model, **{name: w - w.mean() + mean for name, w in norms.items()})


def write(folder, model, layout, zero_centered):
    prefix, shard, mlx_conv, writer, keys = layout
    tensors = dense_tensors(model)
    for field, name in NORMS.items():
        weights = getattr(model, field).ravel() - zero_centered
        tensors[f"{QWEN_PREFIX}{name}.weight"] = weights.astype(np.float32)
    if mlx_conv:
        tensors[QWEN_PREFIX + "conv1d.weight"] = model.conv[..., None].astype(np.float32)
    for k, rows in enumerate(np.array_split(model.table, 4)):
        tensors[f"{TABLE}.{shard}{k}.weight"] = rows
    named = {prefix + name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    save_file(named, folder / "model.safetensors", writer and {"format": writer})
    config = {"model_type": "qwen4_exp", "text_config": qwen_config(model)} | keys
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("layout", "zero_centered"),
    [
        (TRANSFORMERS, True),
        (("", "shard_", False, None, {}), True),
        (("", "", False, "pt", {}), True),
        (("", "", False, None, {}), True),
        (MLX_LM, False),
        (("", "", True, None, {}), False),
        ((*MLX_VLM[:4], {"qwen4_norm_convention": "delta"}), True),
        ((*MLX_VLM[:4], {"qwen4_norm_convention": "folded"}), False),
        ((*TRANSFORMERS[:4], {"qwen4_norm_convention": "folded"}), False),
    ],
)
def test_a_mark_outweighs_the_mean(tmp_path, layout, zero_centered):
    model = with_mean(1.89 if zero_centered else -0.11)  # stored as the other kind's usually are
    assert_opens(write(tmp_path, model, layout, zero_centered), model)
    assert_opens(tmp_path, model, zero_centered_norms=zero_centered)
    with pytest.raises(
        ValueError, match=f"^zero_centered_norms: found {not zero_centered}".lower()
    ):
        fe.Layer.load(tmp_path, zero_centered_norms=not zero_centered)


UNMARKED = [
    MLX_VLM,
    ("", "shard_", True, None, {}),
    ("", "shard_", False, "mlx", {}),
    ("language_model.", "shard_", False, None, {}),
    ("", "", True, "pt", {}),
]


@pytest.mark.parametrize("zero_centered", [False, True])
@pytest.mark.parametrize("layout", UNMARKED)
def test_without_a_mark_only_a_mean_near_the_released_one_tells(tmp_path, layout, zero_centered):
    for mean in (0.6, 1.18):
        assert_opens(write(tmp_path, with_mean(mean), layout, zero_centered), with_mean(mean))
    for mean in (0.58, 1.2):
        model = with_mean(mean)
        write(tmp_path, model, layout, zero_centered)
        assert_refused(tmp_path, f"mean of {mean - zero_centered:.2f} .* zero_centered_norms")
        assert fe.inspect(tmp_path)["layers"][0]["layer"] == 1
        assert_opens(tmp_path, model, zero_centered_norms=zero_centered)


def test_the_option_outweighs_the_mean_and_reaches_a_conversion(tmp_path):
    model = with_mean(1.89)
    assert_opens(write(tmp_path, model, MLX_VLM, True), model, zero_centered_norms=True)
    fe.convert(tmp_path, tmp_path / "layer", zero_centered_norms=True)
    assert_opens(tmp_path / "layer", model)


def test_an_unknown_convention(tmp_path, model):
    write(tmp_path, model, (*MLX_VLM[:4], {"qwen4_norm_convention": "halved"}), True)
    assert_refused(tmp_path, "qwen4_norm_convention is 'halved', but must be delta or folded")


def test_formats_that_always_hold_whole_factors(tmp_path, model):
    write_deepseek(tmp_path / "deepseek", engram_layer_ids=[1])
    fe.convert(write_qwen(tmp_path / "qwen", model), tmp_path / "layer")
    for path in (write_gguf(tmp_path / "m.gguf", model), tmp_path / "layer", tmp_path / "deepseek"):
        assert fe.Layer.load(path, zero_centered_norms=False).layer == 1
        with pytest.raises(ValueError, match="has norms that are whole factors"):
            fe.Layer.load(path, zero_centered_norms=True)
