"""The whole layer on the CPU in bfloat16, beside whole-layer peers and the projection alone."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import flash_engram as fe
from bench import (
    OURS,
    CacheFlusher,
    FreshIds,
    Result,
    Settings,
    Timing,
    describe,
    expect_close,
    peak_host_bytes,
    time_calls,
)
from bench.layers import FAMILIES, QWEN, Case, Family, cases
from bench.suites._bare_projection import bare_projections, normal, pytorch_dtype
from bench.suites._qwen_peers import OnnxLayer, QwenWeights, transformers_layer

FP8 = "FlashEngram, FP8 projection"
ONNX = "ONNX Runtime, float32"

# These are also run on fewer threads.
SCALING_CASES = ("decode 1", "decode 64", "prefill 2048")

# Beyond this, the peers' arrays and the check of the answers take tens of GB.
MOST_COMPARED_TOKENS = 8192

# A contender is left out of a case in which one of its calls would take longer.
LONGEST_CALL_US = 5e6

Calls = dict[str, Callable[[], object]]


def dense_batches(case: Case, ids: Any, hidden: Any) -> list[tuple[Any, Any]]:
    """Views of ids (B, S) and a hidden state (B, S, C * D) for each run of sequences of one length.

    The peers take no packed batches, and padding would cost them more than a few calls.
    """
    batches, begin = [], 0
    for length, run in groupby(case.lengths):
        end = begin + sum(run)
        rows = hidden[begin:end].reshape(-1, length, hidden.shape[1])
        batches.append((ids[begin:end].reshape(-1, length), rows))
        begin = end
    return batches


def call_all(calls: Iterable[Callable[[], object]]) -> None:
    for call in calls:
        call()


class Work:
    """One case's arrays."""

    def __init__(self, family: Family, case: Case) -> None:
        self.case = case
        self.fresh = FreshIds((case.tokens,), family.vocab_size)
        self.hidden = normal(case.tokens, family.streams * family.width).mul_(0.125)
        self.out = self.hidden.clone()

    def call(self, layer: fe.Layer) -> Callable[[], object]:
        """With a new state, which then carries on from call to call."""
        state = layer.new_state(len(self.case.lengths))
        options = {"cu_seqlens": self.case.cu_seqlens, "state": state, "out": self.out}
        return partial(layer, self.fresh.ids, self.hidden, **options)

    def term(self) -> Any:
        """The memory term of the last call."""
        return self.out.float() - self.hidden


