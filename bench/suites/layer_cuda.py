"""The whole layer on CUDA in bfloat16, beside whole-layer peers and the projection alone."""

import traceback
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

import flash_engram as fe
from bench import OURS, Result, Settings, describe, expect_close, peak_cuda_bytes, time_calls
from bench.layers import DEEPSEEK, HY4, QWEN, QWEN_MOE, Case, Family, cases
from bench.suites._cuda_batch import LARGE, Batch, Ours, Step, load_layers, load_table
from bench.suites._kernel_peers import (
    BARE_BF16,
    SGLANG_BF16,
    SGLANG_FP8,
    DeepSeekPeers,
    Hy4Peers,
    Layer,
    Makers,
    QwenPeers,
)
from bench.suites._qwen_peers import transformers_layer

PEERS = {QWEN: QwenPeers, QWEN_MOE: QwenPeers, DEEPSEEK: DeepSeekPeers, HY4: Hy4Peers}

FP8 = "FlashEngram, FP8 projection"
OVERLAID = "FlashEngram, with an overlay"
EAGER = "transformers"
COMPILED = "transformers, compiled"

COMPILED_TOKENS = (64,)  # compiling takes most of a minute at each size

# The most that an answer may differ from ours. Rounding to e4m3 alone changes it by about 3%.
BFLOAT16_BOUND = 0.03
BOUNDS = {FP8: 0.1, SGLANG_FP8: 0.1}


class Contenders:
    """One family's layers, each loaded when it is first needed."""

    def __init__(self, settings: Settings, family: Family) -> None:
        self.settings, self.family = settings, family
        self.group = f"Layer, CUDA, {family.title}"
        self.failed: set[str] = set()

    @cached_property
    def _table(self) -> fe.Table:
        return load_table(self.settings, self.family)

    @cached_property
    def _layers(self) -> list[fe.Layer]:
        return load_layers(self.settings, self.family, self._table)

    @cached_property
    def _fp8_layers(self) -> list[fe.Layer]:
        return load_layers(self.settings, self.family, self._table, projection="fp8")

    @cached_property
    def _overlaid_layers(self) -> list[fe.Layer]:
        """Rows under an overlay are not FP8 codes, so their product is in bfloat16. This one adds
        zeros, which leaves the peers' answer right."""
        ids = np.arange(0, self._table.rows, 100)
        overlay = fe.Overlay(ids, np.zeros((len(ids), self._table.width), np.float32))
        table = load_table(self.settings, self.family, overlay=overlay)
        return load_layers(self.settings, self.family, table)

    @cached_property
    def _peers(self) -> Any:
        folder = self.family.checkpoint(self.settings)
        return PEERS[self.family](folder, "cuda", self.family.copies)

    @cached_property
    def _transformers(self) -> list[Layer]:
        return [transformers_layer(self._peers.weights) for _ in range(self.family.copies)]

    def _variants(self, batch: Batch) -> dict[str, Callable[[], Step]]:
        if self.family is DEEPSEEK:
            return {OVERLAID: lambda: Ours(self._overlaid_layers, batch).whole}
        return {FP8: lambda: Ours(self._fp8_layers, batch).whole}

    def _whole_peers(self, case: Case) -> Makers:
        def dense(compiled: bool, case: Case, copy: int) -> Layer:
            layer, shape = self._transformers[copy], (len(case.lengths), case.lengths[0])
            layer = torch.compile(layer, dynamic=False) if compiled else layer
            return lambda ids, hidden: layer(ids.view(shape), hidden.view(*shape, -1))

        peers: Makers = self._peers.layers()
        if self.family is QWEN and case.is_uniform and case.tokens <= LARGE:
            peers[EAGER] = partial(dense, False)
            if case.tokens in COMPILED_TOKENS and self.settings.compile:
                peers[COMPILED] = partial(dense, True)
        return peers

    def _steps(self, make: Callable[[Case, int], Layer], batch: Batch) -> Step:
        layers = [make(batch.case, step % self.family.copies) for step in range(batch.steps)]
        return lambda step: layers[step](batch.fresh.ids[step], batch.hidden[step])

    def _scratch_bytes(self, call: Step) -> int:
        """A captured call has scratch of its own, whatever larger calls came before it."""
        graph = torch.cuda.CUDAGraph()

        def capture() -> None:
            with torch.cuda.graph(graph):
                call(0)

        self._layers[0].check()  # also frees the scratch of the last case's graphs
        return peak_cuda_bytes(capture)

    def measure(self, case: Case) -> Iterator[Result]:
        layers = self._layers
        batch = Batch(self.family, case)
        calls: dict[str, Step] = {OURS: Ours(layers, batch).whole}
        term = batch.term(calls[OURS])
        peak = {OURS: self._scratch_bytes(calls[OURS])}
        notes: dict[str, float | str] = {}

        peers, projections = self._whole_peers(case), self._peers.projections()
        others = self._variants(batch)
        for name, make in (peers | projections).items():
            others[name] = partial(self._steps, make, batch)
        for name in filter(self.settings.races, others):
            try:
                call = others[name]()
                if name in projections:
                    call(0)
                else:
                    bound = BOUNDS.get(name, BFLOAT16_BOUND)
                    error = expect_close(name, term, batch.term(call), bound)
                    if name in BOUNDS:
                        notes[f"error of {name}"] = error
                # Below that size, the gaps in PyTorch's blocks hold all that a peer needs.
                if name in peers and case.tokens >= LARGE:
                    peak[name] = peak_cuda_bytes(partial(call, 0))
                calls[name] = call
            except Exception:
                traceback.print_exc()
                notes[name] = "failed"
                self.failed.add(name)

        times = batch.time(calls, self.settings.seconds)
        if EAGER in calls:
            plain = {name: partial(calls[name], 0) for name in (OURS, EAGER)}
            waits: dict[str, Any] = {"before": batch.fresh, "wait": torch.cuda.synchronize}
            for name, time in time_calls(plain, self.settings.seconds / 4, **waits).items():
                notes[f"{name} without a graph, µs"] = time.median

        hardware, overlaid = describe("cuda", 0), times.pop(OVERLAID, None)
        # Only a product in bfloat16 has a measured roofline.
        floor = None if self.family is DEEPSEEK else self.family.floor_us("cuda", case.tokens)
        roles: dict[str, Any] = {"peers": list(peers), "projections": list(projections)}
        yield Result(self.group, case.name, hardware, times, floor, peak, notes, **roles)
        if overlaid:
            kept = {name: times[name] for name in (SGLANG_BF16, BARE_BF16) if name in times}
            group = f"{self.group} with an overlay"
            yield Result(group, case.name, hardware, {OURS: overlaid} | kept, **roles)


def run(settings: Settings) -> Iterator[Result]:
    failed: list[str] = []
    for family in PEERS:
        contenders = Contenders(settings, family)
        for case in cases(settings):
            if settings.wants(contenders.group, case.name):
                yield from contenders.measure(case)
        failed += (f"{name} for {family.title}" for name in sorted(contenders.failed))
    if failed:
        raise RuntimeError(f"these failed, and are missing from the results: {'; '.join(failed)}")
