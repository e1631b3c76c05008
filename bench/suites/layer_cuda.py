"""The whole layer on CUDA in bfloat16, beside whole-layer peers and the projection alone."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import flash_engram as fe
from bench import (
    OURS,
    Result,
    Settings,
    describe,
    expect_close,
    peak_cuda_bytes,
    time_calls,
)
from bench.layers import FAMILIES, QWEN, Case, Family, cases
from bench.suites._cuda_batch import COPIES, LARGE, Batch, Ours, Step, load_layers
from bench.suites._qwen_peers import QwenWeights, transformers_layer
from bench.suites._vllm import load_kernels, vllm_layer

FP8 = "FlashEngram, FP8 projection"
BARE = "projection alone, cuBLAS"
VLLM = "vLLM's kernels"
EAGER = "transformers"
COMPILED = "transformers, compiled"

COMPILED_TOKENS = (64,)  # compiling takes most of a minute at each size


class Contenders:
    """One family's layers, each loaded when it is first needed."""

    def __init__(self, settings: Settings, family: Family) -> None:
        self.settings, self.family = settings, family

    @cached_property
    def layers(self) -> list[fe.Layer]:
        return load_layers(self.settings, self.family)

    @cached_property
    def _fp8_layers(self) -> list[fe.Layer]:
        return load_layers(self.settings, self.family, projection="fp8")

    @cached_property
    def _weights(self) -> QwenWeights:
        return QwenWeights(QWEN.checkpoint(self.settings), "cuda")

    @cached_property
    def _projections(self) -> Any:
        import torch

        if self.family is not QWEN:
            return torch.randn(1, *self.family.projection, dtype=torch.bfloat16, device="cuda")
        parts = [self._weights.tensors[f"{name}_proj.weight"] for name in ("key", "value")]
        return torch.cat(parts).repeat(COPIES, 1, 1)

    @cached_property
    def _transformers(self) -> list[Callable[[Any, Any], Any]]:
        return [transformers_layer(self._weights) for _ in range(COPIES)]

    @cached_property
    def _vllm_kernels(self) -> Any:
        return self.settings.vllm and load_kernels(self.settings.vllm)

    def _bare(self, batch: Batch) -> Step:
        import torch

        rows = batch.hidden.new_empty((batch.case.tokens, self.family.projection[1])).normal_()
        weights = self._projections
        return lambda step: torch.nn.functional.linear(rows, weights[step % len(weights)])

    def _qwen_peers(self, batch: Batch) -> dict[str, Step]:
        import torch

        ids, hidden, case = batch.fresh.ids, batch.hidden, batch.case
        peers: dict[str, Step] = {}
        if self._vllm_kernels:
            vllm = vllm_layer(self._vllm_kernels, self._weights, case)
            peers[VLLM] = lambda i: vllm(ids[i], hidden[i], self._projections[i % COPIES])

        def dense(layers: list[Callable[[Any, Any], Any]], i: int) -> Any:
            shape = (batch.sequences, case.lengths[0])
            return layers[i % COPIES](ids[i].view(shape), hidden[i].view(*shape, -1))

        if len(set(case.lengths)) == 1 and case.tokens <= LARGE:
            peers[EAGER] = partial(dense, self._transformers)
        if EAGER in peers and case.tokens in COMPILED_TOKENS and not self.settings.quick:
            compiled = [torch.compile(layer, dynamic=False) for layer in self._transformers]
            peers[COMPILED] = partial(dense, compiled)
        return peers

    def measure(self, group: str, case: Case) -> Result:
        import torch

        layers = self.layers
        batch = Batch(self.family, case)
        calls: dict[str, Step] = {OURS: Ours(layers, batch).whole}
        term = batch.term(calls[OURS])
        # A captured call has scratch of its own, whatever larger calls came before it.
        graph = torch.cuda.CUDAGraph()

        def capture() -> None:
            with torch.cuda.graph(graph):
                calls[OURS](0)

        layers[0].check()  # also frees the scratch of the last case's graphs
        peak = {OURS: peak_cuda_bytes(capture)}
        notes: dict[str, float | str] = {}
        if self.family is QWEN:
            calls[FP8] = Ours(self._fp8_layers, batch).whole
            notes["error of FP8"] = expect_close(FP8, batch.term(calls[FP8]), term, 0.1)
            for name, peer in self._qwen_peers(batch).items():
                expect_close(name, term, batch.term(peer), 0.03)
                # Below that size, the gaps in PyTorch's blocks hold all that a peer needs.
                if case.tokens >= LARGE:
                    peak[name] = peak_cuda_bytes(partial(peer, 0))
                calls[name] = peer
        times = batch.time(calls | {BARE: self._bare(batch)}, self.settings.seconds)
        if EAGER in calls:
            plain = {name: partial(calls[name], 0) for name in (OURS, EAGER)}
            waits: dict[str, Any] = {"before": batch.fresh, "wait": torch.cuda.synchronize}
            for name, time in time_calls(plain, self.settings.seconds / 4, **waits).items():
                notes[f"{name} without a graph, µs"] = time.median
        floor = self.family.floor_us("cuda", case.tokens)
        return Result(group, case.name, describe("cuda", 0), times, floor, peak, notes)


def run(settings: Settings) -> Iterator[Result]:
    for family in FAMILIES:
        contenders, group = Contenders(settings, family), f"Layer, CUDA, {family.title}"
        for case in cases(settings):
            if settings.wants(group, case.name):
                yield contenders.measure(group, case)
