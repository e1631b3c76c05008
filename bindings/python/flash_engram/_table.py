"""A table whose rows are looked up by id."""

import weakref
from typing import Any

from . import _native
from ._arguments import StrPath, integer, pair
from ._arrays import Array, current_stream, describe, empty, empty_rows
from ._hub import locate
from ._loaded import Loaded
from ._options import load_options
from ._overlay import Overlay, Overlays, as_overlays, natives
from ._progress import Progress, reporter


class PendingLookup:
    """A lookup that `Table.prefetch` has begun. `Table.wait` finishes it, or it is dropped."""

    __module__ = "flash_engram"

    def __init__(self, native: _native.PendingLookup, out: Array) -> None:
        self._native = native
        self._out = out


class Table(Loaded):
    """An Engram table, or any other matrix of a checkpoint, for lookups on one device.

    Any number of threads may call a table at once. On CUDA, a call runs on `stream` (a
    `cudaStream_t` as an int), which by default is PyTorch's current one.
    """

    __module__ = "flash_engram"
    _SHOWN = ("rows", "width", "format", "placement", "device", "dtype")

    rows: int
    """Of the whole table, through which the ids count."""
    width: int
    format: str
    """How the rows are stored."""
    row_bytes: int
    """The size of one row as it is stored."""
    placement: str
    """Where the rows live: "device", "host" or "disk"."""
    dtype: str
    """The type of the rows that a lookup gives."""
    first_row: int
    """With `held_rows`, the range of rows that it holds."""
    held_rows: int

    def __init__(self, native: _native.Table, overlays: tuple[Overlay, ...] = ()) -> None:
        if not isinstance(native, _native.Table):
            raise TypeError("a Table is made by Table.load")
        self._native = native
        self._describe(native.info())
        self._overlays = list(overlays)
        self._watchers: weakref.WeakSet[Any] = weakref.WeakSet()
        """Modules that add rows of their own. Their `expect_overlays` may refuse a change."""

    def _view(self, native: _native.Table) -> "Table":
        """`native` is this table as a layer sees it, so an overlay set on either is on both."""
        view = Table(native)
        view._overlays, view._watchers = self._overlays, self._watchers
        return view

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
        threads: int | None = None,
        shard: tuple[int, int] | None = None,
        row_range: tuple[int, int] | None = None,
        cache_bytes: int | None = None,
        shared_table: str | None = None,
        overlay: Overlays = None,
        progress: Progress = None,
    ) -> "Table":
        """Opens one matrix of a checkpoint, which needs no other tensor.

        Args:
            tensor: Its name. By default the Engram table of `layer`, or a file's only matrix.
            dtype: Of the rows that a lookup gives. By default, the checkpoint's.
            placement: What `table` is to `Layer.load`, whose other arguments these are too.
            row_range: (first, end), to hold only those rows.
        """
        overlays = as_overlays(overlay)
        options = load_options(
            device,
            dtype,
            placement,
            placement_name="placement",
            threads=threads,
            shard=shard,
            cache_bytes=cache_bytes,
            shared_table=shared_table,
            overlays=overlays,
        )
        if row_range is not None:
            first, end = pair("row_range", row_range, "(first, end)")
            row_range = integer("row_range", first), integer("row_range", end)
        source = locate("path", path, part="table", layer=layer, tensor=tensor)
        with reporter(progress, "Loading the table") as report:
            return cls(_native.load_table(source, options, row_range, report), overlays)

    def set_overlay(self, overlay: Overlays, *, stream: int | None = None) -> None:
        """Takes the place of the overlays that it has; None leaves none.

        On CUDA it happens in the stream's order and waits for that, and captured graphs see it.
        """
        overlays = as_overlays(overlay)
        if any(old._is_trained and old not in overlays for old in self._overlays):
            raise ValueError(
                "overlay: since fuse, the model's trained rows are one of table.overlays, and "
                "they would be lost; pass those along with the new one"
            )
        for watcher in self._watchers:
            watcher.expect_overlays(overlays)
        stream = current_stream(self._cuda_index, stream)
        _native.set_overlay(self._native, natives(overlays), stream)
        self._overlays[:] = overlays

    @property
    def overlays(self) -> tuple[Overlay, ...]:
        """Those that are set."""
        return tuple(self._overlays)

    @property
    def nbytes(self) -> int:
        """The size of the rows that it holds, as they are stored."""
        return self.held_rows * self.row_bytes

    def lookup(
        self, row_ids: Array, *, out: Array | None = None, stream: int | None = None
    ) -> Array:
        """The rows in `dtype`: the shape of `row_ids` plus (width).

        The id -1, and a row that is not held, give zeros.
        """
        if out is None:
            out = empty_rows("row_ids", row_ids, self.width, self.dtype)
        self._native.lookup(row_ids, out, current_stream(self._cuda_index, stream))
        return out

    def lookup_stored(
        self, row_ids: Array, *, out: Array | None = None, stream: int | None = None
    ) -> Array:
        """`lookup` with the rows still quantized: uint8, the ids' shape plus (row_bytes)."""
        if out is None:
            out = empty_rows("row_ids", row_ids, self.row_bytes, "uint8")
        self._native.lookup_stored(row_ids, out, current_stream(self._cuda_index, stream))
        return out

    def dequantize(
        self,
        stored: Array,
        row_ids: Array | None = None,
        *,
        out: Array | None = None,
        stream: int | None = None,
    ) -> Array:
        """Turns what `lookup_stored` gave for `row_ids`, on any range of this table, into rows."""
        if out is None:
            out = empty(stored, (*describe("stored", stored).shape[:-1], self.width), self.dtype)
        self._native.dequantize(stored, row_ids, out, current_stream(self._cuda_index, stream))
        return out

    def prefetch(
        self, row_ids: Array, *, out: Array | None = None, stream: int | None = None
    ) -> PendingLookup:
        """Starts a lookup, and returns at once. It copies the ids, and owns `out` until `wait`."""
        if out is None:
            out = empty_rows("row_ids", row_ids, self.width, self.dtype)
        stream = current_stream(self._cuda_index, stream)
        return PendingLookup(self._native.prefetch(row_ids, out, stream), out)

    def wait(self, pending: PendingLookup, *, stream: int | None = None) -> Array:
        """Finishes a prefetched lookup, once, and gives its rows. On CUDA only the stream waits."""
        if not isinstance(pending, PendingLookup):
            raise TypeError(f"pending: {type(pending).__name__} is not from a table's prefetch")
        self._native.wait(pending._native, current_stream(self._cuda_index, stream))
        return pending._out

    def advise(self, row_ids: Array, *, stream: int | None = None) -> None:
        """Starts to read these rows from the disk, behind any lookups, and returns at once.

        It is a hint: a lack of room and a failed read are no errors. Ids on CUDA are taken in the
        stream's order, and those on the host at once.
        """
        self._native.advise(row_ids, current_stream(self._cuda_index, stream))

    def workspace_bytes(self, max_rows: int) -> int:
        """The size of a `buffer` for `reserve`."""
        return self._native.workspace_bytes(integer("max_rows", max_rows))

    def reserve(self, max_rows: int, *, buffer: Array | None = None) -> None:
        """As `Layer.reserve`, for lookups of up to `max_rows` ids."""
        self._native.reserve(
            integer("max_rows", max_rows), buffer, current_stream(self._cuda_index)
        )

    def check(self, *, wait: bool = True, stream: int | None = None) -> None:
        """Raises the error of a bad id or a failed read on a GPU, as `Layer.check` does."""
        self._native.check(bool(wait), current_stream(self._cuda_index, stream))

    def stats(self) -> dict[str, float]:
        """Totals of the rows that the host has gathered.

        The keys are rows, hits (rows that needed no read from disk), bytes_read, cached_bytes,
        seconds_waited, and the rows of `advise`: advice_pending, advice_read and advice_dropped.
        """
        return self._native.stats()

    def set_num_threads(self, threads: int) -> None:
        """Its CPU threads. 1 is the caller's alone; 0 follows the package's count."""
        self._native.set_num_threads(integer("threads", threads, bits=32))
