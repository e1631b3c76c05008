"""The projection alone on the CPU, in PyTorch and in oneDNN."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import c_bool, c_int, c_int64, c_void_p
from functools import cache, partial
from pathlib import Path
from typing import Any

import flash_engram as fe
from bench.layers import Family

PYTORCH = "projection alone, PyTorch"
PYTORCH_FLOAT32 = "projection alone, PyTorch in float32"
ONEDNN = "projection alone, oneDNN"
ONEDNN_FLOAT32 = "projection alone, oneDNN in float32"


@cache
def _onednn() -> Any:
    """The build has bench/native only where oneDNN is installed."""
    path = Path(fe.__file__).parents[2] / "libonednn_projection.so"
    if not path.exists():
        return None
    library = ctypes.CDLL(str(path))
    library.projection_new.argtypes = [c_bool, *[c_int64] * 3, *[c_void_p] * 3, c_int]
    library.projection_new.restype = c_void_p
    library.projection_run.argtypes = library.projection_free.argtypes = [c_void_p]
    return library


def pytorch_dtype() -> str:
    """Its faster type for products. Where it has no bfloat16 kernels, that type is far slower."""
    import torch

    return "bfloat16" if torch.ops.mkldnn._is_mkldnn_bf16_supported() else "float32"


def normal(rows: int, columns: int) -> Any:
    """In bfloat16. A few rows, repeated: drawing every number would take seconds."""
    import torch

    pattern = torch.randn(min(rows, 61), columns).bfloat16()
    return pattern[torch.arange(rows) % len(pattern)]


@contextmanager
def bare_projections(
    family: Family, tokens: int, threads: int
) -> Iterator[dict[str, Callable[[], object]]]:
    """Calls by name. Where a library has no bfloat16 kernel, it runs in float32."""
    import torch

    outputs, inputs = family.projection
    x, weights = normal(tokens, inputs), normal(outputs, inputs)
    y = torch.empty(tokens, outputs, dtype=torch.bfloat16)
    calls: dict[str, Callable[[], object]] = {}
    # For a few tokens, half the bytes outweigh even a plain loop.
    if pytorch_dtype() == "bfloat16" or tokens <= 8:
        calls[PYTORCH] = partial(torch.mm, x, weights.T, out=y)
    if pytorch_dtype() == "float32":
        calls[PYTORCH_FLOAT32] = partial(torch.mm, x.float(), weights.float().T, out=y.float())
    onednn, handle = _onednn(), None
    for name, dtype in ((ONEDNN, torch.bfloat16), (ONEDNN_FLOAT32, torch.float32)):
        if onednn and not handle:
            arrays = [array.to(dtype) for array in (x, weights, y)]
            pointers = [array.data_ptr() for array in arrays]
            handle = onednn.projection_new(
                name == ONEDNN, tokens, inputs, outputs, *pointers, threads
            )
            if handle:
                calls[name] = partial(onednn.projection_run, handle)
    try:
        yield calls
    finally:
        if handle:
            onednn.projection_free(handle)
