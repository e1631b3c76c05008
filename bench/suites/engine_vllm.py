"""Steps of the real vLLM on a GPU, with our table beside its own on the GPU, the host and the disk.

The five engines start together and take turns, which needs up to 60 GB on the GPU. ENGINE_PYTHON
names the Python that has vLLM, if this one does not.
"""

import contextlib
import gc
import importlib
import math
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import flash_engram as fe
from bench import OURS, Result, Settings, Skip, Timing, describe
from bench.suites._disk_peers import fio_us_per_read
from bench.timing import MIN_SAMPLES
from flash_engram._safetensors import File
from flash_engram._table_tensors import has_table

GROUP = "vLLM, table {}"
ON_GPU = "vLLM's on the GPU"
CHUNK, SEQUENCES = 8192, 16
# vLLM's time on the host grows with the layers. So they are few, and the last repeats its experts
# until the GPU bounds a step. The one layer that hides the fetch of the rows stays small.
LAYERS, REPEATS = 4, 64
ENGINES: dict[str, dict[str, Any]] = {
    "gpu": {"engram_config": {"cpu_offload": False}},
    "host": {"engram_config": {"cpu_offload": True}},
    "disk": {"engram_config": {"disk_offload": True}},
    "our host": {"additional_config": {"flash_engram": {"table": "host"}}},
    "our disk": {"additional_config": {"flash_engram": {"table": "disk"}}},
}
# The contenders, by where the table is.
GROUPS = {
    "on the host": {OURS: "our host", "vLLM's": "host", ON_GPU: "gpu"},
    "in a cached file": {OURS: "our disk", "vLLM's": "disk", ON_GPU: "gpu"},
    "in a cold file": {OURS: "our disk", "vLLM's": "disk", ON_GPU: "gpu"},
}


class Case(NamedTuple):
    sequences: int
    prompt: int
    tokens: int


def cases_of(place: str) -> dict[str, Case]:
    cases = {
        "decode 1": Case(1, 1, 32),
        f"decode {SEQUENCES}": Case(SEQUENCES, 1, 32),
        f"prefill {CHUNK}": Case(1, CHUNK, 1),
    }
    if "cold" in place:  # the second chunk's rows can be read while the first is computed
        cases[f"prefill {2 * CHUNK}"] = Case(1, 2 * CHUNK, 1)
    return cases


