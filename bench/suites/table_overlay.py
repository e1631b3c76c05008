"""What an overlay of 100,000 rows adds to a lookup."""

import functools
from collections.abc import Iterator
from tempfile import TemporaryDirectory

import numpy as np

import flash_engram as fe
from bench import OURS, FreshIds, Result, Settings, describe, time_calls, time_graphs
from bench.layers import QWEN

ROWS = 100_000
STEPS = 4


def on_cuda(tables: dict[str, fe.Table], count: int, seconds: float) -> dict:
    import torch

    fresh = FreshIds((len(tables), STEPS, count), next(iter(tables.values())).rows, "cuda")
    out = torch.empty((count, QWEN.row_width), dtype=torch.bfloat16, device="cuda")

    def look_up(table: fe.Table, index: int, step: int) -> None:
        table.lookup(fresh.ids[index, step], out=out)

    calls = {name: functools.partial(look_up, t, i) for i, (name, t) in enumerate(tables.items())}
    return time_graphs(calls, seconds, steps=STEPS, before=fresh)


def on_cpu(tables: dict[str, fe.Table], count: int, seconds: float) -> dict:
    fresh = FreshIds((count,), next(iter(tables.values())).rows)
    out = np.empty((count, QWEN.row_width), "bfloat16")
    calls = {
        name: functools.partial(table.lookup, fresh.ids, out=out) for name, table in tables.items()
    }
    return time_calls(calls, seconds, before=fresh)


def run(settings: Settings) -> Iterator[Result]:
    rng = np.random.default_rng(0)
    size = 200 << 20 if settings.quick else 4 << 30
    with TemporaryDirectory(dir=settings.scratch) as folder:
        fe.synth(folder, table_bytes=size, progress=False)
        for device in ("cpu", "cuda") if "cuda:0" in fe.devices() else ("cpu",):
            load = functools.partial(
                fe.Table.load, folder, device=device, placement="device", threads=settings.threads
            )
            plain = load()
            ids = rng.choice(plain.rows, ROWS, replace=False)
            overlay = fe.Overlay(ids, rng.standard_normal((ROWS, plain.width), np.float32))
            tables = {OURS: load(overlay=overlay), "Without the overlay": plain}
            for tokens in (2048,) if settings.quick else (64, 2048, 8192):
                group = f"A lookup with an overlay of {ROWS:,} rows on {device}"
                if settings.wants(group, f"{tokens} tokens"):
                    time = on_cuda if device == "cuda" else on_cpu
                    times = time(tables, tokens * QWEN.heads, settings.seconds)
                    yield Result(
                        group, f"{tokens} tokens", describe(device, settings.threads), times
                    )
