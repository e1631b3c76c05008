"""Rows for CUDA from a table in host memory, beside SGLang's gathers from pinned memory."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import flash_engram as fe
from bench import OURS, Result, Settings, Skip, describe, expect_close, time_graphs
from bench.layers import FAMILIES, QWEN, Family
from bench.suites import _packages

STEPS = 4
TEXT = Path(__file__).parents[2] / "examples/data/alice.ids"
PAUSE_SECONDS = 0.005  # long enough for the gathering threads to fall asleep

Gather = Callable[[Any, Any], object]  # of the ids, and the array for their rows


def pinned_planes(folder: Path) -> list[Any]:
    """The table's codes, and any scales, as SGLang holds them."""
    import torch

    table = fe.Table.load(folder, placement="host")
    sizes = [size for size in (table.width, table.row_bytes - table.width) if size]
    planes = [torch.empty((table.rows, size), dtype=torch.uint8, pin_memory=True) for size in sizes]
    for ids in torch.arange(table.rows).split(1 << 17):
        for plane, part in zip(planes, table.lookup_stored(ids).split(sizes, 1), strict=True):
            plane[ids[0] : ids[-1] + 1] = part
    return planes


def sglang_gathers(family: Family, planes: list[Any], settings: Settings) -> dict[str, Gather]:
    width, addresses = family.row_width, [plane.data_ptr() for plane in planes]
    if family is QWEN:
        name = "_gather_ple_embedding_from_pinned_kernel"
        kernel = _packages.kernel("sglang", "srt/models/qwen4_exp.py", name, settings.scratch)
        constants = width, 0, len(planes[0]), True, 256
        return {"SGLang": lambda ids, out: kernel[(len(ids),)](*addresses, ids, out, *constants)}
    gather = _packages.module("sglang.kernels.ops.embeddings.engram_gather").engram_gather
    plain = partial(gather, *addresses, dim=width, block_size=32)
    return {"SGLang": plain, "SGLang, sorted ids": partial(plain, sort_ids=True)}


@contextmanager
def busy_cores(count: int) -> Iterator[None]:
    others = [subprocess.Popen([sys.executable, "-Sc", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for other in others:
            other.kill()
            other.wait()


class Contenders:
    def __init__(self, settings: Settings, family: Family) -> None:
        import torch

        self.settings, self.family = settings, family
        folder = family.checkpoint(settings, None if settings.quick else 8_000_000_000)
        self.table = fe.Table.load(folder, device="cuda", dtype="bfloat16", placement="host")
        self.hasher = fe.Hasher.load(folder, device="cuda")
        self.planes = pinned_planes(folder)
        self.gathers: dict[str, Gather] = {OURS: lambda ids, out: self.table.lookup(ids, out=out)}
        self.gathers |= sglang_gathers(family, self.planes, settings)
        self.text = torch.tensor([int(word) for word in TEXT.read_text().split()], device="cuda")
        self.random = np.random.default_rng()

    def draw(self, ids: Any, tokens: int, from_text: bool) -> None:
        if not from_text:
            ids.random_(self.table.rows)
            return
        # Each passage gets a vocabulary of its own, so that it repeats rows only within itself.
        for step in ids:
            passage = self.text[self.random.integers(len(self.text) - tokens) :][:tokens]
            shifted = (passage + self.random.integers(1 << 30)) % self.hasher.vocab_size
            self.hasher(shifted[None], out=step.view(1, tokens, -1))

    def measure(self, group: str, tokens: int, from_text: bool) -> Result:
        import torch

        count, seconds = tokens * self.family.heads, self.settings.seconds
        ids = torch.empty((STEPS, count), dtype=torch.int64, device="cuda")
        out = torch.empty((count, self.family.row_width), dtype=torch.bfloat16, device="cuda")
        draw = partial(self.draw, ids, tokens, from_text)
        draw()
        ours = self.table.lookup(ids[0]).float()
        calls = {}
        for name, gather in self.gathers.items():
            gather(ids[0], out.zero_())
            # SGLang's Qwen applies the table's one scale later.
            expect_close(name, ours / ours.norm(), out.float() / out.float().norm(), 0.01)
            calls[name] = partial(lambda gather, step: gather(ids[step], out), gather)
        times = time_graphs(calls, seconds, steps=STEPS, before=draw)

        def pause() -> None:
            draw()
            time.sleep(PAUSE_SECONDS)

        notes: dict[str, float | str] = {}
        if not from_text:
            alone = partial(time_graphs, {OURS: calls[OURS]}, seconds / 2)
            notes["after a pause, µs"] = alone(steps=1, before=pause)[OURS].median
            with busy_cores(self.settings.threads):
                notes["with busy cores, µs"] = alone(steps=STEPS, before=draw)[OURS].median
        hardware = f"{describe('cuda', 0)}, {self.settings.threads} CPU threads"
        return Result(group, f"{tokens} tokens", hardware, times, notes=notes)


def run(settings: Settings) -> Iterator[Result]:
    if "cuda" not in fe.devices():
        raise Skip("no CUDA device")
    sizes = (8, 256) if settings.quick else (8, 64, 256, 2048, 8192)
    for family in FAMILIES:
        contenders = None
        for kind in ("random ids", "real text"):
            group = f"Rows for CUDA from host memory, {family.title}, {kind}"
            for tokens in sizes:
                if settings.wants(group, f"{tokens} tokens"):
                    contenders = contenders or Contenders(settings, family)
                    yield contenders.measure(group, tokens, kind == "real text")
