"""Small random Qwen4-Exp models, built and written by transformers itself."""

import json

import numpy as np

from .arrays import to_numpy
from .checkpoints import QWEN_PREFIX, write_safetensors

PROMPTS = [[0, 0, 0, 0, 11, 12, 5, 14, 15], [21, 22, 23, 24, 25, 26, 27, 28, 5], [0] * 8 + [39]]
TABLE = QWEN_PREFIX + "ple_embedding.ngram_embedding."
SMALL_TEXT_MODEL = {
    "vocab_size": 64,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
    "num_experts": 2,
    "num_experts_per_tok": 1,
    "hc_lowrank": 8,
    "indexer_n_heads": 1,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 128,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 211,
    "make_ngram_vocab_size_divisible_by": 24,
    "split_ngram_parts": 12,
    "eos_token_id": 5,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}


def import_both():
    """They take seconds to import, which only the tests that use them should pay."""
    import torch
    import transformers

    return torch, transformers


def engram_layers(model):
    return [module for name, module in model.named_modules() if name.endswith(".ple")]


def randomize(layer):
    """transformers starts the norms and the convolution at zero, which would hide their faults.

    The new weights are exact in all three types.
    """
    torch, _ = import_both()
    for name, weight in layer.named_parameters():
        spread = weight.shape[1] ** -0.5 if "proj" in name else 0.4
        weight.data = (spread * torch.randn(weight.shape)).bfloat16().half().to(weight.dtype)


def text_model(weights_seed=0, **changes):
    torch, transformers = import_both()
    torch.manual_seed(weights_seed)
    config = transformers.Qwen4ExpTextConfig(**SMALL_TEXT_MODEL | changes)
    model = transformers.Qwen4ExpForCausalLM(config).eval()
    for layer in engram_layers(model):
        randomize(layer)
    return model


def vision_model():
    torch, transformers = import_both()
    torch.manual_seed(0)
    config = transformers.Qwen4ExpConfig(
        text_config=dict(SMALL_TEXT_MODEL),
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "patch_size": 2,
            "out_hidden_size": SMALL_TEXT_MODEL["hidden_size"],
            "num_position_embeddings": 16,
        },
        image_token_id=60,
        video_token_id=61,
        vision_start_token_id=62,
        vision_end_token_id=63,
    )
    model = transformers.Qwen4ExpForConditionalGeneration(config).eval()
    randomize(*engram_layers(model))
    return model


def from_pretrained(*arguments, **options):
    import flash_engram.transformers

    return flash_engram.transformers.from_pretrained(*arguments, **options)


def padded_batch(device):
    ids = import_both()[0].tensor(PROMPTS, device=device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def assert_same(found, expected):
    np.testing.assert_allclose(to_numpy(found), to_numpy(expected), atol=2e-3)


def table_weight(model):
    """Of the last Engram layer of transformers' own model."""
    return engram_layers(model)[-1].ple_embedding.ngram_embedding.weight


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_table(folder, tensors):
    """`tensors` are named from the table's prefix on."""
    from safetensors.numpy import load_file

    old = load_file(folder / "model.safetensors")
    kept = {name: tensor.copy() for name, tensor in old.items() if not name.startswith(TABLE)}
    del old
    new = {TABLE + name: tensor for name, tensor in tensors.items()}
    return write_safetensors(folder / "model.safetensors", kept | new)


def store_in_fp8(model, folder, declared):
    """Gives a model, saved with its table in one shard, and its files a new table of FP8 codes."""
    weight, scale = table_weight(model), np.array([0.125], np.float32)
    codes = (8 * np.random.default_rng(1).standard_normal(weight.shape)).astype("float8_e4m3fn")
    rewrite_table(folder, {"shard_0.weight": codes, "weight_scale": scale})
    weight.data = import_both()[0].from_numpy(codes.astype(np.float32) * scale)
    if declared:  # so that transformers' own quantizer goes through the model
        quantization = {
            "quant_method": "fp8",
            "modules_to_convert": ["ngram_embedding"],
            "modules_to_not_convert": ["lm_head", ".*(attn|mlp|hyper_connection|_proj).*"],
        }
        change_config(folder, quantization_config=quantization)
