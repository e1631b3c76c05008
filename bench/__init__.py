"""The benchmark: `python -m bench --help`. Each module in `bench.suites` is one suite."""

from bench.hardware import describe, floor_us
from bench.inputs import CacheFlusher, FreshIds, expect_close
from bench.memory import peak_cuda_bytes, peak_host_bytes
from bench.result import OURS, Result, Timing
from bench.settings import Settings, Skip
from bench.timing import time_calls, time_graphs

__all__ = [
    "OURS",
    "CacheFlusher",
    "FreshIds",
    "Result",
    "Settings",
    "Skip",
    "Timing",
    "describe",
    "expect_close",
    "floor_us",
    "peak_cuda_bytes",
    "peak_host_bytes",
    "time_calls",
    "time_graphs",
]
