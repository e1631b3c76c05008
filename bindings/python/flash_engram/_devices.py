"""Devices and threads."""

import importlib.util
import os

from . import _native
from ._arguments import integer


def _use_wgpu_wheel() -> None:
    """Only Python knows where its packages are. Nothing is loaded until the device is used."""
    spec = importlib.util.find_spec("wgpu")
    if spec is not None and spec.origin is not None:
        path = os.path.join(os.path.dirname(spec.origin), "resources", "libwgpu_native-release.so")
        _native.webgpu_set_library(os.fsencode(path))


_use_wgpu_wheel()


def devices() -> list[str]:
    """The names that can be given as `device` on this machine."""
    return _native.devices().split(",")


def set_num_threads(threads: int) -> None:
    """Sets the CPU threads of operators, and of layers with no count of their own.

    0 restores the default: as many as the process may use.
    """
    _native.set_num_threads(integer("threads", threads, bits=32))


def get_num_threads() -> int:
    """The count that `set_num_threads` stands at."""
    return _native.get_num_threads()
