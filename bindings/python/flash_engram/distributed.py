"""A layer whose table is divided among the ranks of a `torch.distributed` group."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ._arguments import StrPath, device_name
from ._arrays import HOST, Array, describe, empty
from ._batch import Batch
from ._errors import CheckpointError
from ._exchange import RowExchange, backends_of
from ._layer import Layer, Pending
from ._origin import sampled_rows

__all__ = ["DistributedLayer", "load"]

_ALIKE = ("family", "layer", "table_format", "table_rows", "table_bytes", "fingerprint")
_SAMPLE = "the digest of sampled rows"


def _collective(method: Callable[..., Any]) -> Callable[..., Any]:
    """Has a call join exactly one exchange, whatever it raises before it gets there."""

    @functools.wraps(method)
    def joined(self: "DistributedLayer", *arguments: Any, **options: Any) -> Any:
        if self._cuda_index != HOST and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "a distributed layer cannot be captured, as its messages vary in size; "
                "see shard=, lookup and rows= for an exchange of fixed size"
            )
        rounds = self._exchange.rounds
        try:
            if options.get("stream") is not None:
                raise ValueError("stream: a distributed layer runs on PyTorch's current stream")
            # An earlier fault must not be raised in the middle of the exchange.
            self.check()
            return method(self, *arguments, **options)
        except Exception:
            if self._exchange.rounds == rounds:
                self._exchange.fetch(self._new_ids(0))
            raise

    return joined


class DistributedLayer(Layer):
    """A `Layer` that holds one shard of the table and asks the other ranks for the rest.

    The call, `prefetch`, `lookup` and `gates` are collective: all ranks make them in the same
    order, each with its own batch, which may be empty. A rank whose arguments are refused still
    serves the others before it raises. All else concerns this rank alone.
    """

    __module__ = "flash_engram.distributed"

    def __init__(self, shard: Layer, exchange: RowExchange) -> None:
        super().__init__(shard._native, shard.embedding)
        self._exchange = exchange

    gates = _collective(Layer.gates)

    @_collective
    def __call__(self, input_ids: Array, hidden: Array, **options: Any) -> Array:
        return super().__call__(input_ids, hidden, **self._with_rows(input_ids, options))

    @_collective
    def prefetch(self, input_ids: Array, **options: Any) -> Pending:
        """Returns once the rows are on their way; the projection then runs in the background."""
        return super().prefetch(input_ids, **self._with_rows(input_ids, options))

    @_collective
    def lookup(
        self, row_ids: Array, *, out: Array | None = None, stream: int | None = None
    ) -> Array:
        """Rows of the whole table in the layer's dtype. The id -1 gives zeros."""
        ids = self._checked_ids(row_ids)
        stored = self._exchange.fetch(ids)
        if out is None:
            out = empty(row_ids, (*ids.shape, self.row_width), self.dtype)
        return self.dequantize(stored, ids, out=out)

    def _with_rows(self, input_ids: Array, options: dict[str, Any]) -> dict[str, Any]:
        if options.get("rows") is not None:
            self._exchange.fetch(self._new_ids(0))
            return options
        ids = self._new_ids(*describe("input_ids", input_ids).shape, self.heads)
        batch = {name: options[name] for name in Batch.__annotations__ if name in options}
        self.row_ids(input_ids, out=ids, **batch)
        self.check()  # for values that only a GPU sees; the exchange waits for it anyway
        return options | {"rows": self.dequantize(self._exchange.fetch(ids), ids)}

    def _new_ids(self, *shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.int64, device=self._exchange.home)

    def _checked_ids(self, row_ids: Array) -> torch.Tensor:
        dtype = describe("row_ids", row_ids).dtype
        if dtype not in ("int32", "int64"):
            raise TypeError(f"row_ids: the type is {dtype}, but must be int32 or int64")
        # A copy, because PyTorch takes neither read-only arrays nor negative strides.
        plain = row_ids.copy() if hasattr(row_ids, "copy") else row_ids
        ids = torch.as_tensor(plain).to(self._exchange.home, torch.int64)
        bad = ids[(ids < -1) | (ids >= self.table_rows)]
        if len(bad):
            raise ValueError(f"row_ids: {int(bad[0])} is not from -1 to {self.table_rows - 1}")
        return ids


def load(path: StrPath, group: Any = None, **options: Any) -> DistributedLayer:
    """Opens one shard of a checkpoint's table on each rank. All ranks call this together.

    Args:
        path: As for `Layer.load`. Each rank reads its own rows, and a few others to compare.
        group: The process group; by default all ranks.
        options: Those of `Layer.load`, but `shard`. `device` is by default PyTorch's current CUDA
            device in a group that has only NCCL, and else "cpu".
    """
    if not dist.is_initialized():
        raise ValueError("group: there is none yet; call torch.distributed.init_process_group")
    if dist.get_rank(group) < 0:
        raise ValueError("group: this process is not one of its ranks")
    reports: list[Any] = [None] * dist.get_world_size(group)
    try:
        shard = _load_shard(path, group, **options)
        report = {name: getattr(shard, name) for name in (*_ALIKE, "first_row", "table")}
        report[_SAMPLE] = sampled_rows(path, options.get("layer"))
    except Exception as error:
        dist.all_gather_object(reports, f"{type(error).__name__}: {error}", group)
        raise
    dist.all_gather_object(reports, report, group)
    _check_reports(reports)
    first_rows = [other["first_row"] for other in reports]
    on_disk = any(other["table"] == "disk" for other in reports)
    return DistributedLayer(shard, RowExchange(shard, group, first_rows, reads_can_fail=on_disk))


def _load_shard(path: StrPath, group: Any, **options: Any) -> Layer:
    if "shard" in options:
        raise TypeError("shard: the group decides it")
    device = device_name(options.pop("device", "cpu" if "cpu" in backends_of(group) else "cuda"))
    if device == "cuda" and torch.cuda.is_available():
        device = f"cuda:{torch.cuda.current_device()}"
    shard = (dist.get_rank(group), dist.get_world_size(group))
    return Layer.load(path, device=device, shard=shard, **options)


def _check_reports(reports: list[Any]) -> None:
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise CheckpointError(f"rank {rank} could not load its shard: {report}")
        for name in (*_ALIKE, _SAMPLE):
            if report[name] != reports[0][name]:
                raise CheckpointError(
                    f"the ranks opened different checkpoints: {name} is {reports[0][name]} "
                    f"on rank 0, but {report[name]} on rank {rank}"
                )
