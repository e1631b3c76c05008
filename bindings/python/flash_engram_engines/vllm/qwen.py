"""Qwen's table, through vLLM's registry of pluggable layers."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.models.qwen4_exp.common.ngram_embedding import (
    Qwen4ExpPLEDeviceEmbedding,
    Qwen4ExpPLEUnquantizedEmbeddingMethod,
)
from vllm.models.qwen4_exp.nvidia.ngram_embedding import Qwen4ExpNGramEmbedding

from ..settings import refusal
from ..tables import ServedTable, ServedTables
from .table import Lookup


class Embedding(Qwen4ExpPLEDeviceEmbedding):
    """To vLLM, an unquantized table that holds no rows and so expects no scale."""

    supports_prefetch = True
    tables: ServedTables

    def __init__(self, rows: int, width: int, **options: Any) -> None:
        options["embedding_method"] = Qwen4ExpPLEUnquantizedEmbeddingMethod()
        super().__init__(rows, width, **options)
        layer = int(re.findall(r"layers\.(\d+)\.", options["prefix"])[-1])
        unpadded = rows - options["padding_size"] + 1  # at least
        served = self.tables.add(ServedTable(layer, unpadded, width, options["params_dtype"]))
        self.lookup = Lookup(served, options["num_ngram_heads"])

    def allocate_embedding_weight(self, rows: int, width: int, dtype: Any) -> torch.Tensor:
        return torch.empty(0, width, dtype=dtype)

    def start_prefetch(self, ngram_ids: torch.Tensor) -> None:
        self.lookup.start(ngram_ids)

    def finalize_prefetch(self, total_tokens: int) -> torch.Tensor:
        return self.lookup.finish().flatten(-2)


@contextmanager
def serving(tables: ServedTables) -> Iterator[None]:
    """A model that is made meanwhile takes its tables from `tables`."""
    name = Qwen4ExpPLEDeviceEmbedding.__name__
    if name in op_registry_oot:
        raise refusal(f"another plug-in has replaced {name}, by {op_registry_oot[name]}")
    PluggableLayer.register_oot(type("FlashEngram", (Embedding,), {"tables": tables}), name=name)
    try:
        yield
    finally:
        del op_registry_oot[name]


def complete(model: torch.nn.Module) -> int:
    """Gives the number of the model's tables, ours or not."""
    owners = [module for module in model.modules() if isinstance(module, Qwen4ExpNGramEmbedding)]
    for owner in owners:
        # Under sequence parallelism it would add up the ranks' rows, of which each has all.
        owner.use_reduce_scatter = False
    return len(owners)
