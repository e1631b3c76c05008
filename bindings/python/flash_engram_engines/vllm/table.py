"""A table inside a vLLM model."""

from typing import Any

import torch
from vllm.compilation.breakable_cudagraph import (
    BreakableCUDAGraphCapture,
    eager_break_during_capture,
)
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from ..settings import refusal
from ..tables import ServedTable


class Lookup(torch.nn.Module, WeightReloadValidator):
    """Gives every rank all rows of its tokens, in two halves with earlier layers between them.

    A full CUDA graph captures the first half as a branch. A piecewise one runs both halves eagerly,
    since a branch would have to end with its piece, at the next attention.
    """

    def __init__(self, served: ServedTable, heads: int) -> None:
        super().__init__()
        self.served, self.heads = served, heads
        self._rows: Any = None
        self._pending: Any = None

    def reserve(self, max_tokens: int, device: Any) -> None:
        """One scratch for every captured size, in memory that vLLM accounts for."""
        table, rows = self.served.table, max_tokens * self.heads
        scratch = torch.empty(table.workspace_bytes(rows), dtype=torch.uint8, device=device)
        table.reserve(rows, buffer=scratch)

    def start(self, row_ids: torch.Tensor) -> None:
        """`row_ids` is (tokens, heads)."""
        # Allocated outside the eager part, so that each replay finds it at the same address.
        self._rows = row_ids.new_empty((*row_ids.shape, self.served.width), dtype=self.served.dtype)
        self._prefetch(row_ids.contiguous(), self._rows)

    def finish(self) -> torch.Tensor:
        """(tokens, heads, width)."""
        self._wait()
        rows, self._rows = self._rows, None
        table = self.served.table
        return rows if table.held_rows == table.rows else tensor_model_parallel_all_reduce(rows)

    @eager_break_during_capture
    def _prefetch(self, row_ids: torch.Tensor, rows: torch.Tensor) -> None:
        if BreakableCUDAGraphCapture.is_active() and not torch.cuda.is_current_stream_capturing():
            # The piece that computes the ids is captured, but has not run.
            row_ids = torch.full_like(row_ids, -1)
        self._pending = self.served.table.prefetch(row_ids, out=rows)

    @eager_break_during_capture
    def _wait(self) -> None:
        pending, self._pending = self._pending, None
        self.served.table.wait(pending)

    def validate_weight_reload(self) -> None:
        raise refusal("weights cannot be reloaded, since the table would stay the old one")
