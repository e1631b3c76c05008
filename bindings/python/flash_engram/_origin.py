"""Tells whether two loads read the same table: on two ranks, or before and after a move."""

import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from ._arguments import StrPath
from ._errors import CheckpointError
from ._hub import locate
from ._table import Table

_SAMPLED_ROWS = 512
_WEIGHTS = (".safetensors", ".gguf", ".onnx", ".data", ".onnx_data")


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


class Origin:
    """The files of a checkpoint as they were before it was loaded.

    Their sizes and times show an edit of a few rows, which a sample would miss. The sample shows
    a new file that hides them.
    """

    def __init__(self, path: Path, layer: int | None, tensor: str | None = None) -> None:
        self.path = path
        self._table = layer, tensor
        if path.suffix in (".safetensors", ".gguf") and "-of-" not in path.name:
            files = [path]
        else:
            files = list((path if path.is_dir() else path.parent).glob("*"))
        self._stamps = {f: stamp(f) for f in files if f.suffix in _WEIGHTS and f.is_file()}
        self._sample: str | None = None

    def note_table(self) -> None:
        self._sample = sampled_rows(self.path, *self._table)

    def expect_unchanged(self) -> None:
        for file, before in self._stamps.items():
            if stamp(file) != before:
                raise self.changed(f"{file.name} has another size or modification time")
        if self._sample is not None and self._sample != sampled_rows(self.path, *self._table):
            raise self.changed("its table has other rows")

    def changed(self, how: str) -> CheckpointError:
        return CheckpointError(f"{self.path} has changed since it was loaded: {how}")
