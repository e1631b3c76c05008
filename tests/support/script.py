"""A seeded day in the life of a serving engine, with what every call must give.

The script keeps each slot's whole history and runs it afresh through the float64 model. It is
written once and played on every device.

An engine either tells the state of each rejection and each new request, or (`by_lengths`) never
does, and gives `past_lengths` with every call.
"""

from dataclasses import dataclass, field, replace

import numpy as np

SLOTS = 8
MAX_ROLLBACK = 5
MAX_SEQUENCES = 6
MAX_TOKENS = 160
_EVICTED_AFTER = 60


@dataclass
class Step:
    action: str  # call, prefetched, reset, fork, rollback, save or restore
    arguments: dict
    error: str | None = None  # how the message begins. Such a step changes nothing
    term: np.ndarray | None = None
    peer: np.ndarray | None = None
    late_verdicts: int = 0  # sequences whose draft was copied with their slot, and then rejected


@dataclass(frozen=True)
class _History:
    tokens: list = field(default_factory=list)  # of (id, hidden, mask)
    allowance: int = 0
    copied: bool = False  # since its last call
    rejected: bool = False  # likewise

    def plus(self, tokens):
        return _History(self.tokens + tokens, min(self.allowance + len(tokens), MAX_ROLLBACK))

    def minus(self, count):
        tokens = self.tokens[: len(self.tokens) - count]
        return _History(tokens, self.allowance - count, self.copied, self.rejected or count > 0)


