"""A case's arrays on the GPU, and our layer's calls for them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import flash_engram as fe
from bench import FreshIds, Settings, Skip, Timing, time_graphs
from bench.layers import Case, Family

STEPS = 8
LARGE = 8192  # tokens; above this there is room for only two steps

Step = Callable[[int], Any]


def load_table(settings: Settings, family: Family, **options: Any) -> fe.Table:
    if "cuda" not in fe.devices():
        raise Skip("no CUDA device")
    return fe.Table.load(family.checkpoint(settings), device="cuda", placement="device", **options)


def load_layers(
    settings: Settings, family: Family, table: fe.Table, **options: Any
) -> list[fe.Layer]:
    folder = family.checkpoint(settings)
    options |= {"device": "cuda", "dtype": "bfloat16", "table": table}
    return [fe.Layer.load(folder, **options) for _ in range(family.copies)]


class Batch:
    """A case's arrays, all on the GPU as an engine has them. Each step has ids of its own."""

    def __init__(self, family: Family, case: Case) -> None:
        import torch

        self.case, self.sequences = case, len(case.lengths)
        self.steps = 2 if case.tokens > LARGE else STEPS
        self.fresh = FreshIds((self.steps, case.tokens), family.vocab_size, "cuda")
        shape = (self.steps, case.tokens, family.streams * family.width)
        self.hidden = torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=0.125)
        self.out = torch.empty_like(self.hidden)
        self.layout = {
            "cu_seqlens": torch.tensor(case.cu_seqlens, device="cuda"),
            "slots": torch.arange(self.sequences, dtype=torch.int32, device="cuda"),
        }

    def term(self, call: Step) -> Any:
        """What the first step adds to the hidden state, in up to 256 of its tokens."""
        tokens = slice(None, None, -(-self.case.tokens // 256))
        return call(0).reshape_as(self.hidden[0])[tokens].float() - self.hidden[0, tokens]

    def time(self, calls: dict[str, Step], seconds: float) -> dict[str, Timing]:
        return time_graphs(calls, seconds, steps=self.steps, before=self.fresh)


class Ours:
    """Our layer's calls for one batch, each step with a copy of the layer and a state."""

    def __init__(self, layers: list[fe.Layer], batch: Batch) -> None:
        self._batch = batch
        self._layers = [layers[step % len(layers)] for step in range(batch.steps)]
        self._states = [layer.new_state(batch.sequences) for layer in self._layers]

    def whole(self, step: int) -> Any:
        batch = self._batch
        arrays = batch.fresh.ids[step], batch.hidden[step]
        layer, state = self._layers[step], self._states[step]
        return layer(*arrays, state=state, out=batch.out[step], **batch.layout)

    def prefetch(self, step: int) -> Callable[[], Any]:
        """Returns the apply."""
        batch, layer = self._batch, self._layers[step]
        pending = layer.prefetch(batch.fresh.ids[step], state=self._states[step], **batch.layout)
        return partial(layer.apply, pending, batch.hidden[step], out=batch.out[step])
