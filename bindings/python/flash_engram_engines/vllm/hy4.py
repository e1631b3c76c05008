"""Hy4-flash's tables. Its model gets a subclass of vLLM's Engram module, which keeps the norms, the
gate, and the projection with its split of the heads among the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from vllm.models.hy_v4_flash.common import engram
from vllm.models.hy_v4_flash.common import model as hy4
from vllm.models.hy_v4_flash.common.engram_ops import lookup_norm

from ..tables import ServedTable, ServedTables
from .replaced import replaced
from .table import Lookup

# vLLM takes its prefetching path if it has a stream for that. The table brings its own.
_OUR_STREAM: Any = object()


class Heads(engram.FlashEmbedding):
    """Which heads this rank projects. It holds no rows, also with dummy weights."""

    def __init__(self, sizes: list[int], width: int, *storage: Any) -> None:
        super().__init__(sizes, width, None, False)
        del self.embedding


class ServedEngram(engram.FlashEngram):
    tables: ServedTables

    def __init__(self, config: Any, layout: Any, number: int, prefix: str, **stream: Any) -> None:
        super().__init__(config, layout, number, prefix)
        heads, own = self.multi_head_embedding, slice(None)
        # vLLM normalizes a row before it rounds it.
        served = ServedTable(number - 1, heads.num_embeddings, heads.dim, torch.float32)
        self._fetched = slice(heads.head_start, heads.head_end)
        if self.tables.settings.table == "device":  # the ranks add up their parts of the same rows
            self._fetched, own = own, self._fetched
        self._own, self._dtype = own, self.proj_weight.dtype
        self.lookup = Lookup(self.tables.add(served), len(range(heads.n_hash_cols)[self._fetched]))
        self._prefetch_stream = _OUR_STREAM

    def prepare_lookup(self, hashes: torch.Tensor, dtype: torch.dtype) -> None:
        self._prefetched_tokens, self._dtype = len(hashes), dtype
        self.lookup.start(hashes[:, self._fetched])

    def _wait_for_lookup(self, num_tokens: int) -> torch.Tensor:
        rows = self.lookup.finish()
        table = rows.flatten(0, 1)
        places = torch.arange(len(table), device=rows.device).view(rows.shape[:2])[:, self._own]
        return lookup_norm(table, None, places, 0, len(table), self.lookup_norm_weight, self._dtype)


def _start_lookups(model: Any, hashes: torch.Tensor, dtype: torch.dtype) -> None:
    for number, row_ids in zip(model.config.engram_layer_ids, hashes, strict=True):
        if number in model.local_engram_layer_ids:
            model.layers[number - 1].engram_layer.prepare_lookup(row_ids, dtype)


@contextmanager
def serving(tables: ServedTables) -> Iterator[None]:
    """A model that is made meanwhile takes its tables from `tables`."""
    verify = hy4.HYV4FlashModelMixin.verify_loaded_parts

    def verify_all_but_tables(model: Any) -> None:
        for layer in tables:
            name = f"layers.{layer}.engram_layer.multi_head_embedding.embedding.weight"
            model.loaded_parts[name] = {None}  # as a whole
        verify(model)

    with (
        replaced(engram, "FlashEmbedding", Heads),
        replaced(hy4, "FlashEngram", type("FlashEngram", (ServedEngram,), {"tables": tables})),
        replaced(hy4.HYV4FlashModelMixin, "verify_loaded_parts", verify_all_but_tables),
    ):
        yield


def complete(model: torch.nn.Module) -> int:
    """Gives the number of the model's tables, ours or not."""
    for module in model.modules():
        if isinstance(module, hy4.HYV4FlashModelMixin):
            module.engram_prefetch_stream = _OUR_STREAM
            module.prepare_engram_lookups = MethodType(_start_lookups, module)
    return sum(isinstance(module, engram.FlashEngram) for module in model.modules())
