"""Qwen's whole layer from vLLM's Triton kernels, called in the order that vLLM calls them."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from bench.layers import Case


def load_kernels(path: Path) -> Any:
    """vLLM's models/qwen4_exp/common/ops/ple.py, which needs only three names of its package."""
    import torch
    import triton
    import triton.language

    has_dependent_launches = torch.cuda.get_device_capability() >= (9, 0)
    platform = SimpleNamespace(is_arch_support_pdl=lambda: has_dependent_launches)
    stand_ins = {
        "vllm.platforms": SimpleNamespace(current_platform=platform),
        "vllm.triton_utils": SimpleNamespace(triton=triton, tl=triton.language),
        "vllm.v1.attention.backends.utils": SimpleNamespace(NULL_BLOCK_ID=0),
    }
    spec = importlib.util.spec_from_file_location("vllm_ple", path)
    if spec is None or spec.loader is None:
        raise ValueError(f"--vllm: {path} is not a Python file")
    module = importlib.util.module_from_spec(spec)
    with mock.patch.dict(sys.modules, stand_ins):
        spec.loader.exec_module(module)
    return module


def vllm_layer(kernels: Any, weights: Any, case: Case) -> Callable[[Any, Any, Any], Any]:
    """From packed ids, a hidden state and the stacked projection to the new hidden state.

    `weights` is a QwenWeights on the GPU. Sequences of one token come last in the case. Each call
    continues the convolution of the last. vLLM keeps the token history outside these kernels.
    """
    import torch

    config, tensors = weights.config, weights.tensors
    eos, order = int(np.ravel(config["eos_token_id"])[0]), config["ngram_size"]
    constants = ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
    hashing = [tensors[f"ple_embedding.{name}"] for name in constants]
    norms = [tensors[f"norm_{name}.weight"] for name in ("key", "query", "conv")]
    taps, scale = tensors["conv1d.weight"][:, 0], weights.scale.bfloat16()
    channels, kernel = taps.shape

    count, prompts = len(case.lengths), sum(length > 1 for length in case.lengths)
    split = int(case.cu_seqlens[prompts])
    offsets = torch.tensor(case.cu_seqlens, device="cuda")
    context = torch.full((count, order - 1), eos, device="cuda")
    slots = torch.arange(1, count + 1, dtype=torch.int32, device="cuda")  # 0 is its null slot
    state = taps.new_zeros((count + 1, (kernel - 1) * order, channels)).transpose(1, 2)
    prefill = {
        "query_start_loc": offsets[: prompts + 1],
        "has_initial_states": torch.ones(prompts, dtype=torch.bool, device="cuda"),
    }
    parts = [
        (slice(split), slots[:prompts], {"mode": "prefill", **prefill}),
        (slice(split, None), slots[prompts:], {"mode": "decode"}),
    ]

    def call(ids: Any, hidden: Any, projection: Any) -> Any:
        rows = kernels.ple_ngram_ids(
            ids, offsets, context, *hashing, eos, config["heads_per_ngram"]
        )
        codes = torch.nn.functional.embedding(rows, weights.codes).view(torch.float8_e4m3fn)
        projected = torch.nn.functional.linear(codes.flatten(1).bfloat16() * scale, projection)
        key, value = projected[:, :channels], projected[:, channels:]
        out, normed = kernels.ple_gate(key, value, hidden, *norms, config["rms_norm_eps"])
        for span, named, mode in parts:
            if len(named):
                arrays = normed[span], out[span], state, taps, named, hidden[span]
                kernels.ple_conv(*arrays, dilation=order, **mode)
        return out

    return call
