"""What stands in for the tables in SGLang's models. No rank needs the rows of another."""

from typing import Any

import torch

from ..settings import NAME
from ..tables import ServedTable


class _Embedding(torch.nn.Module):
    # SGLang answers a request to update the weights with this.
    _derived_weight_cache_error = (
        f"{NAME}: weights cannot be updated, since the table would stay the old one"
    )

    def __init__(self, served: ServedTable) -> None:
        super().__init__()
        self.served = served


class QwenEmbedding(_Embedding):
    """In place of HiCacheVocabParallelEmbedding, SGLang's adapter for a storage backend. The
    backend's own interface would not do: it is handed a table that SGLang has loaded already.

    SGLang prefetches by calling `gather` on a stream of its own. The `weight_scale` that it adds
    stays 1, since the rows are dequantized.
    """

    def __init__(self, rows: int, width: int, *, output_dtype: Any, **options: Any) -> None:
        # The enclosing layer completes it, with its number and the rows without padding.
        super().__init__(ServedTable(-1, rows, width, output_dtype))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.gather(ids)

    def gather(self, ids: torch.Tensor, out: torch.Tensor | None = None) -> torch.Tensor:
        return self.served.table.lookup(ids, out=out)

    def allocate_output(self, shape: tuple[int, ...], device: Any) -> torch.Tensor:
        with torch.inference_mode(False):  # it is kept, and also written outside that mode
            return torch.empty(shape, dtype=self.served.dtype, device=device)

    def reduce(self, rows: torch.Tensor) -> torch.Tensor:
        return rows


class _PrefetchedEmbedding(_Embedding):
    _prefetched: Any = None

    def prefetch(self, ids: torch.Tensor) -> None:
        self._prefetched = ids, self.served.table.prefetch(ids.contiguous())

    def forward(self, ids: torch.Tensor, *batch: Any, **options: Any) -> torch.Tensor:
        prefetched, self._prefetched = self._prefetched, None
        # The model may have dropped tokens since the prefetch.
        if prefetched is not None and prefetched[0].is_set_to(ids):
            return self.served.table.wait(prefetched[1])
        return self.served.table.lookup(ids.contiguous())


class Hy4Embedding(_PrefetchedEmbedding):
    """In place of FlashEngramEmbedding. A rank reads only the heads that it projects."""

    def __init__(self, own: Any, layer: int) -> None:
        # SGLang normalizes a row before it rounds it.
        super().__init__(ServedTable(layer, own.num_embeddings, own.dim, torch.float32))
        self.head_start, self.head_end = own.head_start, own.head_end
        self.weight = torch.empty(0)  # without rows here, SGLang asks `forward` for them

    def prefetch(self, ids: torch.Tensor) -> None:
        super().prefetch(ids[:, self.head_start : self.head_end])

    def forward(self, ids: torch.Tensor, *batch: Any, **options: Any) -> torch.Tensor:
        return super().forward(ids[:, self.head_start : self.head_end])


class DeepSeekEmbedding(_PrefetchedEmbedding):
    """In place of EngramEmbedding, which takes an EngramTableBackend only on Ascend."""

    # What SGLang asks before it stages rows itself.
    staged_by_scheduler = shared_host_table_without_ats = False

    def __init__(self, rows: int, width: int, layer_id: int, **options: Any) -> None:
        super().__init__(ServedTable(layer_id, rows, width, torch.bfloat16))

    def new_rows(self, ids: torch.Tensor) -> torch.Tensor:
        return ids.new_empty((*ids.shape, self.served.width), dtype=self.served.dtype)

    def finish_load(self, label: str) -> None:
        """The table was opened before the weights were read."""
