"""Runs the six Engram operators of an unmodified ONNX model on FlashEngram's kernels."""

import os
import threading
from pathlib import Path
from typing import Any

from . import _native
from ._arguments import StrPath, path_bytes, text

__all__ = ["PROVIDER", "library_path", "session"]

PROVIDER = "FlashEngramExecutionProvider"
"""The name on the nodes that ran on our CPU kernels, in a session's profile."""

_CHECKER = "FlashEngramCheckExecutionProvider"
_CHECKER_ENTRY = "flash_engram.lists_checker"
_THREADS_ENTRY = f"ep.{PROVIDER.lower()}.threads"
_TABLE_ENTRY = f"ep.{PROVIDER.lower()}.table"
_PLACEMENTS = ("auto", "device", "host", "disk")
_CUSTOM_OPS_ENTRY = "flash_engram.has_custom_ops"
_registering = threading.Lock()


def library_path() -> str:
    """The plug-in, for any of ONNX Runtime's languages.

    It is both a library of custom operators (CPU and CUDA) and an execution provider (CPU).
    """
    return str(Path(_native.__file__).with_name("libflash_engram_onnxruntime.so"))


def session(model: StrPath | bytes, *, table: str = "auto", **options: Any) -> Any:
    """An `onnxruntime.InferenceSession` in which this library runs the six operators.

    `model` is a path or a model's bytes, and reaches ONNX Runtime as it is. `options` are those of
    `InferenceSession`. With "CUDAExecutionProvider" among the `providers`, or before ONNX Runtime
    1.31, our kernels run inside its own providers, and `sess_options` keeps them for its later
    sessions.

    `table` says where a gathered initializer of 256 MiB or more lives: in "host" memory, in its
    file on "disk", or on the "device" like any other. "auto" is "disk" from 8 GiB on.
    """
    import onnxruntime

    if text("table", table) not in _PLACEMENTS:
        raise ValueError(f"table: {table!r} is not one of {', '.join(map(repr, _PLACEMENTS))}")
    source: str | bytes
    if isinstance(model, bytes | bytearray | memoryview):
        source = bytes(model)
    else:
        source = os.fsdecode(path_bytes("model", model))
        os.stat(source)  # for a FileNotFoundError
    settings = options.pop("sess_options", None) or onnxruntime.SessionOptions()
    if settings.has_providers():
        raise ValueError("sess_options: it holds providers, which must be given as `providers`")
    providers = _with_options(options.pop("providers", None), options.pop("provider_options", None))
    ours = providers.pop(PROVIDER, {})
    if _entry(settings, _THREADS_ENTRY) is None:
        ours = {"threads": settings.intra_op_num_threads} | ours
    if table == "auto":
        table = ours.get("table") or _entry(settings, _TABLE_ENTRY) or table
    # The provider needs ONNX Runtime's schemas. Custom operators can bring their own.
    has_schemas = tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= (1, 31)
    has_custom_ops = "CUDAExecutionProvider" in providers or not has_schemas
    if has_custom_ops:
        _add_custom_ops(settings, ours.get("threads"))
        ours = {"only_tables": 1}
        _register_provider(onnxruntime, _CHECKER)
        providers[_CHECKER] = {}
    if not has_custom_ops or table != "device":
        _register_provider(onnxruntime, PROVIDER)
        if table != _entry(settings, _TABLE_ENTRY):  # ONNX Runtime warns of a second one
            ours = ours | {"table": table}
        # A node goes to the first provider that has a kernel for it.
        providers = {PROVIDER: ours} | providers
    # ONNX Runtime would answer a failure by trying its own kernels, with only a printed note.
    options.setdefault("enable_fallback", False)
    return onnxruntime.InferenceSession(source, settings, list(providers.items()), **options)


def _with_options(providers: Any, each: Any) -> dict[str, dict[str, Any]]:
    """Each provider's options by its name, from either of the forms that ONNX Runtime takes."""
    if isinstance(providers, str):
        raise TypeError(f"providers: {providers!r} is not a list")
    entries = providers or ["CPUExecutionProvider"]
    if each is not None:
        return dict(zip(entries, each, strict=True))
    return dict((entry, {}) if isinstance(entry, str) else entry for entry in entries)


def _entry(settings: Any, key: str) -> Any:
    try:
        return settings.get_session_config_entry(key)
    except RuntimeError:
        return None


def _register_provider(onnxruntime: Any, name: str) -> None:
    with _registering:
        if all(device.ep_name != name for device in onnxruntime.get_ep_devices()):
            onnxruntime.register_execution_provider_library(name, library_path())


def _add_custom_ops(settings: Any, threads: Any) -> None:
    if _entry(settings, _CUSTOM_OPS_ENTRY) is None:  # a second registration would clash
        settings.add_session_config_entry(_CHECKER_ENTRY, "1")
        settings.register_custom_ops_library(library_path())
        settings.add_session_config_entry(_CUSTOM_OPS_ENTRY, "1")
    if threads is not None:
        settings.add_session_config_entry(_THREADS_ENTRY, str(threads))
