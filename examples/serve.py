"""Continuous batching with speculative decoding, around one Engram layer.

    python serve.py CHECKPOINT [DEVICE]

The rest of the model is left out: each request's text is fixed in advance, and a draft guesses it
or not at random. At the end every output is compared with the request run alone and whole.
"""

import argparse
import sys
from collections import deque
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

import flash_engram as fe

SLOTS, DRAFT, CHUNK = 4, 3, 16


@dataclass
class Request:
    text: NDArray[np.int64]
    prompt_length: int
    done: int = 0  # tokens that were accepted
    slot: int = -1
    output: list[NDArray[np.float32]] = field(default_factory=list)

    def next_tokens(self, rng: np.random.Generator) -> tuple[NDArray[np.int64], int]:
        """A chunk of the prompt, or a token and its draft; and how many will be rejected."""
        if self.done < self.prompt_length:
            return self.text[self.done : min(self.done + CHUNK, self.prompt_length)], 0
        tokens = self.text[self.done : self.done + 1 + DRAFT].copy()
        wrong = int(rng.integers(len(tokens)))
        tokens[len(tokens) - wrong :] += 1
        return tokens, wrong


def earlier_layers(layer: fe.Layer, ids: NDArray[np.int64]) -> NDArray[np.float32]:
    """Stands for the decoder layers before the Engram layer."""
    return np.sin(ids[..., None] + np.arange(layer.streams * layer.width), dtype=np.float32) / 100


def serve(layer: fe.Layer, requests: list[Request], rng: np.random.Generator) -> None:
    state = layer.new_state(slots=SLOTS, max_rollback=DRAFT)
    layer.reserve(SLOTS * CHUNK, SLOTS)
    waiting, free_slots = deque(requests), list(range(SLOTS))
    running: list[Request] = []
    while waiting or running:
        while waiting and free_slots:
            running.append(waiting.popleft())
            running[-1].slot = free_slots.pop()

        tokens, rejected = zip(*(request.next_tokens(rng) for request in running), strict=True)
        ids = np.concatenate(tokens)
        offsets = np.cumsum([0, *map(len, tokens)])
        slots = [request.slot for request in running]
        # From this count a slot forgets a rejected draft, or the request that it served before.
        past = [request.done for request in running]

        pending = layer.prefetch(
            ids, cu_seqlens=offsets, state=state, slots=slots, past_lengths=past
        )
        hidden = layer.apply(pending, earlier_layers(layer, ids))

        for b, request in enumerate(running):
            request.output.append(hidden[offsets[b] : offsets[b + 1] - rejected[b]])
            request.done += len(request.output[-1])
        free_slots += [request.slot for request in running if request.done == len(request.text)]
        running = [request for request in running if request.done < len(request.text)]


def equals_whole_run(layer: fe.Layer, request: Request) -> bool:
    whole = layer(request.text[None], earlier_layers(layer, request.text[None]))[0]
    error = np.linalg.norm(np.concatenate(request.output) - whole) / np.linalg.norm(whole)
    return bool(error <= 1e-4)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("device", nargs="?", default="cpu")
    args = parser.parse_args()
    layer = fe.Layer.load(args.checkpoint, device=args.device, dtype="float32")

    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 41, size=10).tolist()
    requests = [Request(rng.integers(layer.vocab_size - 1, size=n + 20), n) for n in lengths]
    serve(layer, requests, rng)
    layer.check()

    agreeing = sum(equals_whole_run(layer, request) for request in requests)
    print(f"{agreeing} of {len(requests)} requests equal their whole runs")
    return 0 if agreeing == len(requests) else 1


if __name__ == "__main__":
    sys.exit(main())
