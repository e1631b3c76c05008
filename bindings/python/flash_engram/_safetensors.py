"""Tensors of safetensors files as ranges of bytes, which are copied and never held."""

import errno
import json
import math
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from ._errors import CheckpointError
from ._origin import stamp

_CHUNK = 16 << 20
_LENGTH_BYTES = 8


class Stored(NamedTuple):
    """One tensor. `start` counts from the beginning of its file."""

    dtype: str
    shape: list[int]
    start: int
    size: int


class File:
    """A file as it was when its header was read."""

    def __init__(self, path: Path) -> None:
        self.path, self._stamp = path, stamp(path)
        self._held: Path | None = None
        with open(path, "rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            try:
                header = json.loads(file.read(min(length, 100_000_000)))
                self.metadata: dict[str, str] | None = header.pop("__metadata__", None)
                self.tensors = {}
                for name, entry in header.items():
                    first, end = entry["data_offsets"]
                    start = _LENGTH_BYTES + length + first
                    self.tensors[name] = Stored(entry["dtype"], entry["shape"], start, end - first)
                    if not 0 <= first <= end or start + end - first > self._stamp[0]:
                        raise ValueError(name)
            except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
                raise CheckpointError(
                    f"{path}: this is not a safetensors file, or it is cut short, or it is a Git "
                    "LFS pointer"
                ) from None

    def hold(self) -> Self:
        """Keeps it open, so that it can be saved after its folder is renamed or deleted."""
        if self._held is None:
            descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            self._held = Path(f"/proc/self/fd/{descriptor}")
        return self

    @property
    def _source(self) -> Path:
        return self._held or self.path

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def is_unchanged(self) -> bool:
        return self._source.exists() and stamp(self._source) == self._stamp

    def expect_unchanged(self) -> None:
        if not self.is_unchanged():
            raise CheckpointError(f"{self.path} has changed or gone since the table was loaded")

    def link(self, target: Path) -> bool:
        """False where no hard link can be made. A symbolic one would end with its source."""
        try:
            os.link(self._source.resolve(), target)
        except OSError:
            return False
        return True

    def copy(self, names: Mapping[str, str], target: Path, metadata: object = None) -> None:
        """Writes a file with the tensors that are the keys of `names`, under its values."""
        # The widest types come first, so that all are aligned.
        order = sorted(names, key=lambda name: -_element_bytes(self.tensors[name]))
        header: dict[str, object] = {"__metadata__": metadata or {"format": "pt"}}
        end = 0
        for name in order:
            dtype, shape, _, size = self.tensors[name]
            header[names[name]] = {
                "dtype": dtype,
                "shape": shape,
                "data_offsets": [end, end + size],
            }
            end += size
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(self._source, "rb", buffering=0) as source, open(target, "xb") as out:
            out.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
            for name in order:
                _copy_range(source, self.tensors[name], out)
            out.truncate()
        self.expect_unchanged()


def _element_bytes(tensor: Stored) -> int:
    return tensor.size // max(math.prod(tensor.shape), 1)


def _copy_range(source: BinaryIO, tensor: Stored, out: BinaryIO) -> None:
    """Holes stay holes."""
    at, end = tensor.start, tensor.start + tensor.size
    shift = out.tell() - at
    while at < end:
        try:
            at = min(source.seek(at, os.SEEK_DATA), end)
        except OSError as error:
            if error.errno != errno.ENXIO:  # no more data
                raise
            break
        data = source.read(min(_CHUNK, end - at))
        if not data:
            break
        out.seek(at + shift)
        at += out.write(data)
    out.seek(end + shift)
