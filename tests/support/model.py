"""The layer of any family in float64 NumPy. It shares no code with the library.

It knows only whole sequences from their first token, and so has no state to get wrong.
"""

import itertools
from dataclasses import dataclass

import numpy as np


@dataclass
class Model:
    vocab_size: int
    multipliers: np.ndarray  # (N)
    sizes: np.ndarray  # (heads)
    offsets: np.ndarray  # (heads)
    table: np.ndarray  # (rows, row_width), dequantized
    key_weight: np.ndarray  # (C * D, heads * row_width)
    value_weight: np.ndarray  # (D, heads * row_width)
    key_norm: np.ndarray  # (C, D); norm weights are whole factors, with any "1 +" added
    query_norm: np.ndarray  # (C, D)
    epsilon: float
    fill: int  # stands for a missing token; with a token map, the mapped id
    eos: int | None = None  # cuts the n-gram after it. Without one, a masked token cuts itself off
    token_map: np.ndarray | None = None
    key_bias: np.ndarray | float = 0.0
    value_bias: np.ndarray | float = 0.0
    conv: np.ndarray | None = None  # (C * D, kernel)
    conv_norm: np.ndarray | None = None  # (C, D)
    conv_epsilon: float | None = None  # by default `epsilon`
    dilation: int = 1
    row_norm: np.ndarray | None = None  # (heads, row_width)
    value_norm: np.ndarray | None = None  # (D)
    stream_offsets: np.ndarray | None = None  # (C, D)
    skipped_ids: tuple = ()  # have no rows and no term, but count in later n-grams

    order = property(lambda self: len(self.multipliers))
    heads = property(lambda self: len(self.sizes))
    streams = property(lambda self: self.key_norm.shape[0])
    width = property(lambda self: self.key_norm.shape[1])
    channels = property(lambda self: self.key_norm.size)

    def inputs(self, rng, shape, dtype="float32", eos_share=0.1):
        """Random ids with EOS here and there, and a hidden state too small to drown the term."""
        ids = rng.integers(0, self.vocab_size, shape)
        if self.eos is not None:
            ids[rng.random(shape) < eos_share] = self.eos
        if self.skipped_ids:
            chosen = rng.random(shape) < eos_share
            ids[chosen] = rng.choice(self.skipped_ids, chosen.sum())
        hidden = 0.125 * rng.standard_normal((*ids.shape, self.channels), np.float32)
        return ids, hidden.astype(dtype)

    def row_ids(self, ids, *, mask=None, cu_seqlens=None):
        """For ids of shape (S), (B, S), or (T) with `cu_seqlens`."""
        ids, seen, spans = _flat(np.asarray(ids), mask, cu_seqlens)
        rows = np.full((ids.size, self.heads), -1)
        for span in spans:
            rows[span] = self._hash(ids.flat[span], seen[span])
        return rows.reshape(*ids.shape, self.heads)

    def term(self, ids, hidden, *, mask=None, cu_seqlens=None, rounding=np.float64):
        """What the layer adds to `hidden`, in its shape.

        `rounding` rounds after each step, as PyTorch does when it computes in that type.
        """
        return self._run(ids, hidden, mask, cu_seqlens, rounding)[0].reshape(hidden.shape)

    def gates(self, ids, hidden, *, mask=None, cu_seqlens=None):
        return self._run(ids, hidden, mask, cu_seqlens, np.float64)[1]

    def _run(self, ids, hidden, mask, cu_seqlens, rounding):
        ids, seen, spans = _flat(np.asarray(ids), mask, cu_seqlens)
        query = hidden.astype(np.float64).reshape(ids.size, self.streams, self.width)
        term, gates = np.zeros_like(query), np.zeros(query.shape[:2])
        for span in spans:
            rows = self._hash(ids.flat[span], seen[span])
            counts = seen[span] & (rows[:, 0] >= 0)
            term[span], gates[span] = self._sequence(rows, query[span], counts, rounding)
        return term, gates.reshape(*ids.shape, self.streams)

    def _hash(self, ids, seen):
        tokens = np.where(seen, ids, 0).astype(np.int64)
        if self.token_map is not None:
            tokens = self.token_map[tokens].astype(np.int64)
        tokens = np.where(seen, tokens, self.fill)
        cuts = ~seen if self.eos is None else tokens == self.eos
        lost = ~seen if self.eos is None else np.zeros_like(seen)
        mix = tokens * self.multipliers[0]
        mixes = []
        for back in range(1, self.order):
            lost = lost | _delayed(cuts, back, True)
            older = np.where(lost, self.fill, _delayed(tokens, back, 0))
            mix = mix ^ older * self.multipliers[back]
            mixes.append(mix)
        columns = np.repeat(np.stack(mixes, -1), self.heads // (self.order - 1), -1)
        skipped = seen & np.isin(ids, self.skipped_ids)
        return np.where(skipped[:, None], -1, columns % self.sizes + self.offsets)

    def _sequence(self, rows, query, seen, rounding):
        def r(values):
            return values.astype(rounding, copy=False).astype(np.float64, copy=False)

        def norm(x, weight, epsilon):
            return r(weight * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon))

        embedding = r(np.asarray(self.table[rows], np.float64))
        if self.row_norm is not None:
            embedding = norm(embedding, self.row_norm, self.epsilon)
        embedding = embedding.reshape(len(rows), -1)
        key = r(embedding @ r(self.key_weight).T + np.ravel(self.key_bias)).reshape(query.shape)
        value = r(embedding @ r(self.value_weight).T + self.value_bias)
        key = norm(key, self.key_norm, self.epsilon)
        query = norm(query, self.query_norm, self.epsilon)
        dot = r(r(r(key * query).sum(-1)) / np.sqrt(self.width))
        root = np.sign(dot) * r(np.sqrt(np.maximum(np.abs(dot), 1e-6)))
        gate = r(1 / (1 + np.exp(-root))) * seen[:, None]
        factor = gate[..., None]
        if self.value_norm is not None:
            value = norm(value, self.value_norm, self.epsilon)
        if self.stream_offsets is not None:
            factor = (factor + self.stream_offsets) * seen[:, None, None]
        gated = r(factor * value[:, None])
        if self.conv is None:
            return gated, gate
        normed = norm(gated, self.conv_norm, self.conv_epsilon or self.epsilon)
        taps = self.conv.reshape(self.streams, self.width, -1)[..., ::-1]
        mixed = r(
            sum(
                taps[..., back] * _delayed(normed, back * self.dilation, 0)
                for back in range(taps.shape[-1])
            )
        )
        return r(gated + r(mixed / (1 + np.exp(-mixed)))), gate


def _delayed(values, steps, missing):
    delayed = np.full_like(values, missing)
    delayed[steps:] = values[: max(len(values) - steps, 0)]
    return delayed


def _flat(ids, mask, cu_seqlens):
    """The ids, which of them count, and the flat span of each sequence that is not empty."""
    seen = np.ones(ids.size, bool) if mask is None else np.asarray(mask).ravel() != 0
    if cu_seqlens is None:
        cu_seqlens = range(0, ids.size + 1, max(ids.shape[-1], 1))
    return ids, seen, [slice(a, b) for a, b in itertools.pairwise(cu_seqlens) if a < b]
