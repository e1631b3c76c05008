"""Checkpoints whose tables are in files that no index lists. Each writer returns the model."""

import dataclasses
import json

import numpy as np

from .checkpoints import QWEN_PREFIX, qwen_config, qwen_model, write_safetensors
from .deepseek import write_deepseek
from .formats import dense_tensors, random_matrix, write_checkpoint


def mlx_dense_tensors(model, conv="conv1d.weight"):
    """With MLX's prefix and convolution, and the 1 in the norms."""
    tensors = {name.removeprefix(QWEN_PREFIX): t for name, t in dense_tensors(model).items()}
    tensors |= {name: t + 1 for name, t in tensors.items() if name.startswith("norm_")}
    tensors[conv] = tensors.pop("conv1d.weight").swapaxes(1, 2)
    return {f"language_model.{QWEN_PREFIX}{name}": t for name, t in tensors.items()}


def _qwen_table(bits, **shape):
    model = qwen_model(row_width=64, **shape)
    name = f"affine{bits}-32-bfloat16" if bits else "bf16"
    planes, _, values = random_matrix(name, model.table.shape, np.random.default_rng(0))
    # The rest of the model has groups of as many bits as the table's of 4 or 8.
    config = {"model_type": "qwen4_exp", "quantization": {"bits": 2, "group_size": 64}}
    return dataclasses.replace(model, table=values), planes, config


def write_mlx_serve(folder, bits=4, file="ngram_table.bin", mark="mlx-serve-ngram", **shape):
    model, planes, config = _qwen_table(bits, **shape)
    config |= {"text_config": qwen_config(model), "ngram_table": {"file": file}}
    write_checkpoint(folder, config, mlx_dense_tensors(model))
    metadata = {"format": mark, "bits": str(bits or 16), "group_size": "32"}
    write_safetensors(folder / file, planes, metadata)
    return model


def write_mtplx(folder, bits=4):
    model, planes, config = _qwen_table(bits)
    config["text_config"] = qwen_config(model) | {"ngram_sidecar": True}
    write_checkpoint(folder, config, mlx_dense_tensors(model, "conv_weight"))
    tensors = {f"ngram.{name}": plane for name, plane in planes.items()}
    metadata = {"ngram_bits": str(bits), "ngram_group_size": "32"}
    write_safetensors(folder / "ngram-table.safetensors", tensors, metadata)
    return model


def read_tensors(path):
    """As `write_safetensors` takes them."""
    types = {
        "F8_E4M3": "float8_e4m3fn",
        "F8_E8M0": "float8_e8m0fnu",
        "BF16": "bfloat16",
        "U32": "uint32",
    }
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: np.frombuffer(
            data[start:][slice(*entry["data_offsets"])], types[entry["dtype"]]
        ).reshape(entry["shape"])
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def deepseek_apart(folder, tokenizer=None, **changes):
    """The models, the config and the tensors of the release. Only its tokenizer stays on disk."""
    models = write_deepseek(folder, tokenizer, **changes)
    tensors = {}
    for path in sorted(folder.glob("*.safetensors*")):
        if path.suffix == ".safetensors":
            tensors |= read_tensors(path)
        path.unlink()
    tables = {name: tensors.pop(name) for name in [*tensors] if ".embed." in name}
    return models, json.loads((folder / "config.json").read_text()), tensors, tables


def write_omlx(folder):
    """Layer 1 has the release's own tensors, and layer 14 an affine table."""
    models, config, dense, tables = deepseek_apart(folder)
    shape = models[14].table.shape
    planes, _, values = random_matrix("affine3-32-bfloat16", shape, np.random.default_rng(0))
    (folder / "engram").mkdir()
    write_safetensors(folder / "engram/first.safetensors", tables)
    write_safetensors(folder / "engram/codes.safetensors", {"a.weight": planes.pop("weight")})
    write_safetensors(folder / "engram/scales.safetensors", planes)
    entries = {
        "language_model.layers.1.engram.embed": {
            "weight_file": "engram/first.safetensors",
            "weight_key": "layers.1.engram.embed.weight",
            "scale_file": "engram/first.safetensors",
            "scale_key": "layers.1.engram.embed.scale",
            "bias_key": None,
        },
        "language_model.layers.14.engram.embed": {
            "weight_file": "engram/codes.safetensors",
            "weight_key": "a.weight",
            "scale_file": "engram/scales.safetensors",
            "scale_key": "scales",
            "bias_key": "biases",
            "bits": 3,
        },
    }
    config["omlx_deepseek_v41"] = {"version": 1, "engram_tables": entries}
    write_checkpoint(folder, config, {f"language_model.{name}": t for name, t in dense.items()})
    return models | {14: dataclasses.replace(models[14], table=values)}


def write_exl3_deepseek(folder):
    models, config, dense, tables = deepseek_apart(folder)
    write_checkpoint(folder, config, {f"model.{name}": t for name, t in dense.items()})
    write_safetensors(folder / "ngram_embedding.safetensors", tables)
    return models
