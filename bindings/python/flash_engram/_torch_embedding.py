"""A table as a frozen `nn.Embedding`, of which chosen rows can be trained."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from . import _torch_layer_ops as ops
from ._arguments import StrPath, dtype_name
from ._origin import Origin, local_path
from ._overlay import Overlay, Overlays
from ._table import Table
from ._torch_tensors import needs_operator, torch_device

_NO_ROW = -2


def whole(parameter: Tensor) -> Tensor:
    """Its values in float32 on the CPU. If FSDP2 has sharded it, all ranks must ask together."""
    gather = getattr(parameter, "full_tensor", None)
    return (parameter if gather is None else gather()).detach().to("cpu", torch.float32)


class Embedding(torch.nn.Module):
    """A `flash_engram.Table` in the place of an `nn.Embedding`. PyTorch never holds the rows."""

    __module__ = "flash_engram.torch"

    table: Table
    key: str
    """Names the table to `torch.ops.flash_engram.lookup`."""
    device: torch.device
    dtype: torch.dtype
    """With `device`, of the rows that it gives."""
    trained_ids: Tensor | None
    """The rows that are trained, in rising order."""
    trained_delta: torch.nn.Parameter | None
    """What is added to each of them."""

    def __init__(self, table: Table) -> None:
        if not isinstance(table, Table):
            raise TypeError(f"table: {type(table).__name__} is not a Table; see Embedding.load")
        if table.held_rows != table.rows:
            raise ValueError(
                f"table: it holds {table.held_rows} of {table.rows} rows, and would give zeros "
                "for the others"
            )
        super().__init__()
        self.num_embeddings, self.embedding_dim = table.rows, table.width
        self.device, self.dtype = torch_device(table), getattr(torch, table.dtype)
        self.register_buffer("trained_ids", None)
        self.register_parameter("trained_delta", None)
        self._origin: Origin | None = None
        self._hold(table)

    @classmethod
    def load(
        cls,
        path: StrPath,
        tensor: str | None = None,
        *,
        layer: int | None = None,
        device: Any = "cpu",
        dtype: Any = None,
        placement: str = "auto",
        overlay: Overlays = None,
        **options: Any,
    ) -> Self:
        """Takes what `Table.load` takes. `.to()` then loads the table again where it is wanted."""
        local = local_path(path, part="table", layer=layer, tensor=tensor)
        dtype = Table.load(local, tensor, layer=layer, dtype=dtype, placement="disk").dtype
        origin = Origin(local, layer, tensor, placement=placement, **options)
        module = cls(origin.load(device, overlay=overlay))
        module._origin, module.dtype = origin, getattr(torch, dtype_name(dtype))
        return module

    def _hold(self, table: Table) -> None:
        self.table, self.key = table, ops.register(table)
        self._home = torch_device(table)

    @property
    def weight(self) -> Tensor:
        """No rows, for a model that asks its embedding's weight for the device or the dtype."""
        return torch.empty((0, self.embedding_dim), device=self.device, dtype=self.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """What `.to()` calls. A table that cannot be loaded again stays, and its rows travel."""
        moved = fn(self.weight)
        elsewhere = moved.device not in (self.device, self._home)
        if self._origin is not None and elsewhere and moved.device.type in ("cpu", "cuda"):
            for table in self._origin.move(self.table, moved.device):
                self._hold(table)
        self.device, self.dtype = moved.device, moved.dtype
        return super()._apply(fn, recurse)

    def forward(self, input: Tensor) -> Tensor:
        ids = input.to(self._home)
        if needs_operator(ids):
            rows = ops.lookup(self.key, ids)
        else:
            rows = self.table.lookup(ids)
            # The next step would raise a GPU's fault too late: its NaN would be in the weights.
            learning = self.training and torch.is_grad_enabled()
            if learning and ids.is_cuda and not torch.cuda.is_current_stream_capturing():
                self.table.check()
        rows = rows.to(self.device)
        if self.trained_ids is not None and self.trained_delta is not None:
            wanted = input.to(self.device, torch.int64).contiguous()
            at = torch.searchsorted(self.trained_ids, wanted).clamp(max=len(self.trained_ids) - 1)
            delta = torch.nn.functional.embedding(at, self.trained_delta)
            rows = rows + torch.where((self.trained_ids[at] == wanted)[..., None], delta, 0)
        return rows.to(self.dtype)

    def train_rows(self, row_ids: Any) -> torch.nn.Parameter:
        """Makes these rows trainable, and gives the float32 parameter that is added to them.

        It is zero at first. Rows from earlier calls stay, with their values. If there are new ones
        the parameter is new too, so call this before making an optimizer.
        """
        ids = self._checked("row_ids", torch.as_tensor(row_ids).flatten()).to(self.device)
        old_ids, old = self.trained_ids, self.trained_delta
        ids = (ids if old_ids is None else torch.cat([old_ids, ids])).unique()
        if old_ids is not None and old is not None and len(ids) == len(old_ids):
            return old.requires_grad_()
        delta = self._resize(ids)
        if old_ids is not None and old is not None:
            delta.data[torch.searchsorted(ids, old_ids)] = old.detach().float()
        return delta

    def overlay(self) -> Overlay:
        """What training has added so far, as an overlay for the table. It is a copy."""
        if self.trained_ids is None or self.trained_delta is None:
            raise ValueError("overlay: no rows are trained; call train_rows first")
        return Overlay(self.trained_ids, whole(self.trained_delta), table=self.table)

    def _checked(self, name: str, ids: Tensor) -> Tensor:
        if not ids.numel():
            raise ValueError(f"{name}: there are none")
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name}: the type is {ids.dtype}, but must be int32 or int64")
        bad = ids[(ids < 0) | (ids >= self.num_embeddings)]
        if len(bad):
            raise ValueError(f"{name}: {int(bad[0])} is not from 0 to {self.num_embeddings - 1}")
        return ids.long()

    def _resize(self, ids: Tensor) -> torch.nn.Parameter:
        zeros = torch.zeros((len(ids), self.embedding_dim), dtype=torch.float32, device=self.device)
        self.trained_ids, self.trained_delta = ids, torch.nn.Parameter(zeros)
        return self.trained_delta

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Makes room for the trained rows of a state dict, whose two tensors may come apart."""
        ids, delta = (state_dict.get(prefix + name) for name in ("trained_ids", "trained_delta"))
        if ids is not None:
            self._checked(prefix + "trained_ids", ids)
            if ids.dim() != 1 or not (ids[1:] > ids[:-1]).all():
                raise ValueError(f"{prefix}trained_ids: the rows must rise, and none may repeat")
        given = delta if ids is None else ids
        if given is not None and (self.trained_ids is None or len(self.trained_ids) != len(given)):
            if delta is not None and delta.shape != (len(given), self.embedding_dim):
                raise ValueError(
                    f"{prefix}trained_delta: the shape is {tuple(delta.shape)}, but must be "
                    f"{(len(given), self.embedding_dim)}"
                )
            frozen = self.trained_delta is not None and not self.trained_delta.requires_grad
            room = self._resize(torch.full((len(given),), _NO_ROW, device=self.device))
            room.requires_grad_(not frozen)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def extra_repr(self) -> str:
        trained = "" if self.trained_ids is None else f", {len(self.trained_ids)} rows trained"
        return f"{self.table!r}{trained}"
