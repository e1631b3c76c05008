"""Sequences that know what each of their tokens must give, however they are cut."""

from dataclasses import dataclass

import numpy as np

from .accuracy import assert_close
from .arrays import Place
from .model import Model


@dataclass
class Texts:
    place: Place
    layer: object
    model: Model
    rng: np.random.Generator

    def new(self, length=30, eos_at=()):
        ids, hidden = self.model.inputs(self.rng, length, eos_share=0)
        ids[ids == self.model.eos] += 1
        ids[list(eos_at)] = self.model.eos
        return self.of(ids, hidden)

    def of(self, ids, hidden):
        return Text(self, ids, hidden, self.model.term(ids, hidden))


@dataclass
class Text:
    """A float32 sequence, or a slice of one."""

    texts: Texts
    ids: np.ndarray
    hidden: np.ndarray
    term: np.ndarray

    def __getitem__(self, span):
        return Text(self.texts, self.ids[span], self.hidden[span], self.term[span])

    def branch(self, at):
        """Another sequence with the same first `at` tokens."""
        other = self.texts.new(len(self.ids))
        other.ids[:at], other.hidden[:at] = self.ids[:at], self.hidden[:at]
        return self.texts.of(other.ids, other.hidden)

    def filler(self):
        """The same tokens, which must pass through."""
        return Text(self.texts, self.ids, self.hidden, np.zeros_like(self.term))

    def check(self, out):
        assert_close(out, self.hidden, self.term)

    def feed(self, state, slot=0, **keywords):
        step(state, [(slot, self)], **keywords)


def step(state, pieces, **keywords):
    """One packed call of (slot, text) pairs, each of which must give its output."""
    slots, parts = zip(*pieces, strict=True)
    texts = parts[0].texts
    offsets = np.cumsum([0, *(len(part.ids) for part in parts)])
    if state is not None:
        keywords = {"state": state, "slots": list(slots), **keywords}
    ids = np.concatenate([part.ids for part in parts])
    hidden = np.concatenate([part.hidden for part in parts])
    out = texts.place.call(texts.layer, ids, hidden, cu_seqlens=offsets, **keywords)
    for part, piece in zip(parts, np.split(out, offsets[1:-1]), strict=True):
        part.check(piece)


def saved(state):
    """All that a state holds, to compare with later."""
    return [state.save(slot) for slot in range(state.slots)]
