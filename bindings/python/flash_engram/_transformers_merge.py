"""Writes changed rows into the copy of a table, in the format that it has."""

import re
from collections.abc import Iterator
from pathlib import Path

import safetensors
import torch
from torch import Tensor

from ._safetensors import File, Stored
from ._table import Table
from ._transformers_table import TABLE, NgramTable, Rows, names_in_layer

_CODES = re.compile(re.escape(TABLE) + r"(?:\D*(\d+)\.)?weight")
_TYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "fp8": torch.float8_e4m3fn,
}


def holds_any(file: File, files: list[File], layer: int, ids: Tensor) -> bool:
    """Whether one of a table's `files` has any of these rows."""
    return any(
        path == file.path and ((ids >= first) & (ids < first + shard.shape[0])).any()
        for path, shard, first in _shards(files, layer)
    )


def expect_mergeable(table: NgramTable) -> None:
    if table.table.format not in _TYPES:
        raise ValueError(
            f"merge_rows: the table is {table.table.format}, but must be one of "
            f"{', '.join(_TYPES)}; save an overlay, and merge it with flash_engram.convert"
        )


def _shards(files: list[File], layer: int) -> Iterator[tuple[Path, Stored, int]]:
    """Each with its first row."""
    found = {
        int(match[1] or 0): (file.path, file.tensors[prefix + rest])
        for file in files
        for prefix, rest in names_in_layer(file.tensors, layer)
        if (match := _CODES.fullmatch(rest))
    }
    first = 0
    for number in sorted(found):
        path, shard = found[number]
        yield path, shard, first
        first += shard.shape[0]


def _fp8_scale(files: list[File], layer: int) -> Tensor:
    """The library opens a table as "fp8" only if all its shards have one scale."""
    path, name = next(
        (file.path, prefix + rest)
        for file in files
        for prefix, rest in names_in_layer(file.tensors, layer)
        if rest.startswith(TABLE) and re.search(r"\.(weight_)?scale(s|_inv)?$", rest)
    )
    with safetensors.safe_open(path, "pt", backend="pread") as opened:
        return opened.get_tensor(name).float().reshape(())


def merge(index: Path, files: list[File], layer: int, rows: Rows) -> tuple[float, float]:
    """Gives the squared norms of the rounding error and of the change, as the library reads them.

    `files` hold the table that `index` names, and must not be links to another checkpoint's.
    """

    def stored() -> Table:
        return Table.load(index, layer=layer, dtype="float32", placement="disk", cache_bytes=0)

    table = stored()
    change = rows.values - table.lookup(rows.ids)
    kind = _TYPES[table.format]
    codes = rows.values / _fp8_scale(files, layer) if table.format == "fp8" else rows.values
    codes = codes.clamp(torch.finfo(kind).min, torch.finfo(kind).max).to(kind)
    data = codes.view(torch.uint8).numpy()
    for path, shard, first in _shards(files, layer):
        inside = ((rows.ids >= first) & (rows.ids < first + shard.shape[0])).nonzero()[:, 0]
        if len(inside):
            with open(path, "r+b", buffering=0) as file:
                for at, row in zip(inside.tolist(), rows.ids[inside].tolist(), strict=True):
                    file.seek(shard.start + (row - first) * table.row_bytes)
                    file.write(data[at])
    error = stored().lookup(rows.ids) - rows.values
    return float(error.double().square().sum()), float(change.double().square().sum())