class _Writer:
    def __init__(self, model, seed, dtype, by_lengths):
        self.model, self.rng, self.dtype = model, np.random.default_rng(seed), dtype
        self.by_lengths = by_lengths
        self.slots = [_History()] * SLOTS
        self.saved = []

    def some_slots(self, most):
        return self.rng.permutation(SLOTS)[: self.rng.integers(1, most + 1)].tolist()

    def chance(self, share):
        return self.rng.random() < share

    def expected(self, history, count, rounding):
        ids, hidden, mask = map(np.array, zip(*history.tokens, strict=True))
        return self.model.term(ids, hidden, mask=mask, rounding=rounding)[-count:]

    def call(self):
        """Prompts, chunks, single tokens and drafts, among empty sequences and filler."""
        rng = self.rng
        slots = [-1 if self.chance(0.1) else slot for slot in self.some_slots(MAX_SEQUENCES)]
        lengths = rng.choice([0, 1, 1, 1, 1, 2, 4, 4, 9, 12, 25], len(slots))
        offsets = np.cumsum([0, *lengths])
        ids, hidden = self.model.inputs(rng, offsets[-1] + rng.integers(3), self.dtype)
        mask = rng.random(len(ids)) < rng.choice([1, 1, 0.7])
        arguments = {
            "input_ids": np.where(mask, ids, -100),
            "hidden": hidden,
            "cu_seqlens": offsets,
            "slots": np.array(slots),
            "mask": mask,
            "targets": np.full(len(slots), -1),
            "offsets": rng.integers(0, lengths + 1),
        }
        goes_on = rng.random(len(slots)) < 0.95
        if self.by_lengths:
            arguments["past_lengths"] = goes_on * [len(self.slots[slot].tokens) for slot in slots]
        else:
            arguments["has_state"] = goes_on
        step = Step(rng.choice(["call", "prefetched"]), arguments, term=np.zeros(hidden.shape))
        step.peer = hidden.copy()
        free = [slot for slot in rng.permutation(SLOTS) if slot not in slots]
        for b, slot in enumerate(slots):
            if free and self.chance(0.1):
                arguments["targets"][b] = free.pop()
            if slot >= 0 and lengths[b] > 0:
                self.advance(step, b, slice(offsets[b], offsets[b + 1]), goes_on[b])
        return step

    def advance(self, step, b, span, goes_on):
        given = step.arguments
        slot, target, hidden = given["slots"][b], given["targets"][b], given["hidden"][span]
        tokens = list(zip(given["input_ids"][span], hidden, given["mask"][span], strict=True))
        before = self.slots[slot] if goes_on else _History()
        step.late_verdicts += before.copied and before.rejected
        self.slots[slot] = before.plus(tokens)
        if target >= 0:
            self.slots[target] = before.plus(tokens[: given["offsets"][b]])
        step.term[span] = self.expected(self.slots[slot], len(tokens), np.float64)
        if self.dtype != "float32":
            rounded = self.expected(self.slots[slot], len(tokens), self.dtype)
            step.peer[span] = hidden.astype(np.float64) + rounded

    def reject(self):
        slots = self.some_slots(4)
        counts = [self.rng.integers(self.slots[slot].allowance + 1) for slot in slots]
        for slot, count in zip(slots, counts, strict=True):
            self.slots[slot] = self.slots[slot].minus(count)
        if self.by_lengths:
            return None
        return Step("rollback", {"slots": np.array([*slots, -1]), "counts": np.array([*counts, 9])})

    def fork(self):
        targets = np.array(self.some_slots(3))
        sources = self.rng.integers(-1, SLOTS, len(targets))
        before = list(self.slots)
        for source, target in zip(sources, targets, strict=True):
            if source >= 0:
                self.slots[target] = replace(before[source], copied=True)
        return Step("fork", {"sources": sources, "targets": targets})

    def evict(self):
        long = [slot for slot in range(SLOTS) if len(self.slots[slot].tokens) > _EVICTED_AFTER]
        slots = long[:MAX_SEQUENCES] or self.some_slots(1)
        for slot in slots:
            self.slots[slot] = _History()
        return None if self.by_lengths else Step("reset", {"slots": np.array(slots)})

    def save(self):
        slot = self.rng.integers(SLOTS)
        self.saved.append(self.slots[slot])
        return Step("save", {"slot": slot})

    def restore(self):
        if not self.saved:
            return self.save()
        slot, index = self.rng.integers(SLOTS), self.rng.integers(len(self.saved))
        self.slots[slot] = self.saved[index]
        return Step("restore", {"slot": slot, "index": index})

    def bad_call(self):
        """Every sequence in it is at fault, so it does nothing even where others would go on."""
        before, slot = list(self.slots), self.rng.integers(SLOTS)
        step = self.call()
        self.slots = before
        given = step.arguments
        fault = self.rng.choice(["input_ids", "cu_seqlens", "slots", "counts"])
        if self.by_lengths and given["cu_seqlens"][-1] == 0:
            return None
        if self.by_lengths and fault == "counts":
            fault, given["slots"] = "past_lengths", np.arange(len(given["slots"]))
            given["targets"][:] = -1
            behind = [
                len(each.tokens) - each.allowance - 1 for each in before[: len(given["slots"])]
            ]
            given["past_lengths"] = np.array([count if count > 0 else 10**6 for count in behind])
        elif fault == "counts" or given["cu_seqlens"][-1] == 0:
            count = self.slots[slot].allowance + 1
            arguments = {"slots": np.array([slot]), "counts": np.array([count])}
            return Step("rollback", arguments, error="counts")
        elif fault == "cu_seqlens":
            given["cu_seqlens"][-1] = MAX_TOKENS + 1
        elif fault == "slots":
            given["slots"] = SLOTS + np.arange(len(given["slots"]))
        else:
            given["slots"], given["targets"][:] = np.arange(len(given["slots"])), -1
            given["input_ids"][:], given["mask"][:] = self.model.vocab_size, True
            if self.by_lengths:
                given["past_lengths"][:] = 0
        return replace(step, error=fault, term=None, peer=None)


def write_script(model, steps, seed, dtype="float32", by_lengths=False):
    writer = _Writer(model, seed, dtype, by_lengths)
    shares = {
        writer.call: 0.42,
        writer.reject: 0.17,
        writer.fork: 0.09,
        writer.evict: 0.12,
        writer.save: 0.06,
        writer.restore: 0.06,
        writer.bad_call: 0.08,
    }
    acts = writer.rng.choice(list(shares), steps, p=list(shares.values()))
    return [step for act in acts if (step := act())]
