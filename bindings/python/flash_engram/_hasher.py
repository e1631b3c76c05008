"""The n-gram hash."""

from typing import Any, Unpack

from . import _native
from ._arguments import StrPath, device_name, integer
from ._arrays import Array, current_stream, empty_rows
from ._batch import Tokens
from ._hub import locate
from ._loaded import Loaded


class Hasher(Loaded):
    """Turns tokens into the ids of the table rows that they read. Any thread may call it."""

    __module__ = "flash_engram"
    _SHOWN = ("device", "order", "heads", "vocab_size")

    order: int
    """N, the longest n-gram."""
    heads: int
    """The rows that one token reads."""
    vocab_size: int

    def __init__(self, native: _native.Hasher) -> None:
        if not isinstance(native, _native.Hasher):
            raise TypeError("a Hasher is made by Hasher.load")
        self._native = native
        self._describe(native.info())

    @classmethod
    def load(
        cls,
        path: StrPath,
        layer: int | None = None,
        device: Any = "cpu",
        *,
        threads: int | None = None,
        token_map: Array | None = None,
    ) -> "Hasher":
        """Opens the hash of a checkpoint's Engram layer, and none of its large tensors.

        The arguments are those of `Layer.load`.
        """
        how = device_name(device), 0 if threads is None else integer("threads", threads, bits=32)
        source = locate("path", path, part="hash", layer=layer, token_map=token_map)
        return cls(_native.load_hasher(source, *how))

    def __call__(
        self,
        input_ids: Array,
        *,
        out: Array | None = None,
        stream: int | None = None,
        **tokens: Unpack[Tokens],
    ) -> Array:
        """The rows that each token reads: int64, the ids' shape plus (heads).

        `cu_seqlens`, `mask` and `past_ids` are as in a layer's call. A token after the last offset
        gets -1.
        """
        if out is None:
            out = empty_rows("input_ids", input_ids, self.heads, "int64")
        self._native.run(input_ids, tokens, out, current_stream(self._cuda_index, stream))
        return out

    def check(self, *, wait: bool = True, stream: int | None = None) -> None:
        """Raises ValueError if a GPU met a bad value. Without `wait`, if it has by now."""
        self._native.check(bool(wait), current_stream(self._cuda_index, stream))
