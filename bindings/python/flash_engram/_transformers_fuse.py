"""Makes our fused layer from the weights that transformers' own has now.

The fused kernels read their own copy of the weights. An optimizer, or the merge of an adapter, can
change a parameter and leave no trace that a guard could see. So a model either runs transformers'
layer, or has given up that layer and its parameters for ours.
"""

import functools
import importlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._layer import Layer
from ._origin import ON_DISK
from ._overlay import Overlay
from ._table import Table
from ._torch_layer import with_own_rows
from ._transformers_layer import DecoderEngram
from ._transformers_table import TABLE, Folder, NgramTable, config_of, decoders, hash_of, table_of

_OF_PEFT = ("base_layer", "modules_to_save")


def _weights_of(ple: Any) -> dict[str, Tensor]:
    weights = ple.state_dict()
    if any(weight.is_meta for weight in weights.values()):
        offloading = importlib.import_module("accelerate.utils.modeling")
        weights = offloading.get_state_dict_offloaded_model(ple)
    return {name: weight.to("cpu", copy=True) for name, weight in weights.items()}


def _open(
    config: Mapping[str, Any], layer: int, weights: Mapping[str, Tensor], **options: Any
) -> Layer:
    """Goes through the library's loader, which refuses any tensor that it does not apply."""
    folder = Folder(config)
    try:
        return Layer.load(folder.write(layer, weights), layer, **options)
    finally:
        folder.remove()


def _with_trained_rows(embedding: NgramTable) -> tuple[Overlay, ...]:
    """The overlays under which the table alone gives what `embedding` does."""
    if embedding.trained_ids is None:
        return embedding.table.overlays
    trained = embedding.overlay()
    trained._is_trained = True
    return *embedding.table.overlays, trained


def _fused_copy(
    ple: Any, weights: Mapping[str, Tensor], table: Table, **options: Any
) -> DecoderEngram:
    for name, module in ple.named_modules(prefix="ple"):
        if any(mark in module._modules for mark in _OF_PEFT):
            raise ValueError(f"{name}: it has an adapter; call merge_and_unload() before fusing")
    embedding = table_of(ple)
    # The layer keeps the settings that it was built with, whatever the config has become.
    config = config_of(embedding.config)
    config.get("text_config", config).update(
        eos_token_id=hash_of(ple).eos_token_id, rms_norm_eps=ple.norm_key.eps
    )
    dense = {name: weight for name, weight in weights.items() if not name.startswith(TABLE)}
    dtype = options.pop("dtype", None) or ple.norm_key.weight.dtype
    options["threads"] = embedding.origin.options.get("threads")
    opener = functools.partial(_open, config, embedding.layer, dense, **options)
    module = DecoderEngram(with_own_rows(opener(device=table.device, dtype=dtype, table=table)))
    module._origin, module._open = embedding.origin, opener
    return module


def _with_memory(decoder: Any, forward: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
    # Not a hook: those that record the hidden states must see the decoder layer's own input.
    return forward(decoder.engram.add_memory(hidden, kwargs), *args, **kwargs)


def fuse(model: torch.nn.Module, **options: Any) -> None:
    found = decoders(model)
    if not found:
        raise TypeError("model: it is not from flash_engram.transformers.from_pretrained")
    made = []
    for decoder in (decoder for decoder in found if decoder.ple is not None):
        embedding = table_of(decoder.ple)
        table, overlays = embedding.table, _with_trained_rows(embedding)
        if overlays != table.overlays and embedding.origin.is_shared():
            table = embedding.origin.load(table.device, overlay=overlays)
        layer = _fused_copy(decoder.ple, _weights_of(decoder.ple), table, **options)
        made.append((decoder, embedding, layer, table, overlays))
    # All that can be refused has been, so a refusal leaves the model as it was.
    for decoder, embedding, layer, table, overlays in made:
        if overlays != table.overlays:
            table.set_overlay(overlays)
            embedding.trained_ids = embedding.trained_delta = None
        decoder.ple, decoder.engram = None, layer
        # accelerate's hooks call the first, and put it back when they are removed.
        name = "_old_forward" if hasattr(decoder, "_old_forward") else "forward"
        setattr(decoder, name, functools.partial(_with_memory, decoder, getattr(decoder, name)))


class CurrentEngram:
    """The `engram` of a decoder layer that is not fused: an `EngramLayer` for looking into it.

    The model never calls it. Each use compares all the weights, and follows them.
    """

    def __init__(self, decoder: torch.nn.Module) -> None:
        self._siblings = decoder._modules
        self._made: tuple[DecoderEngram, object, dict[str, Tensor]] | None = None

    def _current(self) -> DecoderEngram:
        ple = self._siblings["ple"]
        embedding, weights = table_of(ple), _weights_of(ple)
        table = embedding.table
        rows = table, table.overlays
        if self._made is None or self._made[1] != rows or not _same(self._made[2], weights):
            if embedding.trained_ids is not None:  # the model would add them twice to its own
                overlays = _with_trained_rows(embedding)
                table = embedding.origin.load(table.device, overlay=overlays, **ON_DISK)
            self._made = _fused_copy(ple, weights, table), rows, weights
        return self._made[0]

    def __call__(self, *arguments: Any, **options: Any) -> Tensor:
        return self._current()(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._current(), name)


def _same(these: Mapping[str, Tensor], those: Mapping[str, Tensor]) -> bool:
    def bits(tensor: Tensor) -> Tensor:
        return tensor.flatten().view(torch.uint8)

    return these.keys() == those.keys() and all(
        these[name].dtype == other.dtype and bits(these[name]).equal(bits(other))
        for name, other in those.items()
    )
