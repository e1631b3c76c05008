"""The Engram layer."""

from typing import Any, Unpack

from . import _native
from ._arguments import StrPath, integer
from ._arrays import Array, current_stream, describe, empty, empty_like, empty_rows
from ._batch import Batch
from ._from_arrays import Quantized, native_layer
from ._hasher import Hasher
from ._hub import locate
from ._loaded import Loaded
from ._options import load_options
from ._overlay import Overlays, as_overlays
from ._progress import Progress, reporter
from ._state import State
from ._table import Table


def _sizes(max_tokens: int, max_sequences: int) -> tuple[int, int]:
    return integer("max_tokens", max_tokens), integer("max_sequences", max_sequences)


class Pending:
    """A call that `Layer.prefetch` has begun. `Layer.apply` finishes it; it may also be dropped."""

    __module__ = "flash_engram"

    def __init__(self, native: _native.Pending) -> None:
        self._native = native


class Layer(Loaded):
    """One Engram layer on one device. `Layer.load` makes it.

    B is the number of sequences, S the tokens in each and T the tokens in all. Any number of
    threads may call a layer at once, each with a state of its own. On CUDA, a call runs on
    `stream` (a `cudaStream_t` as an int), which by default is PyTorch's current one.
    """

    __module__ = "flash_engram"
    _SHOWN = ("family", "layer", "device", "dtype", "table", "table_format")

    hasher: Hasher
    embedding: Table
    family: str
    layer: int
    """The decoder layer, from 0."""
    dtype: str
    """The type of the hidden state."""
    streams: int
    """C: the hidden state of a token has C streams ..."""
    width: int
    """... of D elements."""
    order: int
    """N, the longest n-gram."""
    heads: int
    """The rows that one token reads."""
    row_width: int
    conv_kernel: int
    """0 without a convolution."""
    vocab_size: int
    table: str
    """Where the rows live: "device", "host" or "disk"."""
    table_format: str
    table_rows: int
    table_bytes: int
    first_row: int
    """With `held_rows`, the range of rows that this layer holds."""
    held_rows: int
    fingerprint: int
    """Of the hash and the dense weights, in any storage format."""

    def __init__(self, native: _native.Layer, embedding: Table | None = None) -> None:
        if not isinstance(native, _native.Layer):
            raise TypeError("a Layer is made by Layer.load or Layer.from_arrays")
        self._native = native
        self._describe(native.info())
        self.hasher = Hasher(native.hasher())
        # The rows in this layer's dtype, with its threads and its faults.
        self._table = Table(native.table())
        self.embedding = self._table if embedding is None else embedding

    @classmethod
    def load(
        cls,
        path: StrPath,
        layer: int | None = None,
        device: Any = "cpu",
        dtype: Any = None,
        table: str | Table = "auto",
        *,
        projection: str = "default",
        threads: int | None = None,
        shard: tuple[int, int] | None = None,
        cache_bytes: int | None = None,
        shared_table: str | None = None,
        overlay: Overlays = None,
        token_map: Array | None = None,
        zero_centered_norms: bool | None = None,
        progress: Progress = None,
    ) -> "Layer":
        """Opens the Engram layer of a checkpoint.

        Args:
            path: The checkpoint's folder or file, or a Hugging Face repository id, of which only
                the files that the layer needs are fetched.
            layer: The decoder layer, from 0. May be left out when there is only one.
            device: "cpu", "cuda", "cuda:1", "webgpu", or "reference" for the plain implementation.
            dtype: "float32", "bfloat16" or "float16". By default, the checkpoint's.
            table: "device", "host", "disk", or "auto" for the fastest that fits. Or a `Table` on
                the same device, in place of the checkpoint's; it may serve several layers.
            projection: "fp8" trades accuracy for speed.
            threads: CPU threads; 1 is the caller's alone. By default `set_num_threads` decides.
            shard: (rank, count), to hold one part of the table's rows.
            cache_bytes: Bounds the cache of a table on disk; 0 turns it off.
            shared_table: A name under which processes share one host copy of the table.
            overlay: An `Overlay`, the path of one, or a list of those.
            token_map: (vocabulary) int32 compressed ids, in place of those from tokenizer.json.
            zero_centered_norms: For a file that does not tell, whether its norms' factors are
                1 + w rather than w.
            progress: A function of the bytes done and in all, or whether to show a line on
                standard error. By default a terminal gets one.
        """
        given, placement = (table, "auto") if isinstance(table, Table) else (None, table)
        overlays = as_overlays(overlay)
        options = load_options(
            device,
            dtype,
            placement,
            projection=projection,
            threads=threads,
            shard=shard,
            cache_bytes=cache_bytes,
            shared_table=shared_table,
            overlays=overlays,
        )
        source = locate(
            "path",
            path,
            part="layer" if given is None else "dense",
            layer=layer,
            token_map=token_map,
            zero_centered_norms=zero_centered_norms,
        )
        with reporter(progress, "Loading the table") as report:
            native = _native.load(source, options, None if given is None else given._native, report)
        return cls(native, Table(native.table(), overlays) if given is None else given)

    @classmethod
    def from_arrays(
        cls,
        *,
        table: Array | Quantized,
        multipliers: Array,
        head_sizes: Array,
        key_projection: Array | Quantized,
        value_projection: Array | Quantized | None = None,
        key_norm: Array,
        query_norm: Array,
        epsilon: float,
        vocab_size: int | None = None,
        pad_id: int | None = None,
        eos_id: int | None = None,
        token_map: Array | None = None,
        head_offsets: Array | None = None,
        mask_cuts_own_history: bool | None = None,
        row_width: int | None = None,
        bias: Array | None = None,
        conv: Array | None = None,
        conv_norm: Array | None = None,
        conv_epsilon: float | None = None,
        dilation: int | None = None,
        row_norm: Array | None = None,
        value_norm: Array | None = None,
        stream_offsets: Array | None = None,
        skipped_ids: Array | None = None,
        placement: str = "auto",
        progress: Progress = None,
        **options: Any,
    ) -> "Layer":
        """Makes a layer of any family. It borrows the table, and copies all else.

        Args:
            table: (rows, row_width), contiguous, on the host or the layer's device.
            multipliers: (N) integers of the hash.
            head_sizes: ((N-1)*H) rows of each head; `head_offsets` by default packs them.
            key_projection: (C*D, heads*row_width), or with the value's D rows after the keys'.
            key_norm: (C, D), like `query_norm` and `conv_norm`, with any "1 +" already added.
            vocab_size: By default the length of `token_map`, which maps ids before the hash.
            pad_id: The raw id that stands for a missing or masked token. By default `eos_id`.
            eos_id: A token that cuts off itself and older tokens for later ones, as in Qwen.
            mask_cuts_own_history: Whether a masked token's own n-grams are all `pad_id`, as in
                DeepSeek. By default, if there is no `eos_id`.
            row_width: Needed only if both the table and the projection are packed codes.
            bias: ((C+1)*D): the keys', then the value's.
            conv: (C*D, kernel). `dilation` is N by default, and `conv_epsilon` is `epsilon`.
            row_norm: (heads, row_width): each row is normalized before the projection.
            value_norm: (D): the value is normalized before the gate.
            stream_offsets: (C, D), added to the gate. None of these three goes with `conv`.
            skipped_ids: Up to 4 ids that get no memory term, but count in later n-grams.
            placement: What `table` is to `load`.
            options: `device`, `dtype`, `projection`, `threads` and `shard`, as for `load`.
        """
        return cls(
            native_layer(
                locals(),
                load_options(table=placement, placement_name="placement", **options),
                progress,
            )
        )

    def __call__(
        self,
        input_ids: Array,
        hidden: Array,
        *,
        out: Array | None = None,
        gates: Array | None = None,
        stream: int | None = None,
        **batch: Unpack[Batch],
    ) -> Array:
        """Returns `hidden` plus the memory term, and updates the state.

        Args:
            input_ids: (B, S), or (T) with `cu_seqlens`; int32 or int64.
            hidden: The ids' shape plus (C * D) or (C, D), in the layer's dtype.
            out: Where to write; may be `hidden`.
            gates: Where to write each gate as well: the ids' shape plus (C), float32.
            batch: `cu_seqlens`, `mask`, `state`, `slots`, `past_lengths`, `has_state`, `past_ids`,
                `snapshot` and `rows`; see `flash_engram.Batch`.
        """
        if out is None:
            out = empty_like("hidden", hidden)
        stream = current_stream(self._cuda_index, stream)
        self._native.forward(input_ids, batch, hidden, out, gates, stream)
        return out

    def gates(
        self,
        input_ids: Array,
        hidden: Array,
        *,
        cu_seqlens: Array | None = None,
        mask: Array | None = None,
    ) -> Array:
        """The gate of each token of new sequences in each stream: the ids' shape plus (C)."""
        describe("hidden", hidden)  # refuses what is no array
        gates = empty(hidden, (*describe("input_ids", input_ids).shape, self.streams), "float32")
        self(input_ids, hidden, cu_seqlens=cu_seqlens, mask=mask, gates=gates)
        return gates

    def row_ids(
        self,
        input_ids: Array,
        *,
        out: Array | None = None,
        stream: int | None = None,
        **batch: Unpack[Batch],
    ) -> Array:
        """The table rows that each token reads: int64, the ids' shape plus (heads).

        A token that passes through gets -1. The state is left alone.
        """
        if out is None:
            out = empty_rows("input_ids", input_ids, self.heads, "int64")
        self._native.row_ids(input_ids, batch, out, current_stream(self._cuda_index, stream))
        return out

    def lookup(
        self, row_ids: Array, *, out: Array | None = None, stream: int | None = None
    ) -> Array:
        """`Table.lookup`, in the layer's dtype."""
        return self._table.lookup(row_ids, out=out, stream=stream)

    @property
    def row_bytes(self) -> int:
        """The size of one row as the table stores it."""
        return self._table.row_bytes

    def lookup_stored(
        self, row_ids: Array, *, out: Array | None = None, stream: int | None = None
    ) -> Array:
        """`Table.lookup_stored`."""
        return self._table.lookup_stored(row_ids, out=out, stream=stream)

    def dequantize(
        self,
        stored: Array,
        row_ids: Array | None = None,
        *,
        out: Array | None = None,
        stream: int | None = None,
    ) -> Array:
        """`Table.dequantize`, in the layer's dtype."""
        return self._table.dequantize(stored, row_ids, out=out, stream=stream)

    def advise(
        self, input_ids: Array, *, stream: int | None = None, **batch: Unpack[Batch]
    ) -> None:
        """`Table.advise` for the rows of these tokens, such as those of a prompt that still waits.

        Tokens on the host are hashed there, without the stream, unless a GPU's state is given.
        """
        self._native.advise(input_ids, batch, current_stream(self._cuda_index, stream))

    def prefetch(
        self, input_ids: Array, *, stream: int | None = None, **batch: Unpack[Batch]
    ) -> Pending:
        """Starts all of a call that needs only the ids, and returns at once.

        The arrays are copied, and the state is left alone.
        """
        stream = current_stream(self._cuda_index, stream)
        return Pending(self._native.prefetch(input_ids, batch, stream))

    def apply(
        self,
        pending: Pending,
        hidden: Array,
        *,
        out: Array | None = None,
        gates: Array | None = None,
        stream: int | None = None,
    ) -> Array:
        """Finishes a prefetched call, once. An error if its slots were written in between."""
        if not isinstance(pending, Pending):
            raise TypeError(f"pending: {type(pending).__name__} is not a Pending from prefetch")
        if out is None:
            out = empty_like("hidden", hidden)
        stream = current_stream(self._cuda_index, stream)
        self._native.apply(pending._native, hidden, out, gates, stream)
        return out

    def new_state(
        self,
        slots: int | None = None,
        max_rollback: int = 0,
        *,
        buffer: Array | None = None,
        null_slot: int | None = None,
    ) -> State:
        """Makes the history for `slots` running sequences: by default one, or a buffer's rows.

        Args:
            max_rollback: The most tokens that a slot can forget.
            buffer: The caller's (slots, at least `state_bytes`) uint8 memory on the layer's device,
                with any row stride. A copy of a row is a fork, and zeros are a new sequence.
            null_slot: A slot number that acts as a negative one.
        """
        if slots is None:
            slots = 1 if buffer is None else next(iter(describe("buffer", buffer).shape), 0)
        slots = integer("slots", slots)
        if slots == 0:  # in C it would stand for all of a buffer's rows
            raise ValueError("slots: 0, but a state needs at least one")
        max_rollback = integer("max_rollback", max_rollback, bits=32)
        if null_slot is not None:
            null_slot = integer("null_slot", null_slot)
        stream = current_stream(self._cuda_index)
        native = _native.new_state(self._native, slots, max_rollback, buffer, null_slot, stream)
        return State(native, slots, max_rollback, self._cuda_index)

    def state_bytes(self, max_rollback: int = 0) -> int:
        """The size of one slot."""
        return _native.state_bytes(self._native, integer("max_rollback", max_rollback, bits=32))

    def workspace_bytes(self, max_tokens: int, max_sequences: int) -> int:
        """The size of a `buffer` for `reserve`."""
        return self._native.workspace_bytes(*_sizes(max_tokens, max_sequences))

    def reserve(self, max_tokens: int, max_sequences: int, *, buffer: Array | None = None) -> None:
        """Allocates now the scratch of one call at a time, of up to this size.

        Args:
            buffer: The caller's contiguous memory on the layer's device, of `workspace_bytes`. The
                eager calls and the captured graphs that fit it all use it, and the caller runs them
                one at a time. A prefetch runs until its `apply`.
        """
        stream = current_stream(self._cuda_index)
        self._native.reserve(*_sizes(max_tokens, max_sequences), buffer, stream)

    def check(self, *, wait: bool = True, stream: int | None = None) -> None:
        """Raises the error of a bad value or a failed read on a GPU, as any later call would.

        Without `wait` it raises only what the host can see by now.
        """
        self._table.check(wait=wait, stream=stream)

    def stats(self) -> dict[str, float]:
        """`Table.stats`."""
        return self._table.stats()

    def set_num_threads(self, threads: int) -> None:
        """This layer's CPU threads. 1 is the caller's alone; 0 follows the package's count."""
        self._table.set_num_threads(threads)
