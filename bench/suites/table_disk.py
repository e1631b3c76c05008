"""Rows from a file of 8 GB, cached and cold, beside a host table, a mapping, vLLM's reader and fio.

Our lookups dequantize their rows. The mapping and vLLM's reader only gather the stored bytes.
"""

import mmap
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import flash_engram as fe
from bench import OURS, Result, Settings, Skip, describe, time_calls, time_graphs
from bench.layers import FAMILIES, Family
from bench.memory import status_bytes
from bench.suites._disk_peers import Mapping, VllmReader, fio_us_per_read, pages_of, planes_of

TEXT = Path(__file__).parents[2] / "examples/data/alice.ids"
CACHE_BYTES = 256 << 20  # the default

Call = Callable[[], Any]
Gather = Callable[[np.ndarray], list[list[np.ndarray]]]  # from ids to blocks of stored rows


def read_through(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        buffer = bytearray(1 << 24)
        while file.readinto(buffer):
            pass


class Prompts:
    """Each call fills `ids` with the row ids of a prompt whose rows no earlier one had."""

    def __init__(self, hasher: fe.Hasher, kind: str, tokens: int) -> None:
        self._hasher = hasher
        self._text = np.fromfile(TEXT, np.int64, sep=" ") if kind == "text" else None
        self._tokens = tokens
        self._random = np.random.default_rng()
        self.ids = np.empty(tokens * hasher.heads, np.int64)
        self()

    def __call__(self) -> None:
        size = self._hasher.vocab_size
        tokens = self._random.integers(size, size=self._tokens)
        if self._text is not None:
            # A shift of the vocabulary gives new n-grams, which repeat as the text's do.
            start = self._random.integers(len(self._text) - self._tokens)
            tokens = (self._text[start : start + self._tokens] + tokens[0]) % size
        self.ids[:] = self._hasher(tokens[None]).ravel()


def lookup(table: fe.Table, ids: Any) -> Call:
    return partial(table.lookup, ids, out=table.lookup(ids))


class Bench:
    """One family's file. Each state of the file is a method, which gives a Result's fields."""

    def __init__(self, family: Family, settings: Settings, most_tokens: int) -> None:
        self.settings = settings
        self.folder = family.checkpoint(settings, None if settings.quick else 8_000_000_000)
        self.path = self.folder / "model.safetensors"
        self.hasher = fe.Hasher.load(self.folder)
        self.mapping = Mapping(self.path, settings.threads)
        self.warmed: dict[str, dict[str, fe.Table]] = {}  # by device
        self.peers: dict[str, Gather] = {"mapping": self.mapping}
        try:
            self.peers["vLLM"] = VllmReader(self.path, self.open().rows, most_tokens * family.heads)
        except Skip as reason:
            print(f"table_disk: without vLLM's reader: {reason}", file=sys.stderr)

    def open(self, path: Path | None = None, placement: str = "disk", **options: Any) -> fe.Table:
        return fe.Table.load(path or self.folder, placement=placement, progress=False, **options)

    def warm(self, device: str) -> dict[str, fe.Table]:
        """Ours has used every page, and its cache of rows is full of other rows."""
        if device not in self.warmed:
            self.warmed.clear()
            read_through(self.path)
            self.mapping.hold_pages()
            host, ours = self.open(placement="host", device=device), self.open(device=device)
            every_page = np.arange(0, ours.rows, mmap.PAGESIZE // ours.row_bytes)
            for ids in 2 * np.array_split(every_page, 64):
                ours.lookup_stored(ids)
            self.warmed[device] = {OURS: ours, "host table": host}
        return self.warmed[device]

    def evict(self, path: Path) -> None:
        self.mapping.forget_pages()  # a page that is mapped would stay
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def peer_calls(self, table: fe.Table, ids: np.ndarray) -> dict[str, Call]:
        ours = table.lookup_stored(ids)
        for name, peer in self.peers.items():
            if not np.array_equal(ours, np.block(peer(ids))):
                raise AssertionError(f"{name} gives other rows than ours")
        return {name: partial(peer, ids) for name, peer in self.peers.items()}

    def cached(self, prompts: Prompts) -> dict[str, Any]:
        tables = self.warm("cpu")
        calls = {name: lookup(table, prompts.ids) for name, table in tables.items()}
        calls |= self.peer_calls(tables[OURS], prompts.ids)
        return {"times": time_calls(calls, self.settings.seconds, before=prompts)}

    def cached_to_cuda(self, prompts: Prompts) -> dict[str, Any]:
        ids = torch.from_numpy(prompts.ids).cuda()
        ours, host = (lookup(table, ids) for table in self.warm("cuda").values())
        if not torch.equal(ours(), host()):
            raise AssertionError("the host table gives other rows")

        def before() -> None:
            prompts()
            ids.copy_(torch.from_numpy(prompts.ids))

        calls = {OURS: lambda _: ours(), "host table": lambda _: host()}
        return {"times": time_graphs(calls, self.settings.seconds, steps=1, before=before)}

    def just_opened(self, prompts: Prompts) -> dict[str, Any]:
        """The file is cached, but the process has yet to map its pages."""
        read_through(self.path)
        tables = [self.open()]
        out = tables[0].lookup(prompts.ids)
        calls: dict[str, Call] = {OURS: lambda: tables[0].lookup(prompts.ids, out=out)}
        calls["mapping"] = partial(self.mapping, prompts.ids)

        def before() -> None:
            prompts()
            self.mapping.forget_pages()
            tables[0] = self.open()
            tables[0].reserve(len(prompts.ids))

        return {"times": time_calls(calls, self.settings.seconds, before=before)}

    def memory(self, prompts: Prompts) -> dict[str, Any]:
        """The process's growth over a run that fills the cache, and over one ten times as long."""
        read_through(self.path)
        out = self.open().lookup(prompts.ids)
        start = {kind: status_bytes(kind) for kind in ("RssAnon", "VmPTE")}
        table = self.open(cache_bytes=CACHE_BYTES)
        notes = {"cache and scratch, MB": CACHE_BYTES + table.workspace_bytes(len(prompts.ids))}
        for name, calls in (("16 prompts, MB", 16), ("160 prompts, MB", 144)):
            for _ in range(calls):
                prompts()
                table.advise(prompts.ids[: len(prompts.ids) // 16])
                table.lookup(prompts.ids, out=out)
            notes[name] = status_bytes("RssAnon") - start["RssAnon"]
        notes["page tables, MB"] = status_bytes("VmPTE") - start["VmPTE"]
        return {"notes": {name: size / 1e6 for name, size in notes.items()}}

    def time_cold(self, path: Path, calls: dict[str, Call], prompts: Prompts) -> dict[str, Any]:
        """The limit is fio's time for as many direct reads, by its rate before and after."""
        planes = planes_of(path)
        pages: list[int] = []
        per_read: dict[bool, list[float]] = {True: [], False: []}  # by whether reads are direct

        def before() -> None:
            prompts()
            pages.append(pages_of(planes, prompts.ids))
            self.evict(path)

        def fio() -> None:
            fills_queue = len(prompts.ids) > 256
            for direct in per_read if fills_queue and shutil.which("fio") else ():
                self.evict(path)
                with suppress(subprocess.CalledProcessError):  # fio has said what is forbidden
                    took = fio_us_per_read(path, self.settings.threads, 16_384, direct)
                    per_read[direct].append(took)

        self.evict(path)
        if (share := Mapping(path, 1).cached_share()) > 0.01:
            raise AssertionError(f"{path}: {share:.0%} of it cannot be dropped from the page cache")
        fio()
        times = time_calls(calls, self.settings.seconds, before=before)
        fio()
        floors = {d: float(np.mean(pages) * np.mean(took)) for d, took in per_read.items() if took}
        notes = {"pages": float(np.mean(pages))}
        if False in floors:
            notes["fio, buffered, µs"] = floors[False]
        return {"times": times, "floor_us": floors.get(True), "notes": notes}

    def cold(self, prompts: Prompts) -> dict[str, Any]:
        self.evict(self.path)  # or the first lookup would map pages, which then cannot be dropped
        table = self.open(cache_bytes=0)
        calls = {OURS: lookup(table, prompts.ids), **self.peer_calls(table, prompts.ids)}
        return self.time_cold(self.path, calls, prompts)

    def converted(self, prompts: Prompts) -> dict[str, Any]:
        """Cold, with each row's codes and scales side by side."""
        path = self.folder.with_suffix(".safetensors")
        if not path.exists():
            fe.convert(self.folder, path, progress=False)
        self.evict(path)
        self.evict(self.path)
        table = self.open(path, cache_bytes=0)
        if not np.array_equal(table.lookup(prompts.ids), self.open().lookup(prompts.ids)):
            raise AssertionError("the converted file gives other rows")
        return self.time_cold(path, {OURS: lookup(table, prompts.ids)}, prompts)

    def advised(self, prompts: Prompts) -> dict[str, Any]:
        """Cold, but the lookup comes only once its advice has been followed."""
        table = self.open()
        call = lookup(table, prompts.ids)
        start = table.stats()
        took: list[tuple[float, float]] = []

        def before() -> None:
            prompts()
            self.evict(self.path)
            begun = time.perf_counter()
            table.advise(prompts.ids)
            returned = time.perf_counter()
            while table.stats()["advice_pending"]:
                time.sleep(0.001)
            took.append((returned - begun, time.perf_counter() - begun))

        times = time_calls({OURS: call}, self.settings.seconds, before=before)
        end = table.stats()
        rows, hits = (end[key] - start[key] for key in ("rows", "hits"))
        advise, reading = np.median(took, axis=0) * 1e6
        notes = {"rows read": (rows - hits) / len(took), "advise, µs": advise}
        return {"times": times, "notes": notes | {"reading ahead, µs": reading}}


def run(settings: Settings) -> Iterator[Result]:
    short, long = (64, 256) if settings.quick else (512, 8192)
    # The cold ones come first, since the others leave the file's pages mapped.
    cases = [
        ("cold", "random", 1),
        ("cold", "random", short),
        ("cold", "text", short),
        ("advised", "text", short),
        ("converted", "random", short),
        ("just opened", "random", long),
        ("memory", "random", long),
        ("cached", "random", 64),
        ("cached", "random", long),
        ("cached", "text", long),
        ("cached to CUDA", "random", 64),
        ("cached to CUDA", "random", long),
        ("cached to CUDA", "text", long),
    ]
    if "cuda" not in fe.devices():
        cases = [case for case in cases if "CUDA" not in case[0]]
    if not shutil.which("fio"):
        print("table_disk: without the disk's limit, since fio is not installed", file=sys.stderr)
    hardware = describe("cpu", settings.threads)
    for family in FAMILIES:
        group = f"Table on disk, {family.title}"
        bench = None
        for state, kind, tokens in cases:
            if not settings.wants(group, case := f"{state}, {kind} {tokens}"):
                continue
            bench = bench or Bench(family, settings, long)
            if state == "converted" and len(planes_of(bench.path)) == 1:
                continue
            measure = getattr(bench, state.lower().replace(" ", "_"))
            yield Result(group, case, hardware, **measure(Prompts(bench.hasher, kind, tokens)))
