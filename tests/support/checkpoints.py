"""Small seeded Qwen layers and their checkpoints, with NumPy alone."""

import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from .model import Model

QWEN_PREFIX = "model.layers.1.ple."
_FP8_SCALE = 2.0**-5

_SAFETENSORS_NAMES = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    "int64": "I64",
    "int32": "I32",
    "uint32": "U32",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
}


@dataclass
class Hole:
    """A tensor of zeros that takes no room on disk."""

    shape: tuple
    dtype: str


def write_safetensors(path, tensors, metadata=None):
    """Writes arrays and holes. Returns where in the file each tensor begins."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        dtype = np.dtype(tensor.dtype)
        begin, end = end, end + math.prod(tensor.shape) * dtype.itemsize
        header[name] = {
            "dtype": _SAFETENSORS_NAMES[dtype.name],
            "shape": list(tensor.shape),
            "data_offsets": [begin, end],
        }
    text = json.dumps(header | ({"__metadata__": metadata} if metadata else {})).encode()
    text += b" " * (-len(text) % 8)
    starts = {name: 8 + len(text) + entry["data_offsets"][0] for name, entry in header.items()}
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
        for name, tensor in tensors.items():
            if not isinstance(tensor, Hole):
                file.seek(starts[name])
                file.write(tensor.tobytes())
    return starts


def primes_from(first, count):
    def is_prime(n):
        return n > 1 and all(n % d for d in range(2, math.isqrt(n) + 1))

    return np.array(list(itertools.islice(filter(is_prime, itertools.count(first)), count)))


def arguments_of(model):
    """For `Layer.from_arrays`, of a model like Qwen's."""
    return {
        "table": model.table,
        "multipliers": model.multipliers,
        "head_sizes": model.sizes,
        "key_projection": model.key_weight.astype(np.float32),
        "value_projection": model.value_weight.astype(np.float32),
        "key_norm": model.key_norm,
        "query_norm": model.query_norm,
        "conv_norm": model.conv_norm,
        "conv": model.conv,
        "epsilon": model.epsilon,
        "vocab_size": model.vocab_size,
        "eos_id": model.eos,
    }


def qwen_model(
    seed=0,
    *,
    width=24,
    streams=4,
    order=3,
    heads_per_order=2,
    row_width=16,
    conv_kernel=4,
    vocab_size=100,
    head_size=101,
    eos=7,
):
    """A random layer. Its weights are exact in all three types, and its table in FP8 too."""
    rng = np.random.default_rng(seed)

    def random(shape, spread):
        values = spread * rng.standard_normal(shape, np.float32)
        return values.astype(ml_dtypes.bfloat16).astype(np.float16).astype(np.float64)

    sizes = primes_from(head_size, (order - 1) * heads_per_order)
    embed, channels = len(sizes) * row_width, streams * width
    codes = random((-(-sizes.sum() // 8) * 8, row_width), 1 / _FP8_SCALE)
    return Model(
        vocab_size=vocab_size,
        multipliers=2 * rng.integers(0, (2**63 - 1) // vocab_size // 2, order) + 1,
        sizes=sizes,
        offsets=np.cumsum(sizes) - sizes,
        table=codes.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * _FP8_SCALE,
        key_weight=random((channels, embed), embed**-0.5),
        value_weight=random((width, embed), embed**-0.5),
        key_norm=1 + random((streams, width), 0.2),
        query_norm=1 + random((streams, width), 0.2),
        conv_norm=1 + random((streams, width), 0.2),
        conv=random((channels, conv_kernel), 0.5),
        dilation=order,
        epsilon=1e-6,
        eos=eos,
        fill=eos,
    )


def qwen_config(model, dtype="float32", shards=1):
    return {
        "model_type": "qwen4_exp_text",
        "dtype": dtype,
        "num_hidden_layers": 2,
        "hidden_size": model.width,
        "hc_count": model.streams,
        "ple_embed_dim": model.key_weight.shape[1],
        "ple_layer_ids": [2],
        "ple_conv_kernel_size": model.conv.shape[1],
        "ngram_size": model.order,
        "heads_per_ngram": model.heads // (model.order - 1),
        "ngram_vocab_size_base": int(model.sizes[0]),
        "make_ngram_vocab_size_divisible_by": 8,
        "split_ngram_parts": shards,
        "vocab_size": model.vocab_size,
        "rms_norm_eps": model.epsilon,
        "eos_token_id": model.eos,
    }


def qwen_tensors(model, dtype="float32", table_dtype=None, shards=1):
    """The layer's tensors by their full names. `table_dtype` may also be "float8_e4m3fn"."""
    weights = {
        "key_proj.weight": model.key_weight,
        "value_proj.weight": model.value_weight,
        "norm_key.weight": model.key_norm.ravel() - 1,
        "norm_query.weight": model.query_norm.ravel() - 1,
        "norm_conv.weight": model.conv_norm.ravel() - 1,
        "conv1d.weight": model.conv[:, None],
    }
    tensors = {
        "ple_embedding.layer_multipliers": model.multipliers,
        "ple_embedding.ngram_heads_vocab_sizes": model.sizes,
        "ple_embedding.ngram_heads_offsets": model.offsets,
        **{name: weight.astype(dtype) for name, weight in weights.items()},
    }
    table, stem = model.table, "ple_embedding.ngram_embedding."
    if table_dtype == "float8_e4m3fn":
        table = table / _FP8_SCALE
        tensors[stem + "weight_scale"] = np.array([_FP8_SCALE], np.float32)
    table = table.astype(table_dtype or dtype)
    step = -(-len(table) // shards)
    for k in range(shards):
        name = f"shard_{k}.weight" if shards > 1 else "weight"
        tensors[stem + name] = table[k * step : (k + 1) * step]
    return {QWEN_PREFIX + name: tensor for name, tensor in tensors.items()}


def write_qwen(folder, model, dtype="float32", table_dtype=None, shards=1):
    """Writes config.json and model.safetensors. Returns the folder."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(qwen_config(model, dtype, shards)))
    write_safetensors(folder / "model.safetensors", qwen_tensors(model, dtype, table_dtype, shards))
    return folder
