"""A table of Qwen3.8-Flash-Next's full 51 GB, on the GPU and on the host."""

import gc
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

import flash_engram as fe
from bench import (
    OURS,
    FreshIds,
    Result,
    Settings,
    Skip,
    describe,
    expect_close,
    peak_cuda_bytes,
    peak_host_bytes,
    time_graphs,
)
from bench.layers import QWEN
from bench.suites._sparse import sparse_table

STEPS = 4


def time_lookups(layer: fe.Layer, tokens: int, seconds: float) -> dict[str, Any]:
    import torch

    fresh = FreshIds((STEPS, tokens * QWEN.heads), layer.table_rows, "cuda")
    out = torch.empty((tokens * QWEN.heads, QWEN.row_width), dtype=torch.bfloat16, device="cuda")

    calls = {OURS: lambda step: layer.lookup(fresh.ids[step], out=out)}
    return time_graphs(calls, seconds, steps=STEPS, before=fresh)


def time_layer(layer: fe.Layer, tokens: int, seconds: float) -> float:
    import torch

    fresh = FreshIds((STEPS, 1, tokens), QWEN.vocab_size, "cuda")
    hidden = torch.randn((1, tokens, QWEN.streams * QWEN.width), device="cuda").bfloat16()
    out = torch.empty_like(hidden)
    calls = {OURS: lambda step: layer(fresh.ids[step], hidden, out=out)}
    return time_graphs(calls, seconds, steps=STEPS, before=fresh)[OURS].median


def load(table: Any, placement: str) -> tuple[fe.Layer, dict[str, float | str]]:
    layers = []

    def call() -> None:
        layers.append(fe.Layer.load(table.path.parent, None, "cuda", "bfloat16", placement))

    on_gpu = []
    start = time.perf_counter()
    try:
        on_host = peak_host_bytes(lambda: on_gpu.append(peak_cuda_bytes(call)))
    except MemoryError as error:
        raise Skip(str(error)) from None
    seconds = time.perf_counter() - start
    return layers[0], {"load, s": seconds, "host, GB": on_host / 1e9, "GPU, GB": on_gpu[0] / 1e9}


def measure(table: Any, placement: str, group: str, settings: Settings) -> Iterator[Result]:
    ids, hidden = table.model.inputs(np.random.default_rng(0), (1, 4), "bfloat16")
    rows = int(table.model.sizes.sum())
    edges = np.array([0, 2_500_011, 2_500_012, 2**31 // 160, 2**32 // 160, rows - 1]) % rows
    planted = np.concatenate([edges, table.model.row_ids(ids).ravel()])
    table.plant(planted)

    layer, notes = load(table, placement)
    for asked in (planted, np.tile(planted, 100)):  # few are read in place, and many gathered
        np.testing.assert_array_equal(layer.lookup(asked).astype(np.float32), table[asked])
    expected = hidden.astype(np.float64) + table.model.term(ids, hidden)
    expect_close("the float64 model", layer(ids, hidden), expected, 1e-2)

    for tokens in (1, 2048) if settings.quick else (1, 64, 256, 2048, 8192):
        if settings.wants(group, f"{tokens} tokens"):
            times = time_lookups(layer, tokens, settings.seconds)
            notes["whole layer, µs"] = time_layer(layer, tokens, settings.seconds / 2)
            hardware = f"{describe('cuda', 0)}, {settings.threads} CPU threads"
            yield Result(group, f"{tokens} tokens", hardware, times, notes=notes)
            notes = {}
    gc.collect()
    layer.check()  # lets go of the ended graphs, which would keep the table loaded


def run(settings: Settings) -> Iterator[Result]:
    if not any(name.startswith("cuda") for name in fe.devices()):
        raise Skip("no CUDA device")
    with sparse_table(
        settings, 25_000 if settings.quick else 20_000_000, width=QWEN.width
    ) as table:
        for placement in ("host", "device"):
            group = f"Rows for CUDA from a {placement} table"
            if settings.wants(group) or settings.wants(group, "8192 tokens"):
                yield from measure(table, placement, group, settings)
