"""Hy4-flash in GGUF, written by `gguf` with the names and conventions of llama.cpp's converter."""

import dataclasses

import numpy as np

from .containers import add_blocks, finish_gguf, gguf_blocks
from .deepseek_gguf import start_gguf
from .hy4 import LAYER_IDS, PAD, TOKEN_MAP, hy4_config, hy4_model

TABLE = "per_layer_token_embd.weight"


def start_hy4_gguf(path, models, keys=None, **options):
    """A writer that has the keys for these models, by their layers."""
    first = next(iter(models.values()))
    sizes = np.concatenate([model.sizes for model in models.values()])
    own = {
        "embedding_length": first.width,
        "hyper_connection.count": first.streams,
        "attention.layer_norm_rms_epsilon": 1e-2,  # of the model's other norms
        "ple.layers": np.array(list(models)),
        "ple.ngram_size": first.order,
        "ple.heads_per_ngram": first.heads // (first.order - 1),
        "embedding_length_per_layer_input": first.row_norm.shape[1],
        "ple.layer_multipliers": np.concatenate([model.multipliers for model in models.values()]),
        "ple.head_vocab_sizes": sizes,
        "ple.head_offsets": np.cumsum(sizes) - sizes,
        "engram.pad_token_id": PAD,
        "engram.token_map": np.int32([*TOKEN_MAP, *range(len(TOKEN_MAP), first.vocab_size)]),
    }
    return start_gguf(path, own | (keys or {}), "hy_v4_flash", **options)


def small_tensors(layer, model):
    """All but the projection's weights and the table."""
    tensors = {
        "kv_b": np.concatenate([model.key_bias, model.value_bias]).reshape(-1, model.width),
        "gate": model.key_norm * model.query_norm,
        "lookup_norm": model.row_norm,
        "hc_scale": model.stream_offsets,
        "pre_gamma": model.value_norm,
    }
    return {f"blk.{layer}.engram_{k}.weight": v.astype(np.float32) for k, v in tensors.items()}


def write_hy4_gguf(path, table="BF16", projection="BF16", *, shape=None, rename=str, **options):
    """Returns each model by its layer. Their vocabulary has no visual tokens."""
    config = hy4_config(**shape or {})
    models = {number - 1: hy4_model(config, number) for number in LAYER_IDS}
    writer = start_hy4_gguf(path, models, **options)
    rng, joined = np.random.default_rng(0), []
    for layer, model in models.items():
        size = model.channels + model.width, model.key_weight.shape[1]
        blocks, weights = gguf_blocks(projection, size, rng, 0.03)
        add_blocks(writer, f"blk.{layer}.engram_kv.weight", projection, blocks)
        for name, tensor in small_tensors(layer, model).items():
            writer.add_tensor(rename(name), tensor)
        blocks, rows = gguf_blocks(table, model.table.shape, rng)
        joined.append(blocks)
        key, value = np.split(weights, [model.channels])
        models[layer] = dataclasses.replace(
            model, table=rows, key_weight=key, value_weight=value, skipped_ids=(PAD,)
        )
    add_blocks(writer, TABLE, table, np.vstack(joined))
    finish_gguf(writer)
    return models
