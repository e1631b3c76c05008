"""Small DeepSeek V4.1-Flash checkpoints. NumPy and `tokenizers` give the expected constants."""

import json
import re

import ml_dtypes
import numpy as np

from .checkpoints import primes_from, write_safetensors
from .model import Model

WORDS = (
    *("the", " the", "The", " THE", "thé", "the\u0301", "ｔｈｅ", "the\n", "t he", "t \t he"),  # noqa: RUF001
    *("  ", "\n\n", " \r\n", "\u00a0", "\u3000", "\u2028", "\x0b ", "\u0301", "\u0301\u0302"),
    *("İ", "ΟΔΟΣ", "οδοσ", "οδος", "ß", "SS", "ﬁ", "fi", "①", "한", "が", "か", "कि", "क"),
    *("\ufffd", "\ue000", "a\ue000b", "a b", "\u32ff", "令和", "a\u1df6", "😀"),
)


def byte_level_tokenizer(words=WORDS):
    """Three special tokens, the 256 bytes, the words, half a character and two added tokens."""
    import tokenizers
    from tokenizers.pre_tokenizers import ByteLevel

    spell = ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [spell.pre_tokenize_str(word)[0][0] for word in words]
    special = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜▁pad▁｜>"]  # noqa: RUF001
    tokens = dict.fromkeys([*special, *sorted(ByteLevel.alphabet()), *spelled, "\xe4\xb8"])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens(["<Think>", "THE END"])
    return tokenizer


def compressed_ids(tokenizer):
    from tokenizers import normalizers as n

    fold = n.Sequence([n.NFKC(), n.NFD(), n.StripAccents(), n.Lowercase()]).normalize_str
    strip = n.Strip().normalize_str

    def key(index):
        text = tokenizer.decode([index], skip_special_tokens=False)
        if "\ufffd" in text:
            return tokenizer.id_to_token(index)
        folded = re.sub("[ \t\r\n]+", " ", fold(text))
        return folded if folded == " " else strip(folded).replace("\ue000", " ") or text

    seen = {}
    ids = [seen.setdefault(key(index), len(seen)) for index in range(tokenizer.get_vocab_size())]
    return np.array(ids, np.int32)


def fp8_blocks(shape, block, rng, exponent):
    """Codes, an E8M0 scale for each block, and their product."""
    codes = (32 * rng.standard_normal(shape)).astype(ml_dtypes.float8_e4m3fn)
    counts = [-(-size // step) for size, step in zip(shape, block, strict=True)]
    scales = np.exp2(rng.integers(exponent - 1, exponent + 2, counts).astype(np.float32))
    wide = scales.repeat(block[0], 0).repeat(block[1], 1)[: shape[0], : shape[1]]
    return codes, scales.astype(ml_dtypes.float8_e8m0fnu), codes.astype(np.float32) * wide


def deepseek_layer(config, layer, token_map, rng):
    """The model of one layer, and its tensors by their names."""
    order, streams, width = (config[k] for k in ("engram_max_ngram_size", "hc_mult", "hidden_size"))
    heads, row_width = (order - 1) * config["engram_n_heads"], config["engram_head_dim"]
    position = config["engram_layer_ids"].index(layer)
    sizes = primes_from(config["engram_vocab_size"], (position + 1) * heads)[-heads:]
    bound = (2**63 - 1) // config["engram_compressed_vocab_size"] // 2
    table = fp8_blocks((sizes.sum(), row_width), (1, 32), rng, -5)
    wkv = fp8_blocks(((streams + 1) * width, heads * row_width), (32, 32), rng, -9)
    norms = (1 + 0.2 * rng.standard_normal((2, streams, width))).astype(ml_dtypes.bfloat16)
    model = Model(
        vocab_size=len(token_map),
        multipliers=2 * np.random.default_rng(10007 * layer).integers(0, bound, order) + 1,
        sizes=sizes,
        offsets=np.cumsum(sizes) - sizes,
        table=table[2],
        key_weight=wkv[2][: streams * width].astype(np.float64),
        value_weight=wkv[2][streams * width :].astype(np.float64),
        key_norm=norms[0].astype(np.float64),
        query_norm=norms[1].astype(np.float64),
        epsilon=1e-20,
        fill=int(token_map[2]),
        token_map=token_map,
    )
    names = ("embed.weight", "embed.scale", "wkv.weight", "wkv.scale", "k_weight", "q_weight")
    stored = zip(names, (*table[:2], *wkv[:2], *norms), strict=True)
    return model, {f"layers.{layer}.engram.{name}": tensor for name, tensor in stored}


def write_deepseek(folder, tokenizer=None, **changes):
    """Writes an index with one file for each layer. Returns each layer's model."""
    tokenizer = tokenizer or byte_level_tokenizer()
    token_map = compressed_ids(tokenizer)
    config = {
        "vocab_size": len(token_map),
        "hidden_size": 64,
        "hc_mult": 4,
        "rms_norm_eps": 1e-20,
        "engram_layer_ids": [1, 14],
        "engram_max_ngram_size": 4,
        "engram_n_heads": 2,
        "engram_head_dim": 64,
        "engram_vocab_size": 50,
        "engram_compressed_vocab_size": int(token_map.max()) + 1,
        "engram_pad_token_id": 2,
    } | changes
    folder.mkdir(parents=True, exist_ok=True)
    models, files = {}, {}
    for layer in config["engram_layer_ids"]:
        rng = np.random.default_rng(layer)
        models[layer], tensors = deepseek_layer(config, layer, token_map, rng)
        write_safetensors(folder / f"layer{layer}.safetensors", tensors)
        files |= dict.fromkeys(tensors, f"layer{layer}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    whole = {"model_type": "deepseek_v41", "text_config": config}
    (folder / "config.json").write_text(json.dumps(whole))
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    return models
