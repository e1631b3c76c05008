"""Finds the rows that texts read, makes them trainable, and gives them as an overlay."""

import importlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._overlay import Overlay
from ._torch_embedding import whole
from ._transformers_table import NgramTable, Rows, hash_of, table_of, unfused_layers, union

_TOKENS_AT_ONCE = 1 << 16
_logger = logging.getLogger("flash_engram")


class _RowIds(torch.nn.Module):
    """Stands where the table is, and gives each id as its row."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.weight = torch.empty(0, device=device)

    def forward(self, ids: Tensor) -> Tensor:
        return ids[..., None]


def _batches(input_ids: Any, mask: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Rectangles of ids, each with the tokens in it that count."""
    if isinstance(input_ids, list | tuple) and input_ids and hasattr(input_ids[0], "__len__"):
        if mask is not None and len(mask) != len(input_ids):
            raise ValueError(f"attention_mask: it has {len(mask)} sequences of {len(input_ids)}")
        for number, sequence in enumerate(input_ids):
            yield from _batches(sequence, None if mask is None else mask[number])
        return
    ids = torch.as_tensor(input_ids)
    if not ids.numel():
        return
    if ids.dim() not in (1, 2) or ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"input_ids: {ids.dtype} of shape {tuple(ids.shape)} is no batch of tokens")
    kept = torch.ones_like(ids) if mask is None else torch.as_tensor(mask, device=ids.device)
    if kept.shape != ids.shape:
        raise ValueError(
            f"attention_mask: the shape is {tuple(kept.shape)}, but must be {tuple(ids.shape)}"
        )
    sequences = max(_TOKENS_AT_ONCE // ids.shape[-1], 1)
    yield from zip(*(torch.atleast_2d(x).split(sequences) for x in (ids, kept != 0)), strict=True)


def _rows_read(ple: Any, batches: list[tuple[Tensor, Tensor]]) -> Tensor:
    """By the model's own hash, which has every override of the config."""
    hasher, vocabulary = hash_of(ple), table_of(ple).config.get_text_config().vocab_size
    device, table, found = hasher.layer_multipliers.device, hasher.ngram_embedding, []
    hasher.ngram_embedding = _RowIds(device)
    try:
        for ids, kept in batches:
            bad = ids[kept & ((ids < 0) | (ids >= vocabulary))]
            if len(bad):
                raise ValueError(f"input_ids: {int(bad[0])} is not from 0 to {vocabulary - 1}")
            rows = hasher(torch.where(kept, ids, hasher.eos_token_id).to(device), None)
            found.append(rows[kept.to(rows.device)].unique())
    finally:
        hasher.ngram_embedding = table
    return torch.cat(found)


def _adapters_table(model: Any, ple: Any) -> NgramTable:
    """peft saves only adapters, so the rows of a model that has one become a part of it."""
    configs = getattr(model, "peft_config", None)
    if not configs:
        return table_of(ple)
    wrapper = importlib.import_module("peft.utils").ModulesToSaveWrapper
    names = [n for n, config in configs.items() if len(configs) == 1 or not config.inference_mode]
    if len(names) != 1:
        raise ValueError(f"model: just one of its adapters {list(configs)} must be trainable")
    name, hasher = names[0], hash_of(ple)
    for module in ple, ple.ple_embedding, hasher.ngram_embedding:
        if isinstance(module, wrapper) and name in module.modules_to_save:
            return table_of(ple)
    if isinstance(hasher.ngram_embedding, wrapper):
        hasher.ngram_embedding.update(name)
    else:
        hasher.ngram_embedding = wrapper(hasher.ngram_embedding, name)
    hasher.ngram_embedding.set_adapter(name)
    configs[name].modules_to_save = [*{*(configs[name].modules_to_save or ()), "ngram_embedding"}]
    return table_of(ple)


def train_rows(model: torch.nn.Module, input_ids: Any, attention_mask: Any) -> int:
    layers, batches = unfused_layers(model, "train_rows"), list(_batches(input_ids, attention_mask))
    if not any(kept.any() for _, kept in batches):
        raise ValueError("input_ids: there is no token")
    rows = [_rows_read(ple, batches) for ple in layers]
    return sum(
        len(_adapters_table(model, ple).train_rows(ids))
        for ple, ids in zip(layers, rows, strict=True)
    )


def _overlay_of(table: NgramTable) -> Overlay | None:
    """Additions would count twice beside the checkpoint's own rows or an earlier overlay. So with
    those it replaces rows, which gives the same with them and without."""
    earlier = union(table.overlaid_ids(), *table.kept_ids.values())
    ids, delta = table.trained_ids, table.trained_delta
    if not len(earlier):
        return None if ids is None else table.overlay()
    trained = None if ids is None or delta is None else Rows(ids.cpu(), whole(delta))
    return Overlay(*table.values(union(earlier, ids), trained), "replace", table=table.table)


def overlay_of(model: torch.nn.Module) -> Overlay:
    tables = [table_of(ple) for ple in unfused_layers(model, "save_overlay")]
    parts = [part for part in map(_overlay_of, tables) if part is not None]
    if not parts:
        raise ValueError("model: no rows are trained; call train_rows first")
    others = [
        name
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and not name.endswith(".trained_delta")
    ]
    if others:
        _logger.warning(
            "An overlay holds only rows, but %d more parameters are trainable, such as %s; if "
            "they were trained, call save_pretrained",
            len(others),
            others[0],
        )
    return Overlay.join(parts)