class Bench:
    def __init__(self, folder: Path, engines: dict[str, Any], threads: int) -> None:
        self.engines, self.threads = engines, threads
        self.hasher = fe.Hasher.load(folder)
        self.table_bytes = fe.Table.load(folder, placement="disk").nbytes
        self.files = [file for file in folder.glob("*.safetensors") if has_table(File(file))]
        self.random = np.random.default_rng()

    def prompts(self, case: Case) -> Any:
        shape = case.sequences, case.prompt
        return self.random.integers(self.hasher.vocab_size, size=shape).tolist()

    def on_all(self, method: str, case: Case) -> list[Any]:
        arguments = {"prompts": self.prompts(case), "tokens": case.tokens}
        return [wait() for wait in [e.send(method, **arguments) for e in self.engines.values()]]

    def warm_up(self) -> None:
        for case in cases_of("cold").values():
            self.on_all("time", case)
        chosen = [result["tokens"] for result in self.on_all("generate", Case(2, 40, 8))]
        if any(tokens != chosen[0] for tokens in chosen):
            raise AssertionError(f"the engines {list(self.engines)} differ: {chosen}")

    def cache(self) -> None:
        for path in self.files:
            with path.open("rb", buffering=0) as file:
                while file.read(1 << 24):
                    pass

    def evict(self) -> None:
        for engine in self.engines.values():
            engine.call("unmap_pages", files=[str(path) for path in self.files])
        for path in self.files:
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def pages_of(self, case: Case) -> float:
        """The expected number of distinct pages on which a random prompt's rows begin."""
        rows = self.hasher(np.array(self.prompts(case))).size
        pages = self.table_bytes / mmap.PAGESIZE
        return -pages * math.expm1(-rows / pages)

    def fio(self, direct: bool) -> float:
        self.evict()
        largest = max(self.files, key=lambda path: path.stat().st_size)
        return fio_us_per_read(largest, self.threads, 32_768, direct)

    def measure(self, place: str, case: Case, seconds: float) -> dict[str, Any]:
        samples: dict[str, list[Any]] = {name: [] for name in GROUPS[place]}
        per_read: dict[bool, list[float]] = {True: [], False: []}  # by whether fio reads directly
        end, cold = time.perf_counter() + seconds, "cold" in place
        while len(samples[OURS]) < (3 if cold else MIN_SAMPLES) or time.perf_counter() < end:
            for name, engine in GROUPS[place].items():
                if cold and name != ON_GPU:
                    self.evict()
                arguments = {"prompts": self.prompts(case), "tokens": case.tokens}
                samples[name].append(self.engines[engine].call("time", **arguments))
            for direct in per_read if cold and case.tokens == 1 and shutil.which("fio") else ():
                with contextlib.suppress(subprocess.CalledProcessError):  # fio has said why
                    per_read[direct].append(self.fio(direct))
        times = {name: Timing.of([1e6 * s[0] for s in taken]) for name, taken in samples.items()}
        notes = {
            "µs over the GPU's": times[OURS].median - times[ON_GPU].median,
            "over the GPU's": f"{times[OURS].median / times[ON_GPU].median - 1:+.1%}",
            # Near zero, the host bounds a step, and the figures say little about the table.
            "host waits": f"{np.median([s[1] for s in samples[ON_GPU]]):.0%}",
            "pages read": np.median([s[2] for s in samples[OURS]]),
        }
        floors = {d: self.pages_of(case) * np.median(us) for d, us in per_read.items() if us}
        if False in floors:
            notes["fio, buffered, µs"] = floors[False]
        return {"times": times, "floor_us": floors.get(True), "notes": notes}


def engine_python() -> str:
    import torch

    if not torch.cuda.is_available():
        raise Skip("no CUDA device")
    python = os.environ.get("ENGINE_PYTHON") or sys.executable
    probe = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('vllm'))"
    if subprocess.run([python, "-c", probe]).returncode != 0:
        raise Skip(f"{python} lacks vLLM; ENGINE_PYTHON names another")
    return python


def run(settings: Settings) -> Iterator[Result]:
    import torch

    wanted = [
        (place, name, case)
        for place in GROUPS
        for name, case in cases_of(place).items()
        if settings.wants(GROUP.format(place), name)
    ]
    if not wanted:
        return
    python = engine_python()
    models = importlib.import_module("tests.support.engine_models")
    processes = importlib.import_module("tests.support.engine_process")
    repeats, head_rows = (1, 20_000) if settings.quick else (REPEATS, 800_000)
    options = processes.GPU_OPTIONS | {
        "repeats": repeats,
        "max_model_len": 2 * CHUNK + 8,
        "max_num_seqs": SEQUENCES,
        "max_num_batched_tokens": CHUNK,
        "kv_cache_memory_bytes": 800 << 20,
        "compilation_config": {
            "decode_cudagraph_capture_request_sizes": [1, 2, SEQUENCES],
            "prefill_cudagraph_capture_token_sizes": [SEQUENCES],
        },
    }
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=settings.scratch)))
        models.write_wide(folder, "cuda", LAYERS, ngram_vocab_size_base=head_rows)
        gc.collect()
        torch.cuda.empty_cache()
        engines = {}
        for name, own in ENGINES.items():
            log = settings.scratch / f"vllm {name}.log".replace(" ", "-")
            engine = processes.EngineProcess(folder, log, python, **options | own)
            engines[name] = stack.enter_context(engine)
        bench = Bench(folder, engines, settings.threads)
        bench.warm_up()
        bench.cache()
        for place, name, case in wanted:
            measured = bench.measure(place, case, settings.seconds)
            yield Result(GROUP.format(place), name, describe("cuda", 0), **measured)
