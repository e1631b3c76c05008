"""Tells whether two loads read the same table: on two ranks, or before and after a move."""

import copy
import gc
import hashlib
import os
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ._arguments import StrPath
from ._errors import CheckpointError
from ._hub import locate
from ._table import Table

ON_DISK = {"placement": "disk", "shared_table": None}

_SAMPLED_ROWS = 512
_WEIGHTS = (".safetensors", ".gguf", ".onnx", ".data", ".onnx_data", "ngram_table.bin")


def sampled_rows(path: StrPath, layer: int | None, tensor: str | None = None) -> str:
    """A digest of a table's shape, and of rows from all over it. It reads no others."""
    table = Table.load(
        path, tensor, layer=layer, dtype="float32", placement="disk", cache_bytes=0, threads=1
    )
    rows = table.lookup(np.linspace(0, table.rows - 1, _SAMPLED_ROWS, dtype=np.int64))
    return hashlib.sha256(f"{table.rows} {table.format}".encode() + rows.tobytes()).hexdigest()[:16]


def local_path(path: StrPath, **what: Any) -> Path:
    """Where a checkpoint is after any download, whatever the working folder and the Hub become."""
    return Path(os.fsdecode(locate("path", path, **what).path)).absolute()


def stamp(file: Path) -> tuple[int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns


def _weight_files(path: Path) -> list[Path]:
    """All that a checkpoint's path may stand for."""
    if path.suffix in (".safetensors", ".gguf") and "-of-" not in path.name:
        return [path]
    folder = path if path.is_dir() else path.parent
    beside = [*folder.glob("*"), *folder.glob("engram/*")]  # oMLX's tables are in that
    return [file for file in beside if file.name.endswith(_WEIGHTS) and file.is_file()]


class Origin:
    """Where a module's table came from, and how it was loaded.

    Make it before the first load. The files' sizes and times then show an edit of a few rows,
    which a sample would miss, and the sample shows a new file that hides them.
    """

    def __init__(
        self,
        path: Path,
        layer: int | None,
        tensor: str | None = None,
        files: Sequence[Path] = (),
        **options: Any,
    ) -> None:
        self.path, self.layer, self.tensor = path, layer, tensor
        self.options = options
        """Of `Table.load`, but for the overlays, which may change."""
        self._stamps = {file: stamp(file) for file in files or _weight_files(path)}
        self._sample = sampled_rows(path, layer, tensor)
        self._tables: weakref.WeakValueDictionary[str, Table] = weakref.WeakValueDictionary()
        self._copies = weakref.WeakSet([self])

    def load(self, device: Any, **changes: Any) -> Table:
        """The table in float32, from which every other dtype is one rounding away."""
        options = self.options | changes
        table = Table.load(
            self.path, self.tensor, layer=self.layer, device=device, dtype="float32", **options
        )
        self.expect_unchanged()
        return table

    def move(self, old: Table, device: Any) -> Iterator[Table]:
        """Tables for a module to hold in turn, of which the last is `old` on `device`.

        RAM may not hold the table twice. So once the move is known to be possible, one on the disk
        takes the old one's place. A module whose move is interrupted goes on with that.
        """
        home, placement, overlays = old.device, old.placement, old.overlays
        del old
        table = self._tables.get(str(device))  # a copy of the module may have moved there
        if table is None or table.overlays != overlays:
            if placement == "host" and self.options["placement"] in ("auto", "host"):
                self.load(device, overlay=overlays, **ON_DISK)
                yield self.load(home, overlay=overlays, **ON_DISK)
            table = self._tables[str(device)] = self.load(device, overlay=overlays)
        yield table

    def is_shared(self) -> bool:
        """Whether a copy of the module lives, which may hold the same table."""
        if len(self._copies) > 1:
            gc.collect()
        return len(self._copies) > 1

    def expect_unchanged(self) -> None:
        for file, before in self._stamps.items():
            if stamp(file) != before:
                raise self.changed(f"{file.name} has another size or modification time")
        if self._sample != sampled_rows(self.path, self.layer, self.tensor):
            raise self.changed("its table has other rows")

    def changed(self, how: str) -> CheckpointError:
        return CheckpointError(f"{self.path} has changed since it was loaded: {how}")

    def __deepcopy__(self, memo: object) -> "Origin":
        twin = copy.copy(self)
        self._copies.add(twin)
        return twin
