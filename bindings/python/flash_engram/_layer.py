"""The Engram layer."""

from typing import Any, NoReturn

from . import _native
from ._arguments import StrPath, integer, pair
from ._arrays import Array, current_stream, describe, empty, empty_like
from ._from_arrays import Quantized, native_layer
from ._hub import locate
from ._options import layer_options
from ._progress import Progress, reporter
from ._state import State


def _batch(
    input_ids: Array,
    cu_seqlens: Array | None,
    state: State | None,
    slots: Array | None,
    mask: Array | None,
    has_state: Array | None,
    past_ids: Array | None,
    snapshot: tuple[Array, Array] | None = None,
    rows: Array | None = None,
) -> tuple[Any, ...]:
    """The fields of an engram_batch, in its order."""
    if state is not None and not isinstance(state, State):
        raise TypeError(f"state: {type(state).__name__} is not a State from new_state")
    native = None if state is None else state._native
    at = (None, None) if snapshot is None else pair("snapshot", snapshot, "(targets, offsets)")
    return input_ids, cu_seqlens, native, slots, mask, has_state, past_ids, *at, rows


class Pending:
    """A call that `Layer.prefetch` has begun. `Layer.apply` finishes it; it may also be dropped."""

    __module__ = "flash_engram"

    def __init__(self, native: _native.Pending) -> None:
        self._native = native


