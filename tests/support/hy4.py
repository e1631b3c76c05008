"""The hash and the table of a small Hy4-flash."""

import numpy as np

from .checkpoints import primes_from
from .formats import write_checkpoint

LAYER_IDS = (2, 12)


def write_hy4(folder, row_width=96, **changes):
    """Layer id 2 has a table in BF16, and 12 one in FP8. Returns the text config, the token map,
    and each table's values by its layer, counted from 0."""
    rng = np.random.default_rng(0)
    sizes = dict(
        zip(map(str, LAYER_IDS), primes_from(20, 8).reshape(2, 2, 2).tolist(), strict=True)
    )
    config = {
        "vocab_size": 50,
        "engram_layer_ids": list(LAYER_IDS),
        "engram_max_ngram_size": 3,
        "engram_n_head_per_ngram": 2,
        "engram_n_embed_per_ngram": 2 * row_width,
        "engram_pad_id": 41,
        "engram_seed": 5,
        "engram_layer_head_vocab_sizes": sizes,
    }
    token_map, tensors, tables = rng.integers(0, 30, 44), {}, {}
    for number in LAYER_IDS:
        stem, rows = f"model.layers.{number - 1}.engram_layer.", np.sum(sizes[str(number)])
        tensors[stem + "lookup_table"] = token_map
        stem += "multi_head_embedding.embedding.weight"
        tensors[stem] = rng.standard_normal((rows, row_width)).astype(
            "bfloat16" if number == 2 else "float8_e4m3fn"
        )
        tables[number - 1] = tensors[stem].astype(np.float32)
        if number == 12:
            tensors[stem + "_scale_inv"] = rng.uniform(1, 2, rows).astype("bfloat16")
            tables[11] *= tensors[stem + "_scale_inv"].astype(np.float32)[:, None]
    whole = {"model_type": "hy_v4_flash", "text_config": config | changes}
    write_checkpoint(
        folder, whole | {"quantization_config": {"weight_block_size": [128, 128]}}, tensors
    )
    return config, token_map, tables
