"""Peak memory, measured from outside so that every side is counted alike."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path


def status_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"^{field}:\s+(\d+)", Path("/proc/self/status").read_text(), re.M)
    return int(kibibytes) * 1024


def peak_host_bytes(call: Callable[[], object]) -> int:
    """How far resident memory rises during the call. Mapped files' pages count once touched.

    Scratch that an earlier call left allocated is not seen, so measure a first call.
    """
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status_bytes("VmRSS")
    call()
    return status_bytes("VmHWM") - before


def peak_cuda_bytes(call: Callable[[], object]) -> int:
    """The device memory that a first call takes.

    Both PyTorch's allocator and a layer keep what they took, so the peak is still there after it.
    """
    import torch

    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    before, _ = torch.cuda.mem_get_info()
    call()
    torch.cuda.synchronize()
    return before - torch.cuda.mem_get_info()[0]
