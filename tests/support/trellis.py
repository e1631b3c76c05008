"""Checkpoints in the two trellis codes. EXL3's values come from exllamav3's own decoder."""

import dataclasses
import functools
import importlib
import importlib.util
import sys
import types

import numpy as np
import pytest

from .checkpoints import QWEN_PREFIX, qwen_config, qwen_model, write_safetensors
from .formats import TABLE, dense_tensors, write_checkpoint

EXL3_FILE = "ngram_embedding.safetensors"
EXL3_MARKS = {"format": "exl3_ngram_trellis", "version": "1", "codebook": "mul1"}
NGQ2_CONFIG = {
    "quant_method": "ngq2",
    "version": 1,
    "code": "qtip_hyb_trellis",
    "L": 16,
    "K": 2,
    "V": 2,
}


@functools.cache
def exllamav3():
    """Its module for table files, without the packages around it, which compile CUDA code."""
    found = importlib.util.find_spec("exllamav3")
    if found is None:
        pytest.skip("exllamav3 is not installed")
    for package in ("", ".conversion", ".modules", ".modules.quant", ".modules.quant.exl3_lib"):
        module = sys.modules["exllamav3" + package] = types.ModuleType("exllamav3" + package)
        module.__path__ = [found.submodule_search_locations[0] + package.replace(".", "/")]
    sys.modules[module.__name__ + ".quantize"] = types.SimpleNamespace(quantize_tiles=None)
    return importlib.import_module("exllamav3.conversion.ngram")


def read_by_exllamav3(path, table=None):
    import torch

    reader = exllamav3().NgramTableReader(str(path), table)
    try:
        return reader.dequant(torch.arange(reader.num_rows), "cpu", torch.float32).numpy()
    finally:
        reader.close()


def exl3_tensors(model, bits, shards, rng):
    rows, width = model.table.shape
    words = rng.integers(-(2**15), 2**15, (rows, 1 + width * bits // 16), np.int16)
    words[:, 0] = rng.standard_normal(rows).astype(np.float16).view(np.int16)
    words[5, 0] = 3  # a subnormal scale
    tensors = {
        f"shard_{k}.trellis" if shards > 1 else "trellis": part
        for k, part in enumerate(np.array_split(words, shards))
    }
    return tensors | {
        "head_bias": rng.standard_normal((len(model.sizes), width)).astype(np.float16),
        "head_offsets": model.offsets,
        "head_vocab_sizes": model.sizes,
        "layer_multipliers": model.multipliers,
    }


def write_exl3_model(folder, model):
    """All but the table's file. As published, the hash constants are only in that."""
    dense = {
        n: t
        for n, t in dense_tensors(model).items()
        if not n.startswith(QWEN_PREFIX + "ple_embedding.")
    }
    return write_checkpoint(folder, qwen_config(model), dense, {"lm_head.weight": np.ones(2)})


def write_exl3(folder, bits, width=160, shards=3, tensors=None, decode=True, shape=None, **marks):
    """Returns its model. `tensors` and `marks` replace those of the table's file."""
    model = qwen_model(row_width=width, **shape or {})
    write_exl3_model(folder, model)
    stored = exl3_tensors(model, bits, shards, np.random.default_rng(bits)) | (tensors or {})
    metadata = EXL3_MARKS | {"K": str(bits), "row_dim": str(width)} | marks
    write_safetensors(folder / EXL3_FILE, {f"{TABLE}.{n}": t for n, t in stored.items()}, metadata)
    return (
        dataclasses.replace(model, table=read_by_exllamav3(folder / EXL3_FILE)) if decode else model
    )


def ngq2_entries(symbols):
    """Each pair's entry of the codebook, and whether its first value is negated."""
    nibbles = np.stack([symbols >> 4, symbols & 15], -1).reshape(len(symbols), -1).astype(np.int64)
    states = sum(np.roll(nibbles, back, -1) * 16**back for back in range(4))
    mixed = states * (states + 1)
    return mixed // 64 % 512, mixed // 2**15 % 2 == 1


def write_ngq2(folder, width=160, book_shape=(512, 2), shape=None, **settings):
    rng = np.random.default_rng(2)
    model = qwen_model(row_width=width, **shape or {})
    symbols = rng.integers(0, 256, (len(model.table), width // 4), np.uint8)
    gains = rng.uniform(0.5, 2, len(symbols)).astype("bfloat16")
    gains[5] = 2.0**-130
    book = rng.standard_normal((512, 2), np.float32)
    entries, negated = ngq2_entries(symbols)
    pairs = book[entries]
    pairs[negated, 0] *= -1
    tensors = {}
    for leaf, plane in {"ngq2_symbols": symbols, "ngq2_gain": gains}.items():
        tensors |= {f"{TABLE}.shard_{k}.{leaf}": p for k, p in enumerate(np.array_split(plane, 3))}
    config = qwen_config(model, shards=3) | {"quantization_config": NGQ2_CONFIG | settings}
    write_checkpoint(
        folder, config, dense_tensors(model), tensors, {"ngq2.codebook": book.reshape(book_shape)}
    )
    return dataclasses.replace(
        model, table=pairs.reshape(len(symbols), -1) * gains.astype(np.float32)[:, None]
    )
