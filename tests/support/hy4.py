"""Small Hy4-flash checkpoints. NumPy gives the expected constants."""

import numpy as np

from .checkpoints import primes_from
from .formats import write_checkpoint
from .model import Model

LAYER_IDS = (2, 12)  # counted from 1
PAD, IMAGE, VIDEO = 41, 7, 47
TABLE = "multi_head_embedding.embedding.weight"
TOKEN_MAP = np.random.default_rng(0).integers(0, 30, 44)


def hy4_config(*, width=24, streams=4, order=3, heads_per_order=2, row_width=96, head_size=20):
    sizes = primes_from(head_size, 2 * (order - 1) * heads_per_order).reshape(2, order - 1, -1)
    return {
        "vocab_size": 50,
        "hidden_size": width,
        "hc_mult": streams,
        "engram_layer_ids": list(LAYER_IDS),
        "engram_max_ngram_size": order,
        "engram_n_head_per_ngram": heads_per_order,
        "engram_n_embed_per_ngram": heads_per_order * row_width,
        "engram_pad_id": PAD,
        "engram_seed": 5,
        "engram_layer_head_vocab_sizes": dict(
            zip(map(str, LAYER_IDS), sizes.tolist(), strict=True)
        ),
    }


def hy4_model(config, number, table=None):
    """The layer with this id. Its weights, and by default its table, are exact in all types."""
    rng = np.random.default_rng(number)

    def random(shape, spread, mean=0):
        values = (mean + spread * rng.standard_normal(shape, np.float32)).astype("bfloat16")
        return values.astype(np.float16).astype(np.float64)

    streams, width = config["hc_mult"], config["hidden_size"]
    sizes = np.ravel(config["engram_layer_head_vocab_sizes"][str(number)])
    row_width = config["engram_n_embed_per_ngram"] // config["engram_n_head_per_ngram"]
    embed, bound = len(sizes) * row_width, (2**63 - 1) // (int(TOKEN_MAP.max()) + 1) // 2
    seeded = np.random.default_rng(config["engram_seed"] + 10007 * number)
    unmapped = np.full(config["vocab_size"] - len(TOKEN_MAP), TOKEN_MAP[PAD])
    return Model(
        vocab_size=config["vocab_size"],
        multipliers=2 * seeded.integers(0, bound, config["engram_max_ngram_size"]) + 1,
        sizes=sizes,
        offsets=np.cumsum(sizes) - sizes,
        key_weight=random((streams * width, embed), embed**-0.5),
        value_weight=random((width, embed), 3 * embed**-0.5),
        key_bias=random(streams * width, 0.3),
        value_bias=random(width, 0.3),
        key_norm=random((streams, width), 0.2, 1),
        query_norm=random((streams, width), 0.2, 1),
        row_norm=random((len(sizes), row_width), 0.2, 1),
        value_norm=random(width, 0.2, 1),
        stream_offsets=random((streams, width), 0.3),
        table=random((sizes.sum(), row_width), 0.05).astype(np.float32) if table is None else table,
        epsilon=2.0**-23,
        fill=int(TOKEN_MAP[PAD]),
        token_map=np.concatenate([TOKEN_MAP, unmapped]),
        skipped_ids=(PAD, IMAGE, VIDEO),
    )


def hy4_tensors(model):
    """All but the table, by the names under the layer's prefix."""
    weights = {
        "value_proj.weight": model.value_weight,
        "value_proj.bias": model.value_bias,
        "unified_pre_gamma": model.value_norm,
    }
    for name, stacked in {
        "key_projs.{}.weight": np.split(model.key_weight, model.streams),
        "key_projs.{}.bias": np.split(model.key_bias, model.streams),
        "norm_key.{}.weight": model.key_norm,
        "norm_query.{}.weight": model.query_norm,
        "unified_per_hc_scales.{}": model.stream_offsets,
        "lookup_per_head_norms.{}.weight": model.row_norm,
    }.items():
        weights |= {name.format(i): part for i, part in enumerate(stacked)}
    return {name: w.astype("bfloat16") for name, w in weights.items()} | {"lookup_table": TOKEN_MAP}


def hy4_prefix(number):
    return f"model.layers.{number - 1}.engram_layer."


def hy4_checkpoint(**shape):
    """The config, the tensors, and each model by its layer, counted from 0. Layer 1 has a table
    in BF16, and layer 11 one in FP8 with a scale for each row."""
    config, tensors, models = hy4_config(**shape), {}, {}
    for number in LAYER_IDS:
        model = models[number - 1] = hy4_model(config, number)
        own = hy4_tensors(model) | {TABLE: model.table.astype("bfloat16")}
        if number == 12:
            codes = own[TABLE] = (model.table * 1024).astype("float8_e4m3fn")
            scales = np.random.default_rng(0).uniform(1e-4, 1e-2, len(codes)).astype("bfloat16")
            own[TABLE + "_scale_inv"] = scales
            model.table = codes.astype(np.float32) * scales.astype(np.float32)[:, None]
        tensors |= {hy4_prefix(number) + name: tensor for name, tensor in own.items()}
    whole = {
        "model_type": "hy_v4_flash",
        "text_config": config,
        "vision_config": {"depth": 1},
        "image_token_id": IMAGE,
        "video_token_id": VIDEO,
        "quantization_config": {"weight_block_size": [128, 128]},
    }
    return whole, tensors, models


def write_hy4_config(folder, architecture, has_vision=True):
    """One that an engine takes for a whole model's."""
    config = hy4_checkpoint()[0]
    del config["quantization_config"]
    config["text_config"] |= {"num_hidden_layers": 12, "enable_ihc": True}
    if not has_vision:
        config = config["text_config"] | {"model_type": config["model_type"]}
    return write_checkpoint(folder, config | {"architectures": [architecture]}, {})


def write_hy4(folder, **shape):
    """Returns each model by its layer, counted from 0."""
    config, tensors, models = hy4_checkpoint(**shape)
    write_checkpoint(folder, config, tensors)
    return models
