"""The keyword arguments that describe a call's sequences, for type checkers and for `help`.

Native code takes them by name, from the one list in engram/batch.h.
"""

from typing import TypedDict

from ._arrays import Array
from ._state import State


class Tokens(TypedDict, total=False):
    """What the hash needs beside the ids."""

    cu_seqlens: Array | None
    """(B + 1) offsets from 0. Tokens after the last one pass through."""
    mask: Array | None
    """The ids' shape. Zero marks padding."""
    past_ids: Array | None
    """(B, N - 1) ids before each sequence, newest last and negative for missing. They replace a
    slot's tokens."""


class Batch(Tokens, total=False):
    """What a layer's call takes beside the ids."""

    state: State | None
    """Without it every sequence is new."""
    slots: Array | None
    """(B), by default 0 to B - 1. A sequence with a negative one passes through."""
    past_lengths: Array | None
    """(B) tokens that come before this call's. A slot first rolls itself back to that count, and
    zero starts the sequence anew."""
    has_state: Array | None
    """(B). Zero starts the sequence anew, whatever its slot holds."""
    snapshot: tuple[Array, Array] | None
    """(targets, offsets). Also writes the state of sequence b after `offsets[b]` tokens to slot
    `targets[b]`, unless that is negative."""
    rows: Array | None
    """What `lookup` gives for these ids, in place of the hash and the fetch."""
