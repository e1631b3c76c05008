"""DeepSeek's tables. vLLM has no hook for them, so its model gets a subclass of its Engram module,
which keeps the projection and the gate."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.models.common.ops.sequence_parallel import sp_shard
from vllm.models.deepseek_v41.common.engram import Engram
from vllm.models.deepseek_v41.nvidia import model as deepseek

from ..tables import ServedTable, ServedTables
from .replaced import replaced
from .table import Lookup


class Embedding(Lookup):
    # The model reads these, to see that no rank needs another's ids or heads.
    tp_size = dp_size = 1


class ServedEngram(Engram):
    tables: ServedTables

    def _create_embedding(self, layout: Any, index: int) -> Embedding:
        shape = layout.num_embeddings[index], layout.head_dim
        served = self.tables.add(ServedTable(layout.layer_ids[index], *shape, torch.bfloat16))
        return Embedding(served, layout.n_hash_cols)

    def _init_staging(self, max_tokens: int, head_dim: int) -> None:
        self._prefetch_stream = None

    def prepare_embeddings(self, hash_ids: torch.Tensor) -> None:
        self.embed_tokens.start(hash_ids)

    def embed(self, hash_ids: torch.Tensor) -> torch.Tensor:
        rows = self.embed_tokens.finish()
        return sp_shard(rows) if self.use_sequence_parallel else rows


@contextmanager
def serving(tables: ServedTables) -> Iterator[None]:
    """A model that is made meanwhile takes its tables from `tables`."""
    with replaced(deepseek, "Engram", type("FlashEngram", (ServedEngram,), {"tables": tables})):
        yield


def complete(model: torch.nn.Module) -> int:
    """Gives the number of the model's tables, ours or not."""
    return sum(isinstance(module, Engram) for module in model.modules())
