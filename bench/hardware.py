"""Names the machine, and measures its limits in the same run as the results."""

import os
import platform
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from bench.result import OURS
from bench.timing import time_calls, time_graphs

# These restrict the instruction sets of one side or another, so a figure must carry them.
ISA_VARIABLES = re.compile(r"(ENGRAM|ONEDNN|DNNL|ATEN|MKL)_\w*(ISA|CAPABILITY|INSTRUCTIONS)\w*")


def describe(device: str, threads: int) -> str:
    """For `Result.hardware`. Any device but CUDA is described as the CPU."""
    if device.startswith("cuda"):
        import torch

        return torch.cuda.get_device_name(device)
    names = re.findall(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M)
    limits = [f"{key}={value}" for key, value in os.environ.items() if ISA_VARIABLES.fullmatch(key)]
    return ", ".join([names[0] if names else platform.machine(), f"{threads} threads", *limits])


def _best_us(device: str, call: Callable[[], object]) -> float:
    if device.startswith("cuda"):
        return time_graphs({OURS: lambda _: call()}, 0.05, steps=2)[OURS].low
    return time_calls({OURS: call}, 0.3)[OURS].low


@cache
def bytes_per_us(device: str) -> float:
    """Memory bandwidth: the better of a large copy, reads and writes counted, and a large sum."""
    import torch

    size = 1 << (30 if device.startswith("cuda") else 29)
    source, target = torch.ones(2, size // 4, device=device)
    copy = 2 * size / _best_us(device, lambda: target.copy_(source))
    return max(copy, size / _best_us(device, source.sum))


@cache
def flops_per_us(device: str, dtype: str) -> float:
    """The rate of a large square matrix product in PyTorch."""
    import torch

    size = 8192 if device.startswith("cuda") else 1024
    # Without hardware for a 16-bit type, a CPU does best by computing in float32.
    types = {dtype} if device.startswith("cuda") else {dtype, "float32"}

    def rate(name: str) -> float:
        a, b, out = torch.randn(3, size, size, device=device, dtype=getattr(torch, name))
        return 2 * size**3 / _best_us(device, lambda: torch.mm(a, b.T, out=out))

    return max(map(rate, types))


def floor_us(device: str, *, moved: float = 0, flops: float = 0, dtype: str = "bfloat16") -> float:
    """The least time for work that must move these bytes and do these operations (a roofline).

    `device` is "cpu" or a CUDA device. Add the floors of stages that cannot overlap.
    """
    by_memory = moved / bytes_per_us(device) if moved else 0
    return max(by_memory, flops / flops_per_us(device, dtype) if flops else 0)
