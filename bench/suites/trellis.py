"""Trellis codes: making a table, and reading one beside FP8."""

import functools
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import flash_engram as fe
from bench import OURS, FreshIds, Result, Settings, Timing, describe, time_calls
from bench.layers import QWEN, cases
from bench.suites._cuda_batch import Batch, Ours, Step

FP8 = "The same rows in FP8"


def encoding(settings: Settings, device: str) -> Iterator[Result]:
    """From file to file. The source is Qwen's shape in bfloat16, in the page cache."""
    group = f"Encoding a trellis table on {device}"
    size = 4_000_000_000 if device == "cuda" and not settings.quick else 200_000 * settings.threads
    wanted = [bits for bits in (2, 4) if settings.wants(group, f"{bits} bits")]
    with TemporaryDirectory(dir=settings.scratch) as folder:
        if wanted:
            fe.synth(folder, table_type="bf16", table_bytes=size, progress=False)
        for bits in wanted:
            start = time.perf_counter()
            target = Path(folder) / f"trellis{bits}"
            report = fe.convert(folder, target, target.name, device=device, progress=False)
            seconds = time.perf_counter() - start
            notes: dict[str, float | str] = {
                "million values a second": report.source_table_bytes / 2 / seconds / 1e6,
                "relative error": report.relative_error,
            }
            times = {OURS: Timing.of([seconds * 1e6])}
            hardware = describe(device, settings.threads)
            yield Result(group, f"{bits} bits", hardware, times, notes=notes)


def random_table(settings: Settings, bits: int) -> Path:
    """EXL3's file for the checkpoint of QWEN. Any bits are codes of normal values."""
    layer = fe.inspect(QWEN.checkpoint(settings))["layers"][0]
    path = settings.scratch / f"trellis{bits}-{layer['table_rows']}.safetensors"
    if not path.exists():
        rng = np.random.default_rng(0)
        shape = layer["table_rows"], 1 + QWEN.row_width * bits // 16
        words = rng.integers(-(2**15), 2**15, shape, np.int16)
        words[:, 0] = np.float16(1).view(np.int16)
        tensors = {
            "table.trellis": words,
            "table.head_bias": rng.standard_normal((QWEN.heads, QWEN.row_width)).astype("float16"),
            "table.head_offsets": np.cumsum([0, *layer["head_sizes"][:-1]]),
        }
        marks = {"format": "exl3_ngram_trellis", "version": "1", "codebook": "mul1", "K": str(bits)}
        save_file(tensors, path, marks)
    return path


def tables(settings: Settings, device: str, bits: int) -> dict[str, fe.Table]:
    paths = {OURS: random_table(settings, bits), FP8: QWEN.checkpoint(settings)}
    options: dict[str, Any] = {
        "dtype": "bfloat16",
        "placement": "device",
        "threads": settings.threads,
    }
    return {name: fe.Table.load(path, device=device, **options) for name, path in paths.items()}


def cpu_lookups(settings: Settings) -> Iterator[Result]:
    for bits in (2, 5):
        group = f"A lookup from a trellis table of {bits} bits on cpu"
        sizes = [tokens for tokens in (1, 64, 2048) if settings.wants(group, f"{tokens} tokens")]
        both = tables(settings, "cpu", bits) if sizes else {}
        for tokens in sizes:
            fresh = FreshIds((tokens * QWEN.heads,), both[OURS].rows)
            out = np.empty((tokens * QWEN.heads, QWEN.row_width), "bfloat16")
            calls = {n: functools.partial(t.lookup, fresh.ids, out=out) for n, t in both.items()}
            times = time_calls(calls, settings.seconds, before=fresh)
            yield Result(group, f"{tokens} tokens", describe("cpu", settings.threads), times)


def cuda_layers(settings: Settings) -> Iterator[Result]:
    group = "The layer with a trellis table of 2 bits on cuda"
    wanted = [case for case in cases(settings) if settings.wants(group, case.name)]
    load = functools.partial(fe.Layer.load, QWEN.checkpoint(settings), None, "cuda", "bfloat16")
    layers = {
        name: [load(table) for _ in range(QWEN.copies)]
        for name, table in (tables(settings, "cuda", 2) if wanted else {}).items()
    }
    for case in wanted:
        batch = Batch(QWEN, case)
        calls: dict[str, Step] = {
            name: Ours(copies, batch).whole for name, copies in layers.items()
        }
        yield Result(group, case.name, describe("cuda", 1), batch.time(calls, settings.seconds))


def run(settings: Settings) -> Iterator[Result]:
    yield from cpu_lookups(settings)
    yield from encoding(settings, "cpu")
    if "cuda" in fe.devices():
        yield from cuda_layers(settings)
        yield from encoding(settings, "cuda")
