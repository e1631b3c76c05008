"""DeepSeek V4.1-Flash in its three GGUF dialects, written by `gguf`."""

import dataclasses

import numpy as np

from .containers import add_blocks, finish_gguf, gguf_blocks
from .deepseek import deepseek_layer

DIALECTS = ("llama.cpp", "each layer", "ds4")
LAYERS = (1, 14)
PAD = 2


def deepseek_models(vocab_size=300, **changes):
    """Each layer's model, and the release's tensors. The map does not keep the pad token."""
    config = {
        "hidden_size": 8,
        "hc_mult": 4,
        "engram_layer_ids": list(LAYERS),
        "engram_max_ngram_size": 4,
        "engram_n_heads": 2,
        "engram_head_dim": 256,
        "engram_vocab_size": 10,
        "engram_compressed_vocab_size": 200,
    } | changes
    token_map = np.random.default_rng(0).integers(PAD + 1, 200, vocab_size, np.int32)
    models, tensors = {}, {}
    for layer in LAYERS:
        models[layer], own = deepseek_layer(config, layer, token_map, np.random.default_rng(layer))
        tensors |= own
    return models, tensors


def dialect_keys(dialect, models):
    """Without the architecture's name."""
    first = models[LAYERS[0]]

    def joined(field):
        return np.concatenate([getattr(model, field) for model in models.values()])

    heads, sizes = first.heads // (first.order - 1), joined("sizes")
    keys = {"engram.token_map": first.token_map}
    if dialect != "ds4":
        keys["embedding_length"], keys["hyper_connection.count"] = first.width, first.streams
        keys["attention.layer_norm_rms_epsilon"] = first.epsilon
    if dialect == "llama.cpp":
        return keys | {
            "ple.layers": np.array(LAYERS),
            "ple.ngram_size": first.order,
            "ple.heads_per_ngram": heads,
            "embedding_length_per_layer_input": first.table.shape[1],
            "ple.layer_multipliers": joined("multipliers"),
            "ple.head_vocab_sizes": sizes,
            "ple.head_offsets": np.cumsum(sizes) - sizes,
            "engram.pad_token_id": PAD,
            "engram.vocab_size": 10,
        }
    keys |= {
        "engram.layer_ids": np.array(LAYERS),
        "engram.multipliers": joined("multipliers"),
        "engram.primes": sizes,
        "engram.pad_id": first.fill,
    }
    if dialect == "each layer":
        return keys | {
            "engram.max_ngram_size": first.order,
            "engram.head_count": heads,
            "engram.key_length": first.table.shape[1],
            "engram.offsets": joined("offsets"),
        }
    return keys | {
        "hidden_size": first.width,
        "hc_mult": first.streams,
        "rms_norm_eps": first.epsilon,
        "engram.encoding": "e4m3_e8m0_32_row264",
        "engram.rows": np.array([model.sizes.sum() for model in models.values()]),
        "engram.compressed_vocab_size": 200,
    }


def start_gguf(path, keys, architecture="deepseek41", **options):
    import gguf

    kinds = gguf.GGUFValueType
    writer = gguf.GGUFWriter(path, architecture, **options)
    for name, value in keys.items():
        key = f"{architecture}.{name}"
        if isinstance(value, np.ndarray):
            items = kinds.INT32 if value.dtype == np.int32 else kinds.UINT64
            writer.add_key_value(key, value.tolist(), kinds.ARRAY, items)
        elif value is not None:
            writer.add_key_value(key, value, kinds.get_type(value))
    return writer


def write_deepseek_gguf(
    path,
    dialect,
    table="Q6_K",
    projection="Q6_K",
    *,
    keys=None,
    rename=str,
    shape=None,
    alignment=16384,
    **options,
):
    """Returns each layer's model. ds4 has types of its own, and alone takes `alignment`.
    A key that is None is left out."""
    models, release = deepseek_models(**shape or {})
    writer = start_gguf(path, dialect_keys(dialect, models) | (keys or {}), **options)
    if dialect == "ds4":
        writer.add_custom_alignment(alignment)
    rng, joined = np.random.default_rng(0), []
    for layer, model in models.items():
        stem, rows = f"blk.{layer}.engram_", model.table
        kind = "F16" if dialect == "ds4" else projection
        size = model.channels + model.width, model.key_weight.shape[1]
        blocks, weights = gguf_blocks(kind, size, rng, 0.03)
        name = "wkv" if dialect == "each layer" else "kv"
        add_blocks(writer, rename(f"{stem}{name}.weight"), kind, blocks)
        norms = {
            "llama.cpp": {"gate": model.query_norm * model.key_norm},
            "each layer": {"q": model.query_norm, "k": model.key_norm},
            "ds4": {"q_norm": model.query_norm, "k_norm": model.key_norm},
        }
        for name, norm in norms[dialect].items():
            writer.add_tensor(rename(f"{stem}{name}.weight"), norm.astype(np.float32))
        if dialect == "ds4":
            planes = (release[f"layers.{layer}.engram.embed.{p}"] for p in ("weight", "scale"))
            whole = np.hstack([plane.view(np.int8) for plane in planes])
            writer.add_tensor(rename(stem + "embd.weight"), whole)
        else:
            blocks, rows = gguf_blocks(table, rows.shape, rng)
            joined.append(blocks)
        if dialect == "each layer":
            add_blocks(writer, rename(stem + "embd.weight"), table, blocks)
        key, value = np.split(weights, [model.channels])
        models[layer] = dataclasses.replace(model, table=rows, key_weight=key, value_weight=value)
    if dialect == "llama.cpp":
        add_blocks(writer, rename("per_layer_token_embd.weight"), table, np.vstack(joined))
    writer.add_tensor("output_norm.weight", np.ones(8, np.float32))
    finish_gguf(writer)
    return models
