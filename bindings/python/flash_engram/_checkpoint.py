"""Looking into, writing and converting checkpoints."""

import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from . import _native
from ._arguments import StrPath, device_name, integer, path_bytes, text
from ._arrays import Array
from ._hub import locate
from ._overlay import Overlays, as_overlays, natives
from ._progress import Progress, reporter
from ._source import local_source


class Conversion(NamedTuple):
    """What requantizing did to the table, against the source's values with any overlay."""

    relative_error: float
    """The L2 norm of the difference over that of the source."""
    max_error: float
    source_table_bytes: int
    target_table_bytes: int
    overlay_error: float
    """The L2 norm of the error in the merged rows over that of their change."""


def _table_type(name: str | None) -> str | None:
    return None if name is None else text("table_type", name)


def inspect(path: StrPath, layer: int | None = None) -> dict[str, Any]:
    """The family of a local checkpoint, and under "layers" each layer's shapes, table format and
    memory needed. A file of tables alone has them under "tables". Reads only headers and small
    weights."""
    summary: dict[str, Any] = json.loads(_native.inspect(local_source("path", path, layer)))
    return summary


def synth(
    folder: StrPath,
    *,
    family: str = "qwen",
    shape: str = "real",
    table_type: str | None = None,
    table_bytes: int | None = None,
    seed: int = 0,
    progress: Progress = None,
) -> Path:
    """Writes a checkpoint of one layer with seeded random weights, and returns its folder.

    Args:
        folder: New, empty, or written by this function before.
        family: "qwen", "qwen4-35b", "deepseek" or "hy4".
        shape: "real", or "small" for the real vocabulary with narrow weights.
        table_type: "fp8", "mxfp8", "nvfp4", "mxfp4" or "bf16". By default, the released model's.
        table_bytes: Approximate. By default 1 GB, or 1 MB with the small shape.
    """
    path = path_bytes("folder", folder)
    size = 0 if table_bytes is None else integer("table_bytes", table_bytes)
    kind = text("family", family), text("shape", shape), _table_type(table_type)
    with reporter(progress, "Writing") as report:
        _native.synth(path, *kind, size, integer("seed", seed), report)
    return Path(os.fsdecode(path))


def convert(
    source: StrPath,
    target: StrPath,
    table_type: str | None = None,
    *,
    layer: int | None = None,
    tensor: str | None = None,
    overlay: Overlays = None,
    device: Any = "cpu",
    overwrite: bool = False,
    token_map: Array | None = None,
    zero_centered_norms: bool | None = None,
    progress: Progress = None,
) -> Conversion:
    """Writes one layer as one safetensors file that `Layer.load` opens without any other.

    Args:
        source: As for `Layer.load`, and so are `layer`, `token_map` and `zero_centered_norms`.
        target: The file. Its name appears only once it is whole.
        table_type: "fp8", "mxfp8", "nvfp4", "mxfp4", "bf16", or "trellis2" to "trellis8". None
            keeps the table as it is. A conversion to a trellis code goes on where it was stopped.
        tensor: The name of a matrix to write alone, for `Table.load`. A file that has only a
            table needs none.
        overlay: Rows to merge into the table.
        device: What searches for trellis codes: "cpu", or a CUDA device.
        overwrite: Whether `target` may replace a file. It never replaces or hides the source's.
    """
    how = path_bytes("target", target), _table_type(table_type), bool(overwrite)
    overlays, device = as_overlays(overlay), device_name(device)
    local = locate(
        "source",
        source,
        part="layer" if tensor is None else "table",
        layer=layer,
        tensor=tensor,
        token_map=token_map,
        zero_centered_norms=zero_centered_norms,
    )
    with reporter(progress, "Converting") as report:
        return Conversion(*_native.convert(local, *how, natives(overlays), device, report))
