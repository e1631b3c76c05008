"""Other ways to get a table's stored rows out of its file, and the disk's own limit."""

import ast
import ctypes
import json
import mmap
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.suites import _packages

TABLE_TENSOR = re.compile(r".*\.(?:shard_(?P<shard>\d+)|embed)\.(?:weight|scale)|table\.rows")


@dataclass(frozen=True)
class Plane:
    """The codes or the scales of a table, in shards of equal size."""

    starts: np.ndarray  # of each shard in the file
    shard_rows: int
    row_bytes: int

    def offsets(self, ids: np.ndarray) -> np.ndarray:
        shard, local = np.divmod(ids, self.shard_rows)
        return self.starts[shard] + local * self.row_bytes


def planes_of(path: Path) -> list[Plane]:
    """Of the FP8 table in a file that `engram synth` wrote, or of a converted file's whole rows."""
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(size))
    found: dict[str, dict[int, Any]] = {"weight": {}, "scale": {}, "rows": {}}
    for name, tensor in header.items():
        if match := TABLE_TENSOR.fullmatch(name):
            found[name.rpartition(".")[2]][int(match["shard"] or 0)] = tensor
    planes = []
    for shards in filter(None, found.values()):
        starts = [8 + size + shards[k]["data_offsets"][0] for k in sorted(shards)]
        planes.append(Plane(np.array(starts), *shards[0]["shape"]))
    return planes


def pages_of(planes: list[Plane], ids: np.ndarray) -> int:
    """The distinct pages on which these rows begin: the fewest reads of a page or two for them."""
    offsets = np.concatenate([plane.offsets(ids) for plane in planes])
    return len(np.unique(offsets // mmap.PAGESIZE))


class Mapping:
    """Indexes a mapping of the file, without read-ahead, on each of the threads."""

    def __init__(self, path: Path, threads: int) -> None:
        with path.open("rb") as file:
            self._file = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        self._file.madvise(mmap.MADV_RANDOM)
        self._bytes = np.frombuffer(self._file, np.uint8)
        self._planes = planes_of(path)
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)

    def _take(self, ids: np.ndarray) -> list[np.ndarray]:
        parts = []
        for plane in self._planes:
            size = plane.row_bytes
            # One element of a row's size begins at each byte of the file.
            rows: Any = np.ndarray(len(self._file) - size + 1, f"V{size}", self._file, 0, (1,))
            parts.append(rows[plane.offsets(ids)].view(np.uint8).reshape(-1, size))
        return parts

    def __call__(self, ids: np.ndarray) -> list[list[np.ndarray]]:
        """Blocks for `np.block`: each thread's rows, plane by plane."""
        threads = min(self._threads, -(-len(ids) // 256))
        if threads == 1:
            return [self._take(ids)]
        return list(self._pool.map(self._take, np.array_split(ids, threads)))

    def _span(self) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
        return ctypes.c_void_p(self._bytes.ctypes.data), ctypes.c_size_t(len(self._bytes))

    def hold_pages(self) -> None:
        """Maps every page. If it may, it locks them too: some systems drop idle pages at once."""
        ctypes.CDLL(None).mlock(*self._span())
        self._bytes[:: mmap.PAGESIZE].max()

    def forget_pages(self) -> None:
        self._file.madvise(mmap.MADV_DONTNEED)

    def cached_share(self) -> float:
        flags = np.ones(-(-len(self._bytes) // mmap.PAGESIZE), np.uint8)
        ctypes.CDLL(None).mincore(*self._span(), ctypes.c_void_p(flags.ctypes.data))
        return float(np.mean(flags & 1))


class VllmReader:
    """The methods of vLLM's table on disk, on our file. vLLM itself offers it only for Qwen."""

    CLASS = "Qwen4ExpPLEDiskOffloadEmbedding"

    def __init__(self, path: Path, rows: int, most_ids: int) -> None:
        """The reader's class needs nothing else of vLLM. Raises `Skip` without that package."""
        source = _packages.folder("vllm") / "models/qwen4_exp/nvidia/ngram_embedding.py"
        nodes = ast.parse(source.read_text()).body
        (node,) = (n for n in nodes if isinstance(n, ast.ClassDef) and n.name == self.CLASS)
        node.bases = []
        names: dict[str, Any] = {"mmap": mmap, "os": os, "torch": torch}
        exec(compile(ast.Module([node], []), source, "exec"), names)

        planes = dict(enumerate(planes_of(path)))
        self._file = path.open("rb")
        descriptor = self._file.fileno()
        self._rows = {
            p: torch.empty(most_ids, 1, plane.row_bytes, dtype=torch.uint8)
            for p, plane in planes.items()
        }
        self._reader: Any = object.__new__(names[self.CLASS])
        vars(self._reader).update(
            org_vocab_size=rows,
            _shard_size=planes[0].shard_rows,
            _fds={str(path): descriptor},
            _planes={p: (None, host) for p, host in self._rows.items()},
            _distinct_rows={p: host[:, 0].clone() for p, host in self._rows.items()},
            _sources={
                p: (torch.full(plane.starts.shape, descriptor), torch.from_numpy(plane.starts))
                for p, plane in planes.items()
            },
        )

    def __call__(self, ids: np.ndarray) -> list[list[np.ndarray]]:
        self._reader._gather_host_rows(torch.from_numpy(ids)[:, None])
        return [[host[: len(ids), 0].numpy() for host in self._rows.values()]]


def fio_us_per_read(path: Path, threads: int, reads: int = 65_536, direct: bool = True) -> float:
    """Random reads of one page, with as many threads and as deep a queue as ours.

    Reads through the page cache need io_uring to be in flight together.
    """
    jobs = min(threads, 16)
    options = (
        "--name=limit --readonly --rw=randread --bs=4k --iodepth=256 --iodepth_batch_submit=64 "
        "--iodepth_batch_complete_max=256 --norandommap --randrepeat=0 --group_reporting "
        f"--output-format=json --numjobs={jobs} --number_ios={reads // jobs} "
        f"--direct={direct:d} --ioengine={'libaio' if direct else 'io_uring'} "
        f"--filename={path.name}"
    )
    report = json.loads(subprocess.check_output(["fio", *options.split()], cwd=path.parent))
    return 1e6 / float(report["jobs"][0]["read"]["iops"])
