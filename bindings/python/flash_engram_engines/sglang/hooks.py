"""Puts FlashEngram's tables into the model, the loader and the scheduler of one SGLang rank."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_device, get_model, get_parallel

from ..settings import NAME, Settings, refusal
from ..tables import ServedTables
from ..weights import files_to_load, without_tables
from .models import DeepSeekEmbedding, Hy4Embedding, QwenEmbedding

tables: ServedTables
"""Of this process, which runs one rank of one engine."""
_hy4_embeddings: dict[int, Hy4Embedding] = {}  # by layer, counted from 1


def install(settings: Settings, model_type: str, layers: list[int]) -> None:
    global tables
    hooks = _MODEL_HOOKS[model_type] | _HOOKS
    tables = ServedTables(settings, layers, logging.getLogger(f"sglang.{NAME}"))
    for name, (kind, hook) in hooks.items():
        target = f"sglang.srt.{name}"
        if target in HookRegistry._patched:
            if any(hook is other for _, other, _ in HookRegistry._hooks[target]):
                continue
            raise refusal(f"another plug-in has hooked {target}, and SGLang would ignore ours")
        HookRegistry.register(target, hook, kind)
    HookRegistry.apply_hooks()  # which only logs a failure
    if failed := [name for name in hooks if f"sglang.srt.{name}" not in HookRegistry._patched]:
        raise refusal(f"SGLang could not hook sglang.srt.{failed[0]}; its log has the cause")


def _after_qwen_layer(_: None, layer: Any, *arguments: Any, **options: Any) -> None:
    owner = layer.ple_embedding
    owner.gather_dp_tokens = False  # no rank needs another's rows
    served = owner.ngram_embedding.served
    served.layer = layer.layer_id
    served.rows -= owner.make_ngram_vocab_size_divisible_by - 1
    tables.add(served)


def _after_deepseek_layer(_: None, layer: Any, *arguments: Any, **options: Any) -> None:
    tables.add(layer.embed.served)


def _before_deepseek_layers(
    hoist: Callable, model: Any, hash_ids: Any, *arguments: Any, **options: Any
) -> Any:
    """`hoist` looks up and projects the rows of a decoding step before the first layer."""
    if hash_ids is not None:
        for layer in model.layers[model.start_layer : model.end_layer]:
            if (engram := layer.engram) is not None:
                engram.embed.prefetch(hash_ids[:, engram.layer_hash_index])
    if any(served.table.placement == "disk" for served in tables.values()):
        return None  # so that the first layers run during the reads
    return hoist(model, hash_ids, *arguments, **options)


def _after_hy4_layer(_: None, layer: Any, config: Any, layer_number: int, prefix: str) -> None:
    embedding = Hy4Embedding(layer.multi_head_embedding, layer_number - 1)
    tables.add(embedding.served)
    layer.multi_head_embedding = _hy4_embeddings[layer_number] = embedding


def _after_hy4_hash(hashes: Any, hasher: Any, *arguments: Any, **options: Any) -> None:
    for index, number in enumerate(hasher.layer_ids if len(hashes) else ()):
        _hy4_embeddings[number].prefetch(hashes[:, index])


def _after_finding_weights(found: Any, loader: Any, *arguments: Any, **options: Any) -> Any:
    folder, files, is_safetensors = found
    files, _ = files_to_load(files, tables.settings, _whole_reader(loader.load_config.load_format))
    if not tables and get_parallel().pp_size == 1:
        raise refusal("SGLang made the model from classes that this plug-in does not serve")
    on_gpu = get_device().device == "cuda"
    tables.open(Path(folder), f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
    return folder, files, is_safetensors


def _whole_reader(load_format: Any) -> str | None:
    if load_format in ("fastsafetensors", "instanttensor"):
        return f"--load-format {load_format.value}"
    if get_model().weight_loader_disable_mmap:
        return "--weight-loader-disable-mmap"
    if get_model().weight_loader_prefetch_checkpoints:
        return "--weight-loader-prefetch-checkpoints"
    return None


def _after_weights_iterator(weights: Any, *arguments: Any, **options: Any) -> Any:
    return without_tables(weights)


def _after_queueing(_: None, scheduler: Any, request: Any, *more: Any, **options: Any) -> None:
    tables.advise(request.origin_input_ids)


def _before_output(*arguments: Any, **options: Any) -> None:
    """SGLang has waited for the steps whose tokens it is about to send."""
    tables.check()


_Hooks = dict[str, tuple[Any, Callable]]
# SGLang imports each target, and another model's may need packages that are not installed.
_MODEL_HOOKS: dict[str, _Hooks] = {
    "qwen4_exp": {
        "mem_cache.engram.embedding.HiCacheVocabParallelEmbedding": (
            HookType.REPLACE,
            QwenEmbedding,
        ),
        "models.qwen4_exp.Qwen4ExpPLELayer.__init__": (HookType.AFTER, _after_qwen_layer),
    },
    "deepseek_v41": {
        "layers.engram.EngramEmbedding": (HookType.REPLACE, DeepSeekEmbedding),
        "layers.engram.Engram.__init__": (HookType.AFTER, _after_deepseek_layer),
        "models.deepseek_v4.DeepseekV4Model._hoist_engram_kv": (
            HookType.AROUND,
            _before_deepseek_layers,
        ),
    },
    "hy_v4_flash": {
        "models.hunyuan_v4_flash.FlashEngram.__init__": (HookType.AFTER, _after_hy4_layer),
        "models.hunyuan_v4_flash.FlashEngramHasher.forward": (HookType.AFTER, _after_hy4_hash),
    },
}
_HOOKS: _Hooks = {
    "model_loader.loader.DefaultModelLoader._prepare_weights": (
        HookType.AFTER,
        _after_finding_weights,
    ),
    "model_loader.loader.DefaultModelLoader._get_weights_iterator": (
        HookType.AFTER,
        _after_weights_iterator,
    ),
    "managers.scheduler.Scheduler._add_request_to_queue": (HookType.AFTER, _after_queueing),
    "managers.scheduler_components.output_streamer.SchedulerOutputStreamer.stream_output": (
        HookType.BEFORE,
        _before_output,
    ),
}
