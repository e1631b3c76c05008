"""A layer from arrays in memory."""

import numbers
import sys
from dataclasses import KW_ONLY, dataclass
from typing import Any

from . import _native
from ._arguments import integer, text
from ._arrays import HOST, Array, current_stream, describe
from ._progress import Progress, reporter

_MATRICES = ("table", "key_projection", "value_projection")
_ARRAYS = (
    *("multipliers", "head_sizes", "head_offsets", "token_map"),
    *("bias", "key_norm", "query_norm", "conv_norm", "conv"),
    *("row_norm", "value_norm", "stream_offsets", "skipped_ids"),
)


@dataclass(frozen=True, eq=False)
class Quantized:
    """A table or a projection as it is stored. The arrays' types tell the format:

    - FP8: `codes` of float8_e4m3fn, with one `scale` or with `scales` of shape (rows, groups).
    - NVFP4, MXFP4: `codes` of uint8 pairs, low nibble first, with `scales` and maybe a `scale`.
    - INT8: `codes` of int8, with `scales` of shape (rows) or (rows, groups).
    - MLX affine: `codes` of uint32, with `scales` and `biases`.
    - GGUF: `codes` of uint8 with shape (rows, bytes), and `gguf_type`, such as "IQ4_NL".
    """

    __module__ = "flash_engram"

    codes: Array
    scales: Array | None = None
    biases: Array | None = None
    _: KW_ONLY
    scale: float | None = None
    gguf_type: str | None = None


def _real(name: str, value: Any) -> float:
    value = value.item() if hasattr(value, "item") else value
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name}: {value!r} is not a number")
    return float(value)


def _weights(array: Array, copied: bool) -> Array:
    """A module's parameter as plain data. What the layer copies anyway may come from a GPU."""
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return array
    return array.detach().cpu() if copied else array.detach()


def _matrix(name: str, given: Array | Quantized, copied: bool) -> tuple[Any, ...] | None:
    """The fields of an engram_matrix."""
    if given is None:
        return None
    matrix = given if isinstance(given, Quantized) else Quantized(given)
    return (
        *(_weights(array, copied) for array in (matrix.codes, matrix.scales, matrix.biases)),
        None if matrix.gguf_type is None else text(f"{name} gguf_type", matrix.gguf_type).upper(),
        None if matrix.scale is None else _real(f"{name} scale", matrix.scale),
    )


def native_layer(
    arguments: dict[str, Any], options: _native.LoadOptions, progress: Progress
) -> _native.Layer:
    """`arguments` are those of `Layer.from_arrays`, by name."""
    given = {name: _weights(arguments[name], True) for name in _ARRAYS}
    given |= {name: _matrix(name, arguments[name], name != "table") for name in _MATRICES}
    table = given.pop("table")
    for name, bits in (("vocab_size", 64), ("row_width", 32), ("dilation", 32)):
        given[name] = 0 if arguments[name] is None else integer(name, arguments[name], bits)
    eos_id, pad_id, cuts = (
        arguments[name] for name in ("eos_id", "pad_id", "mask_cuts_own_history")
    )
    if pad_id is None and eos_id is None:
        raise TypeError("pad_id: this is required unless there is an eos_id")
    given["eos_id"] = None if eos_id is None else integer("eos_id", eos_id)
    given["pad_id"] = integer("pad_id", eos_id if pad_id is None else pad_id)
    given["mask_cuts_own_history"] = eos_id is None if cuts is None else bool(cuts)
    given["epsilon"] = _real("epsilon", arguments["epsilon"])
    conv_epsilon = arguments["conv_epsilon"]
    given["conv_epsilon"] = None if conv_epsilon is None else _real("conv_epsilon", conv_epsilon)
    absent = table is None or table[0] is None
    stream = current_stream(HOST if absent else describe("table", table[0]).cuda_index)
    with reporter(progress, "Loading the table") as report:
        return _native.from_arrays({"table": table}, given, options, report, stream)