class Contenders:
    """One family's layers, each loaded when it is first needed."""

    def __init__(self, settings: Settings, family: Family) -> None:
        self.settings, self.family = settings, family
        self._flush = CacheFlusher()
        self._us_a_token: dict[str, float] = {}

    def _load(self, **options: Any) -> fe.Layer:
        folder = self.family.checkpoint(self.settings)
        return fe.Layer.load(folder, dtype="bfloat16", table="host", **options)

    @cached_property
    def _layer(self) -> fe.Layer:
        return self._load()

    @cached_property
    def _fp8_layer(self) -> fe.Layer:
        return self._load(projection="fp8")

    @cached_property
    def _weights(self) -> QwenWeights:
        return QwenWeights(QWEN.checkpoint(self.settings))

    @cached_property
    def _transformers(self) -> dict[str, Callable[[Any, Any], Any]]:
        import torch

        eager = transformers_layer(self._weights, pytorch_dtype())
        name = f"transformers, {pytorch_dtype()}"
        if not self.settings.compile:
            return {name: eager}
        return {name: eager, f"{name}, compiled": torch.compile(eager, dynamic=False)}

    @cached_property
    def _onnx(self) -> OnnxLayer | None:
        import onnxruntime

        has_operators = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 31)
        return OnnxLayer(self._weights, self.settings.threads) if has_operators else None

    def affords(self, name: str, case: Case) -> bool:
        return self._us_a_token.get(name, 0) * case.tokens < LONGEST_CALL_US

    def _peers(self, case: Case, ids: Any, hidden: Any, ours: Any) -> Calls:
        """Each is checked against `ours`, the memory term."""
        import torch

        torch.compiler.reset()  # past eight shapes it would quietly stop compiling
        batches = dense_batches(case, ids, hidden.to(getattr(torch, pytorch_dtype())))
        calls: Calls = {}
        for name, layer in self._transformers.items():
            if self.affords(name, case):
                parts = [partial(layer, torch.from_numpy(i), h) for i, h in batches]
                calls[name] = partial(call_all, parts)
                terms = [(part() - h).ravel() for part, (_, h) in zip(parts, batches, strict=True)]
                expect_close(name, ours, torch.cat(terms), 0.03)
        if self._onnx and self.affords(ONNX, case):
            wide = hidden.float().numpy()
            out = wide.copy()
            arrays = zip(dense_batches(case, ids, wide), dense_batches(case, ids, out), strict=True)
            calls[ONNX] = partial(call_all, [self._onnx.bind(i, h, o) for (i, h), (_, o) in arrays])
            calls[ONNX]()
            expect_close(ONNX, ours, out - wide, 0.03)
        return calls

    def _time(self, calls: Calls, work: Work) -> dict[str, Timing]:
        def before() -> None:
            work.fresh()
            self._flush()

        return time_calls(calls, self.settings.seconds, before=before)

    def measure_fp8(self, group: str, case: Case) -> Result:
        """The two alone, so that each follows the other. A call's time depends on what ran before
        it by more than they differ."""
        work = Work(self.family, case)
        calls = {OURS: work.call(self._layer), FP8: work.call(self._fp8_layer)}
        calls[OURS]()
        term = work.term()
        calls[FP8]()
        error = expect_close(FP8, work.term(), term, 0.1)
        hardware = describe("cpu", self.settings.threads)
        return Result(group, case.name, hardware, self._time(calls, work), notes={"error": error})

    def measure(self, group: str, name: str, case: Case, threads: int, whole: bool) -> Result:
        """`whole` adds the peers, the limit and the memory."""
        family, work = self.family, Work(self.family, case)
        calls = {OURS: work.call(self._layer)}
        notes: dict[str, float | str] = {}
        peak = {OURS: peak_host_bytes(calls[OURS])}
        if whole and family is QWEN and case.tokens <= MOST_COMPARED_TOKENS:
            calls |= self._peers(case, work.fresh.ids, work.hidden, work.term())

        with bare_projections(family, case.tokens, threads) as bare:
            calls |= {side: call for side, call in bare.items() if self.affords(side, case)}
            times = self._time(calls, work)
        if case.tokens >= 64:
            self._us_a_token |= {side: time.median / case.tokens for side, time in times.items()}
        if bare_times := [times[side].median for side in bare if side in times]:
            notes["our time over the faster projection"] = times[OURS].median / min(bare_times)
        if not whole:
            return Result(group, name, describe("cpu", self.settings.threads), times, notes=notes)
        floor = family.floor_us("cpu", case.tokens)
        return Result(group, name, describe("cpu", threads), times, floor, peak, notes)


def _scaling(contenders: Contenders) -> Iterator[Result]:
    import torch

    settings, group = contenders.settings, "Layer by threads, CPU"
    counts = {min(2**i, settings.threads) for i in range(settings.threads.bit_length() + 1)}
    for case in (case for case in cases(settings) if case.name in SCALING_CASES):
        for threads in sorted(counts):
            if settings.wants(group, name := f"{case.name} on {threads}"):
                fe.set_num_threads(threads)
                torch.set_num_threads(threads)
                yield contenders.measure(group, name, case, threads, whole=False)
    fe.set_num_threads(settings.threads)
    torch.set_num_threads(settings.threads)


def _fp8(contenders: Contenders) -> Iterator[Result]:
    settings, group = contenders.settings, "FP8 projection, CPU"
    for case in cases(settings):
        if settings.wants(group, case.name) and case.tokens <= MOST_COMPARED_TOKENS:
            yield contenders.measure_fp8(group, case)


def run(settings: Settings) -> Iterator[Result]:
    for family in FAMILIES:
        contenders, group = Contenders(settings, family), f"Layer, CPU, {family.title}"
        for case in cases(settings):
            if settings.wants(group, case.name) and contenders.affords(OURS, case):
                yield contenders.measure(group, case.name, case, settings.threads, whole=True)
        if family is QWEN:
            yield from _scaling(contenders)
            yield from _fp8(contenders)  # DeepSeek's projection is FP8 already
