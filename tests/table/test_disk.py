"""What a table on disk costs: pages, waits, reads and memory."""

import ctypes
import mmap
import multiprocessing
import os
import re
import resource
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from support.tables import SparseTable

import flash_engram as fe

TEXT = Path(__file__).parents[2] / "examples/data/alice.ids"


def cached_pages(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapping:
        start = ctypes.c_void_p(np.frombuffer(mapping, np.uint8).ctypes.data)
        flags = ctypes.create_string_buffer(-(-len(mapping) // mmap.PAGESIZE))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapping)), flags) == 0
    return set(np.flatnonzero(np.frombuffer(flags, np.uint8) & 1).tolist())


def own_bytes():
    """Resident memory without the page cache, which the kernel takes back when it needs to."""
    status = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    if not status:
        pytest.skip("this kernel does not tell the page cache from other memory")
    return int(status[1]) * 1024


def test_a_cold_lookup_reads_only_its_own_pages_and_seldom_waits_for_one_alone(tmp_path, rng):
    source = SparseTable(tmp_path, head_size=100_000)
    ids = np.concatenate([rng.integers(1_600_000, size=12_000), np.arange(50_000, 50_500)])
    source.plant(ids)
    table = fe.Table.load(tmp_path, placement="disk", threads=1)
    with source.path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_pages(source.path):
        pytest.skip("this file system keeps its pages")

    faults = resource.getrusage(resource.RUSAGE_THREAD).ru_majflt
    rows = table.lookup(ids)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_majflt - faults < len(ids) / 20
    np.testing.assert_array_equal(rows, source[ids])
    first = source.start + 160 * ids
    assert cached_pages(source.path) <= {*first // mmap.PAGESIZE, *(first + 159) // mmap.PAGESIZE}


def test_on_real_text_the_cache_hits_more_than_an_lru_of_its_whole_size(tmp_path):
    SparseTable(tmp_path, head_size=20_000, vocab_size=50_257)
    size = 2 << 20
    layer = fe.Layer.load(tmp_path, table="disk", cache_bytes=size)
    recent, misses = OrderedDict(), 0
    for ids in layer.row_ids(np.fromfile(TEXT, int, sep=" ")[None]).reshape(-1, 4096):
        layer.lookup_stored(ids)
        for row in ids.tolist():
            misses += recent.pop(row, 1)
            recent[row] = 0
            if len(recent) > size // 160:
                recent.popitem(last=False)
    stats = layer.stats()
    assert stats["hits"] > stats["rows"] - misses


def growth_over_a_run(folder, size):
    rng = np.random.default_rng(0)
    ids, out = np.ones(16_384, np.int64), np.ones((16_384, 160), np.uint8)
    start = own_bytes()
    table = fe.Table.load(folder, placement="disk", cache_bytes=size, threads=2)

    def grown_after(calls):
        for call in range(calls):
            # Or the queue of advice would grow towards its limit, by as much as timing has it.
            while call % 20 == 0 and table.stats()["advice_pending"]:
                time.sleep(0.001)
            table.advise(rng.integers(table.rows, size=4096))
            ids[:] = rng.integers(table.rows, size=len(ids))
            table.lookup_stored(ids, out=out)
        return own_bytes() - start

    # Twenty calls fill the cache.
    return grown_after(20), grown_after(200), table.stats()["cached_bytes"]


@pytest.mark.foreign
def test_memory_stays_within_the_cache_and_the_scratch_over_a_long_run(tmp_path):
    """In a new process: this one's heap has free pages from other tests, which hide growth."""
    own_bytes()  # it may skip, which only this process can
    SparseTable(tmp_path, head_size=30_000)
    size = 8 << 20
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        short, long, cached = pool.apply(growth_over_a_run, (tmp_path, size))
    assert cached <= size
    assert short < size + (16 << 20)
    assert long < short + (4 << 20)
