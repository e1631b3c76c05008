"""Checks of plain arguments, whose errors name the argument."""

import operator
import os
from typing import Any

import numpy as np

StrPath = str | os.PathLike[str]


def integer(name: str, value: Any, bits: int = 64) -> int:
    """`value` as an int that a signed C integer of this width holds."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name}: {value!r} is not an integer") from None
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise ValueError(f"{name}: {number} does not fit in {bits} bits")
    return number


def text(name: str, value: Any) -> str:
    """`value` as a str that C reads whole."""
    if not isinstance(value, str):
        raise TypeError(f"{name}: {value!r} is not a str")
    if "\0" in value:
        raise ValueError(f"{name}: {value!r} holds a null character")
    return value


def pair(name: str, value: Any, meaning: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(f"{name}: {value!r} is not a pair {meaning}")
    return value[0], value[1]


def path_bytes(name: str, path: StrPath) -> bytes:
    """A path as the file system spells it, with `~` expanded."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{name}: {path!r} is not a str or a Path")
    return os.fsencode(os.path.expanduser(text(name, os.fsdecode(path))))


def device_name(device: Any) -> str:
    """The name of a device given as a str or a torch.device."""
    return text("device", str(device))


def dtype_name(dtype: Any) -> str:
    """The name of a type given as a str, or as NumPy or PyTorch has it."""
    if isinstance(dtype, type):
        return np.dtype(dtype).name
    return text("dtype", str(dtype).removeprefix("torch."))
