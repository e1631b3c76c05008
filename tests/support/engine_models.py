"""Models for real engines. Qwen's are whole, and their Engram layer alone decides the tokens.

Attention and the experts have output weights of zero. So an engine may skip them where it has no
kernels for them, and its choice among kernels cannot change a result.
"""

import json
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import load_file

import flash_engram as fe

from .deepseek import write_deepseek
from .formats import TABLE, random_matrix, write_checkpoint
from .transformers_models import SMALL_TEXT_MODEL, engram_layers, import_both, randomize

TINY = SMALL_TEXT_MODEL | {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention"] * 2,
    "output_gate_type": "silu",
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "split_ngram_parts": 3,
    "max_position_embeddings": 256,
    "indexer_budget": 2048,  # SGLang takes few others
}
# Qwen3.8-Flash-Next's Engram layer and hidden state. A token reads all of a layer's 325 MB.
WIDE = TINY | {
    "vocab_size": 32768,
    "hidden_size": 2560,
    "hc_lowrank": 320,
    "ple_embed_dim": 2560,
    "heads_per_ngram": 8,
    "ngram_vocab_size_base": 2000,
    "make_ngram_vocab_size_divisible_by": 128,
    "split_ngram_parts": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "num_experts": 8,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 640,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "indexer_n_heads": 4,
    "indexer_head_dim": 128,
    "indexer_budget": 64,
    "max_position_embeddings": 32768,
    "initializer_range": 0.02,
}
# Of a log-probability in float16, where vLLM's own table gives 0.001.
TOLERANCE = 0.005
# How the released checkpoints name their tables' formats.
_STATED = {"fp8": "float8_e4m3fn", "nvfp4": "nvfp4"}


def quiet_model(settings):
    """On PyTorch's default device, in its default type."""
    torch, transformers = import_both()
    torch.manual_seed(0)
    model = transformers.Qwen4ExpForCausalLM(transformers.Qwen4ExpTextConfig(**settings)).eval()
    model.requires_grad_(False)
    randomize(*engram_layers(model))
    for name, weight in model.named_parameters():
        if "out_proj" in name or "down_proj" in name:
            weight.zero_()
    return model


def table_of(model):
    (layer,) = engram_layers(model)
    return layer.ple_embedding.ngram_embedding.weight


def write_tiny(folder, table_format, trained=False, **changes):
    """Returns the model in transformers. Of its two files, the second holds only shards of the
    table, and the first holds one shard beside all else, and any trained rows."""
    torch, _ = import_both()
    model = quiet_model(TINY | changes)
    table = table_of(model)
    planes, shared, values = random_matrix(table_format, table.shape, np.random.default_rng(3), 0.4)
    table.copy_(torch.from_numpy(values))

    model.save_pretrained(folder)
    saved = folder / "model.safetensors"
    first = {name: tensor for name, tensor in load_file(saved).items() if TABLE not in name}
    saved.unlink()
    second = {f"{TABLE}.{suffix}": tensor for suffix, tensor in shared.items()}
    for suffix, plane in planes.items():
        for k, part in enumerate(np.array_split(plane, TINY["split_ngram_parts"])):
            (second if k else first)[f"{TABLE}.shard_{k}.{suffix}"] = part
    if trained:
        first[f"{TABLE}.trained_ids"], first[f"{TABLE}.trained_delta"] = _change_rows(model, 3)
    config = json.loads((folder / "config.json").read_text())
    if table_format in _STATED:
        config["ple_embedding_dtype"] = _STATED[table_format]
    write_checkpoint(folder, config, first, second)
    return model


def _change_rows(model, step):
    """Adds to one row in `step` of the model's table, and gives their ids and the additions."""
    torch, _ = import_both()
    table = table_of(model)
    ids = np.arange(0, len(table), step)
    values = np.random.default_rng(step).normal(0, 0.4, (len(ids), table.shape[1])).astype("f4")
    table[ids] += torch.from_numpy(values)
    return ids, values


def write_overlay(model, path):
    fe.Overlay(*_change_rows(model, 2)).save(path)
    return str(path)


def write_wide(folder, device, layers, **changes):
    """In bfloat16, with a table that `fe.convert` turns into FP8 without any error."""
    torch, _ = import_both()
    body = {"num_hidden_layers": layers, "layer_types": ["linear_attention"] * layers}
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device(device):
            model = quiet_model(WIDE | body | changes)
    finally:
        torch.set_default_dtype(torch.float32)
    table = table_of(model)
    table[0, 0] = 2
    table.copy_((256 * table).clamp(-448, 448).to(torch.float8_e4m3fn)).div_(256)
    model.save_pretrained(folder, max_shard_size="2GB")


def make_multimodal(
    folder, model_type="qwen4_exp", architecture="Qwen4ExpForConditionalGeneration"
):
    """Gives a tiny model's folder the config and the names of the released ones. It gets no weights
    for images."""
    from safetensors.torch import load_file, save_file

    def renamed(tensors):
        return {k.replace("model.", "model.language_model.", 1): v for k, v in tensors.items()}

    for file in folder.glob("*.safetensors"):
        save_file({k: v.clone() for k, v in renamed(load_file(file)).items()}, file)
    index = folder / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"weight_map": renamed(json.loads(index.read_text())["weight_map"])})
    )
    text = json.loads((folder / "config.json").read_text()) | {"model_type": f"{model_type}_text"}
    del text["architectures"]
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    vision |= {"out_hidden_size": text["hidden_size"], "deepstack_visual_indexes": []}
    config = {"model_type": model_type, "architectures": [architecture]}
    config |= {"text_config": text, "vision_config": vision}
    (folder / "config.json").write_text(json.dumps(config))


def write_deepseek_layers(folder):
    """Returns the config of DeepSeek's two Engram layers, and their models in NumPy."""
    models = write_deepseek(folder, engram_vocab_size=100)  # vLLM takes 61 for no prime
    config = json.loads((folder / "config.json").read_text())["text_config"]
    config["engram_num_embeddings"] = [len(model.table) for model in models.values()]
    return SimpleNamespace(**config), models


def prompts_of(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, TINY["vocab_size"], length).tolist() for length in lengths]


def greedy_tokens(model, prompt, count):
    torch, _ = import_both()
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(model(torch.tensor([tokens]), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def log_probabilities(model, prompt, tokens):
    """Of each of `tokens`, after the prompt and those before it."""
    torch, _ = import_both()
    logits = model(torch.tensor([[*prompt, *tokens]]), use_cache=False).logits[0]
    return logits[len(prompt) - 1 : -1].log_softmax(-1)[range(len(tokens)), tokens].numpy()
