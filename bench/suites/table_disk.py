"""Rows from a 4 GB file of random bytes, beside page faults on the same file and beside fio."""

import json
import mmap
import os
import shutil
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import flash_engram as fe
from bench import OURS, Result, Settings, describe, time_calls
from bench.layers import QWEN
from bench.suites._sparse import sparse_table

GROUP = "Table on disk"
TEXT = Path(__file__).parents[2] / "examples/data/alice.ids"


class PageFaults:
    """Indexes a mapping of the file on each of the threads."""

    def __init__(self, table: Any, rows: int, threads: int, advice: int) -> None:
        with table.path.open("rb") as file:
            self.mapping = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self.mapping.madvise(advice)
        self._rows = np.ndarray((rows, QWEN.row_width), np.uint8, self.mapping, table.start)
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)

    def __call__(self, ids: np.ndarray) -> np.ndarray:
        take = partial(self._rows.take, axis=0)
        return np.concatenate(list(self._pool.map(take, np.array_split(ids, self._threads))))


def fill(table: Any, size: int) -> None:
    random = np.random.default_rng(0).bit_generator
    with table.path.open("r+b") as file:
        file.seek(table.start)
        for done in range(0, size, 1 << 26):
            file.write(random.random_raw(1 << 23).view(np.uint8)[: size - done].data)
        file.flush()
        os.fsync(file.fileno())


def evict(path: Path, peers: dict[str, PageFaults]) -> None:
    for peer in peers.values():
        peer.mapping.madvise(mmap.MADV_DONTNEED)  # a page that is mapped would stay
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fio_us_per_read(path: Path, settings: Settings) -> float | None:
    """Direct random reads of one page, with as many threads and as deep a queue as ours."""
    if not shutil.which("fio"):
        return None
    options = (
        "--name=limit --readonly --rw=randread --bs=4k --direct=1 --ioengine=libaio --iodepth=256 "
        "--iodepth_batch_submit=64 --iodepth_batch_complete_max=256 --norandommap --time_based "
        f"--group_reporting --output-format=json --numjobs={settings.threads} "
        f"--runtime={round(settings.seconds * 1000)}ms --filename={path.name}"
    )
    report = json.loads(subprocess.check_output(["fio", *options.split()], cwd=path.parent))
    return 1e6 / float(report["jobs"][0]["read"]["iops"])


class Bench:
    def __init__(self, table: Any, settings: Settings) -> None:
        self.table, self.settings = table, settings
        self.uncached = fe.Layer.load(table.path.parent, table="disk", cache_bytes=0)
        self.peers = {
            name: PageFaults(table, self.uncached.table_rows, settings.threads, advice)
            for name, advice in (
                ("page faults", mmap.MADV_NORMAL),
                ("MADV_RANDOM", mmap.MADV_RANDOM),
            )
        }
        self.random = np.random.default_rng()
        self.text = np.array(TEXT.read_text().split(), np.int64)

    def row_ids(self, kind: str, tokens: int) -> Any:
        if kind == "text":
            ids = self.text[self.random.integers(len(self.text) - tokens) :][:tokens]
        else:
            ids = self.random.integers(QWEN.vocab_size, size=tokens)
        return self.uncached.row_ids(ids[None]).ravel()

    def measure(self, state: str, kind: str, tokens: int) -> dict[str, Any]:
        layer = self.uncached
        if state == "row cache":
            layer = fe.Layer.load(self.table.path.parent, table="disk")
        ids = self.row_ids(kind, tokens)
        out = layer.lookup_stored(ids)
        np.testing.assert_array_equal(out, self.peers["MADV_RANDOM"](ids))

        def before() -> None:
            ids[:] = self.row_ids(kind, tokens)
            if state == "cold":
                evict(self.table.path, self.peers)
            elif state == "row cache":
                layer.lookup_stored(ids, out=out)

        peers = {name: partial(peer, ids) for name, peer in self.peers.items()}
        calls = {OURS: partial(layer.lookup_stored, ids, out=out), **peers}
        times = time_calls(calls, self.settings.seconds, before=before)
        distinct = np.mean([len(np.unique(self.row_ids(kind, tokens))) for _ in range(10)])
        per_read = fio_us_per_read(self.table.path, self.settings) if state == "cold" else None
        return {
            "times": times,
            "floor_us": per_read and per_read * distinct,
            "notes": {"distinct rows": distinct, "µs a row": times[OURS].median / len(ids)},
        }


def run(settings: Settings) -> Iterator[Result]:
    prefill = 256 if settings.quick else 2048
    cases = {
        f"{state}, {kind} {tokens}": (state, kind, tokens)
        for state, kind, tokens in (
            ("cold", "random", prefill),
            ("cold", "text", prefill),
            ("cold", "random", 1),
            ("page cache", "random", prefill),
            ("row cache", "random", prefill),
        )
    }
    cases = {name: case for name, case in cases.items() if settings.wants(GROUP, name)}
    if not cases:
        return
    with sparse_table(settings, 25_000 if settings.quick else 1_562_500) as table:
        bench = Bench(table, settings)
        fill(table, bench.uncached.table_bytes)
        for name, case in cases.items():
            if case[0] != "cold":
                with table.path.open("rb") as file:
                    while file.read(1 << 24):
                        pass
            yield Result(GROUP, name, describe("cpu", settings.threads), **bench.measure(*case))
