"""Brings stored rows from the ranks that hold them."""

from typing import Any

import torch
import torch.distributed as dist

from ._errors import CheckpointError
from ._layer import Layer
from ._torch_tensors import torch_device


def backends_of(group: Any) -> dict[str, str]:
    """The group's backend for each type of device, as in {"cpu": "gloo", "cuda": "nccl"}."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))


class RowExchange:
    """Three all-to-alls: how many rows each rank wants of each other, their ids, and the rows."""

    def __init__(
        self, shard: Layer, group: Any, first_rows: list[int], *, reads_can_fail: bool
    ) -> None:
        self._shard = shard
        self._group = group
        self._reads_can_fail = reads_can_fail
        self.rounds = 0
        """How many fetches this rank has joined."""
        self.home = torch_device(shard)
        """Where the layer's arrays live."""
        backends = backends_of(group)
        if self.home.type == "cuda" and backends.get("cuda", "gloo") != "gloo":
            self._wire = self.home
        else:
            self._wire = torch.device("cpu" if "cpu" in backends else "cuda")
        self._bounds = torch.tensor([*first_rows, shard.table_rows], device=self.home)

    def fetch(self, ids: torch.Tensor) -> torch.Tensor:
        """The ids' shape plus (row_bytes). Each distinct row travels once; -1 gives zeros."""
        self.rounds += 1
        # Sorted ids are grouped by their rank already, with any -1 before the first rank's.
        distinct, positions = torch.unique(ids, return_inverse=True)
        cuts = torch.searchsorted(distinct, self._bounds).to(self._wire)
        counts = torch.empty((2, len(cuts) - 1), dtype=torch.int64, device=self._wire)
        torch.diff(cuts, out=counts[0])
        dist.all_to_all_single(counts[1], counts[0], group=self._group)
        asked, owed = counts.tolist()
        absent = len(distinct) - sum(asked)

        theirs = torch.empty(sum(owed), dtype=torch.int64, device=self._wire)
        dist.all_to_all_single(theirs, distinct[absent:].to(self._wire), owed, asked, self._group)
        served = self._serve(theirs.to(self.home)).to(self._wire)
        rows = served.new_empty((len(distinct), self._shard.row_bytes))
        rows[:absent] = 0
        dist.all_to_all_single(rows[absent:], served, asked, owed, self._group)
        rows, positions = rows.to(self.home), positions.flatten()
        if rows.is_cuda:
            stored = rows.index_select(0, positions)
        else:  # that starts OpenMP even for a short prompt, and so hangs in a rank that was forked
            stored = torch.from_numpy(rows.numpy().take(positions.numpy(), 0))
        return stored.view(*ids.shape, self._shard.row_bytes)

    def _serve(self, ids: torch.Tensor) -> torch.Tensor:
        if not self._reads_can_fail:
            return self._shard.lookup_stored(ids)
        try:
            # Ids on the host make the call wait for its reads, and so raise their error.
            rows = self._shard.lookup_stored(ids.cpu())
        except CheckpointError:
            self._failed_rank(dist.get_rank(self._group))
            raise
        if (rank := self._failed_rank(-1)) >= 0:
            raise CheckpointError(f"rank {rank} could not read its rows from the checkpoint")
        return rows

    def _failed_rank(self, own: int) -> int:
        rank = torch.tensor(own, device=self._wire)
        dist.all_reduce(rank, dist.ReduceOp.MAX, self._group)
        return int(rank)