class Layer:
    """One Engram layer on one device. `Layer.load` makes it.

    B is the number of sequences, S the tokens in each and T the tokens in all. Any number of
    threads may call a layer at once, each with a state of its own. On CUDA, a call runs on
    `stream` (a `cudaStream_t` as an int), which by default is PyTorch's current one.
    """

    __module__ = "flash_engram"

    family: str
    layer: int
    """The decoder layer, from 0."""
    device: str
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
    """With `held_rows`, the share of the table that this layer holds."""
    held_rows: int

    def __init__(self, native: _native.Layer) -> None:
        if not isinstance(native, _native.Layer):
            raise TypeError("a Layer is made by Layer.load or Layer.from_arrays")
        info = native.info()
        self._native = native
        self._cuda_index: int = info.pop("cuda_index")
        vars(self).update(info)

    @classmethod
    def load(
        cls,
        path: StrPath,
        layer: int | None = None,
        device: Any = "cpu",
        dtype: Any = None,
        table: str = "auto",
        *,
        projection: str = "default",
        threads: int | None = None,
        shard: tuple[int, int] | None = None,
        cache_bytes: int | None = None,
        shared_table: str | None = None,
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
            table: "device", "host", "disk", or "auto" for the fastest that fits.
            projection: "fp8" trades accuracy for speed.
            threads: CPU threads; 1 is the caller's alone. By default `set_num_threads` decides.
            shard: (rank, count), to hold one share of the table's rows.
            cache_bytes: Bounds the cache of a table on disk; 0 turns it off.
            shared_table: A name under which processes share one host copy of the table.
            token_map: (vocabulary) int32 compressed ids, in place of those from tokenizer.json.
            zero_centered_norms: For a file that does not tell, whether its norms' factors are
                1 + w rather than w.
            progress: A function of the bytes done and in all, or whether to show a line on
                standard error. By default a terminal gets one.
        """
        options = layer_options(
            device,
            dtype,
            table,
            projection=projection,
            threads=threads,
            shard=shard,
            cache_bytes=cache_bytes,
            shared_table=shared_table,
        )
        source = locate(
            "path", path, layer=layer, token_map=token_map, zero_centered_norms=zero_centered_norms
        )
        with reporter(progress, "Loading the table") as report:
            return cls(_native.load(source, options, report))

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
            placement: What `table` is to `load`.
            options: `device`, `dtype`, `projection`, `threads` and `shard`, as for `load`.
        """
        return cls(native_layer(locals(), layer_options(table=placement, **options), progress))

    def __call__(
        self,
        input_ids: Array,
        hidden: Array,
        *,
        cu_seqlens: Array | None = None,
        state: State | None = None,
        slots: Array | None = None,
        mask: Array | None = None,
        out: Array | None = None,
        has_state: Array | None = None,
        past_ids: Array | None = None,
        snapshot: tuple[Array, Array] | None = None,
        rows: Array | None = None,
        gates: Array | None = None,
        stream: int | None = None,
    ) -> Array:
        """Returns `hidden` plus the memory term, and updates the state.

        Args:
            input_ids: (B, S), or (T) with `cu_seqlens`; int32 or int64.
            hidden: The ids' shape plus (C * D) or (C, D), in the layer's dtype.
            cu_seqlens: (B + 1) offsets from 0. Tokens after the last one pass through.
            state: Without it every sequence is new.
            slots: (B), by default 0 to B - 1. A sequence with a negative one passes through.
            mask: The ids' shape. Zero marks padding.
            out: Where to write; may be `hidden`.
            has_state: (B). Zero starts the sequence anew, whatever its slot holds.
            past_ids: (B, N - 1) ids before each sequence, newest last and negative for missing.
                They replace the slot's tokens.
            snapshot: (targets, offsets). Also writes the state of sequence b after `offsets[b]`
                tokens to slot `targets[b]`, unless that is negative.
            rows: What `lookup` gives for these ids, in place of the hash and the fetch.
            gates: Where to write each gate as well: the ids' shape plus (C), float32.
        """
        batch = _batch(
            input_ids, cu_seqlens, state, slots, mask, has_state, past_ids, snapshot, rows
        )
        if out is None:
            out = empty_like("hidden", hidden)
        self._native.forward(batch, hidden, out, gates, current_stream(self._cuda_index, stream))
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
        cu_seqlens: Array | None = None,
        state: State | None = None,
        slots: Array | None = None,
        mask: Array | None = None,
        out: Array | None = None,
        has_state: Array | None = None,
        past_ids: Array | None = None,
        stream: int | None = None,
    ) -> Array:
        """The table rows that each token reads: int64, the ids' shape plus (heads).

        A token that passes through gets -1. The state is left alone.
        """
        batch = _batch(input_ids, cu_seqlens, state, slots, mask, has_state, past_ids)
        if out is None:
            out = empty(input_ids, (*describe("input_ids", input_ids).shape, self.heads), "int64")
        self._native.row_ids(batch, out, current_stream(self._cuda_index, stream))
        return out

    def lookup(
        self, row_ids: Array, *, out: Array | None = None, stream: int | None = None
    ) -> Array:
        """Rows of the table in the layer's dtype: the shape of `row_ids` plus (row_width).

        The id -1, and a row of another share, give zeros.
        """
        if out is None:
            out = empty(row_ids, (*describe("row_ids", row_ids).shape, self.row_width), self.dtype)
        self._native.lookup(row_ids, out, current_stream(self._cuda_index, stream))
        return out

    @property
    def row_bytes(self) -> int:
        """The size of one row as the table stores it."""
        return self.table_bytes // self.table_rows

    def lookup_stored(
        self, row_ids: Array, *, out: Array | None = None, stream: int | None = None
    ) -> Array:
        """`lookup` with the rows still quantized: uint8, the ids' shape plus (row_bytes)."""
        if out is None:
            out = empty(row_ids, (*describe("row_ids", row_ids).shape, self.row_bytes), "uint8")
        _native.lookup_stored(self._native, row_ids, out, current_stream(self._cuda_index, stream))
        return out

    def dequantize(
        self, stored: Array, *, out: Array | None = None, stream: int | None = None
    ) -> Array:
        """Turns what `lookup_stored` gave, on any share of this table, into plain rows."""
        if out is None:
            out = empty(
                stored, (*describe("stored", stored).shape[:-1], self.row_width), self.dtype
            )
        _native.dequantize(self._native, stored, out, current_stream(self._cuda_index, stream))
        return out

    def prefetch(
        self,
        input_ids: Array,
        *,
        cu_seqlens: Array | None = None,
        state: State | None = None,
        slots: Array | None = None,
        mask: Array | None = None,
        has_state: Array | None = None,
        past_ids: Array | None = None,
        snapshot: tuple[Array, Array] | None = None,
        rows: Array | None = None,
        stream: int | None = None,
    ) -> Pending:
        """Starts all of a call that needs only the ids, and returns at once.

        The state is left alone. Leave the arguments unchanged until `apply`.
        """
        batch = _batch(
            input_ids, cu_seqlens, state, slots, mask, has_state, past_ids, snapshot, rows
        )
        return Pending(self._native.prefetch(batch, current_stream(self._cuda_index, stream)))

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

    def reserve(self, max_tokens: int, max_sequences: int) -> None:
        """Allocates now the scratch of one call at a time, of up to this size."""
        self._native.reserve(
            integer("max_tokens", max_tokens), integer("max_sequences", max_sequences)
        )

    def check(self, *, stream: int | None = None) -> None:
        """Waits for the device. Raises ValueError if it met a bad value since the last check."""
        self._native.check(current_stream(self._cuda_index, stream))

    def stats(self) -> dict[str, float]:
        """Totals of the rows that the host has gathered.

        The keys are rows, hits (rows that needed no read from disk), bytes_read, cached_bytes and
        seconds_waited.
        """
        return self._native.stats()

    def set_num_threads(self, threads: int) -> None:
        """This layer's CPU threads. 1 is the caller's alone; 0 follows the package's count."""
        self._native.set_num_threads(integer("threads", threads, bits=32))

    def __copy__(self) -> "Layer":
        return self

    def __deepcopy__(self, memo: object) -> "Layer":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Layer cannot be pickled; load it again in the other process")

    def __repr__(self) -> str:
        shown = ("family", "layer", "device", "dtype", "table", "table_format")
        return f"Layer({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"
