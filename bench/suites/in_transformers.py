"""Qwen's layer as a model of transformers calls it: eagerly, with its cache, on new ids.

The time is the host's and the device's together. Every table is on the model's device. The CPU
runs float32, since PyTorch's bfloat16 convolution takes seconds on some.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench import OURS, FreshIds, Result, Settings, describe, expect_close, time_calls
from bench.layers import QWEN

DEFAULT, STOCK = "ours by default", "transformers"
VOCABULARY = 4096  # the layer's time does not depend on it, but the checkpoint's size does


def checkpoint(settings: Settings) -> Path:
    """One decoder layer, of which only the Engram layer has its real size."""
    import torch
    import transformers

    head_size = 5_000 if settings.quick else 200_000
    folder = settings.scratch / f"in-transformers-{head_size}"
    if (folder / "model.safetensors").exists():
        return folder
    config = transformers.Qwen4ExpTextConfig(
        vocab_size=VOCABULARY,
        eos_token_id=0,
        hidden_size=QWEN.width,
        hc_count=QWEN.streams,
        ple_layer_ids=[1],
        ple_embed_dim=QWEN.heads * QWEN.row_width,
        heads_per_ngram=QWEN.heads // 2,
        ngram_vocab_size_base=head_size,
        split_ngram_parts=8,
        num_hidden_layers=1,
        layer_types=["linear_attention"],
        linear_num_key_heads=1,
        linear_num_value_heads=1,
        num_experts=2,
        num_experts_per_tok=1,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=16,
    )
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    layer = model.model.layers[0].ple
    layer.conv1d.weight.normal_(std=0.3)
    layer.ple_embedding.ngram_embedding.weight.mul_(50)
    model.save_pretrained(folder)
    return folder


def layer_call(model: Any, ids: Any, hidden: Any) -> Callable[[], Any]:
    """What the decoder layer does before its attention, with a cache of its own."""
    import transformers

    decoder, cache = model.model.layers[0], transformers.DynamicCache(config=model.config)
    if decoder.ple is None:
        return lambda: decoder.engram.add_memory(hidden, {"ple_input_ids": ids, "cache": cache})
    return lambda: hidden + decoder.ple(hidden, ids, cache)


def measure(models: dict[str, Any], shape: tuple[int, int], device: str, seconds: float) -> Any:
    import torch

    fresh = FreshIds(shape, VOCABULARY, device)
    ids = torch.as_tensor(fresh.ids)
    hidden = torch.randn((*shape, QWEN.streams * QWEN.width), device=device).to(models[STOCK].dtype)
    calls = {name: layer_call(model, ids, hidden) for name, model in models.items()}
    terms = {name: call().float() - hidden for name, call in calls.items()}
    for name in OURS, DEFAULT:
        expect_close(STOCK, terms[name], terms[STOCK], 0.03)
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    return time_calls(calls, seconds, before=fresh, wait=wait)


def run(settings: Settings) -> Iterator[Result]:
    import torch
    import transformers

    from flash_engram.transformers import from_pretrained

    prompt = 64 if settings.quick else 2048
    shapes = {"decode 1": (1, 1), "decode 64": (64, 1), f"prefill {prompt}": (1, prompt)}
    for device in ["cpu", *["cuda"] * torch.cuda.is_available()]:
        group = f"The fused layer inside transformers, {device.upper()}"
        wanted = {case: shape for case, shape in shapes.items() if settings.wants(group, case)}
        if not wanted:
            continue
        folder, dtype = checkpoint(settings), torch.float32 if device == "cpu" else torch.bfloat16
        models = {
            OURS: from_pretrained(folder, "device", fused=True, device=device, dtype=dtype),
            DEFAULT: from_pretrained(folder, "device", device=device, dtype=dtype),
            STOCK: transformers.AutoModelForCausalLM.from_pretrained(folder).to(device, dtype),
        }
        for case, shape in wanted.items():
            times = measure(models, shape, device, settings.seconds)
            yield Result(group, case, describe(device, settings.threads), times)
