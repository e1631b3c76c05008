"""A transformers model whose Engram tables PyTorch never loads."""

import errno
import os
import re
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from transformers.integrations.peft import maybe_load_adapters

from . import _transformers_fuse, _transformers_load, _transformers_model, _transformers_rows
from ._arguments import StrPath, text
from ._errors import CheckpointError
from ._overlay import as_overlays

__all__ = ["from_pretrained", "fuse", "save_overlay", "train_rows"]

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")
_OF_THE_TABLE = ("cache_bytes", "progress", "shared_table", "threads")
_OF_THE_FUSED_LAYER = ("dtype", "projection")
_ENGRAM = ("path", "device", "overlay", *_OF_THE_TABLE, *_OF_THE_FUSED_LAYER)


def from_pretrained(
    path: StrPath,
    table: str = "auto",
    *,
    fused: bool = False,
    model_class: Any = None,
    device: Any = None,
    engram: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """The model of a checkpoint, with a `flash_engram.torch.Embedding` for each Engram table.

    All else is transformers' own, so it trains, takes adapters and saves like any other.

    Args:
        path: A folder or a Hugging Face repository id, of a model or of an adapter for one.
        table: Where the rows live, as in `Layer.load`.
        fused: Whether to `fuse` the model, for the fastest inference.
        model_class: A model or Auto class of transformers. By default the checkpoint's own.
        device: Where to put the whole model, in place of a `device_map`.
        engram: More arguments of `Layer.load`. `path` takes the table from another file, such as
            a requantized one. `dtype` and `projection` are the fused layer's, and so ask for it.
        options: All else goes to transformers' own `from_pretrained`.
    """
    engram = dict(engram or {})
    table = engram.pop("table", table)
    for name in engram.keys() - _ENGRAM:
        raise TypeError(f"engram: {name!r} is unknown; the keys are {', '.join(_ENGRAM)}")
    if not os.path.exists(path) and not (isinstance(path, str) and _REPOSITORY.fullmatch(path)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    config = _config_of(path, options)
    if not getattr(config.get_text_config(), "ple_layer_ids", None):
        raise CheckpointError(f"{path}: this {config.model_type} model has no Engram layer")
    of_fused = {name: engram[name] for name in _OF_THE_FUSED_LAYER if name in engram}
    request = _transformers_load.Request(
        {"placement": text("table", table)} | {k: engram[k] for k in _OF_THE_TABLE if k in engram},
        as_overlays(engram.get("overlay")),
        engram.get("path"),
        engram.get("device"),
        None if device is None else torch.empty(0, device=device).device,
        options.get("variant"),
        bool(fused or of_fused),
    )
    loaded = _transformers_model.load(_class_for(config, model_class), request, path, options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    _transformers_load.check_derived_hashes(model)
    if device is not None:
        model.to(device)
    if request.fused:
        _transformers_fuse.fuse(model, **of_fused)
    return loaded


def fuse(model: Any, *, projection: str = "default") -> Any:
    """Puts our fused kernels in the place of each Engram layer, with its present weights and rows.

    The layer is then frozen: its parameters are gone, and adapters or weights for it, a backward
    pass through it, and `save_pretrained` are refused. Returns `model`.
    """
    _transformers_fuse.fuse(model, projection=projection)
    return model


def train_rows(model: Any, input_ids: Any, attention_mask: Any = None) -> int:
    """Makes the rows that these tokens read trainable, and returns how many rows now are.

    It freezes nothing. Call it before making an optimizer, after adding any adapter, and with the
    same tokens on all ranks.

    Args:
        input_ids: (sequences, tokens), one sequence, or a list of sequences of any lengths.
        attention_mask: Of the same form. Zero marks padding.
    """
    return _transformers_rows.train_rows(model, input_ids, attention_mask)


def save_overlay(model: Any, path: StrPath) -> None:
    """Writes all rows that differ from the stored tables as one `flash_engram.Overlay`.

    Those are the trained rows, and any that the model was loaded with. No other parameter is in it.
    Under FSDP2, call it on all ranks.
    """
    _transformers_rows.overlay_of(model).save(path)


def _config_of(path: StrPath, options: Mapping[str, Any]) -> Any:
    """For an adapter's folder, that of its base model, which transformers then loads."""
    config = options.get("config")
    if isinstance(config, transformers.PreTrainedConfig):
        return config
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    _, base, _ = maybe_load_adapters(os.fspath(path), hub)
    if base != os.fspath(path):
        hub.pop("revision", None)  # it is the adapter's
    stored, _ = transformers.PreTrainedConfig.get_config_dict(config or base, **hub)
    if (stored.get("text_config") or stored).get("engram_layer_ids"):
        raise CheckpointError(
            f"{path}: the model's type is {stored.get('model_type')}, but from_pretrained takes "
            "only Qwen's models; its Engram layers open with flash_engram.torch.EngramLayer.load"
        )
    return transformers.AutoConfig.from_pretrained(config or base, **hub)


def _class_for(config: Any, chosen: Any) -> type:
    if chosen is None:
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        chosen = next(filter(None, named), transformers.AutoModelForCausalLM)
    if hasattr(chosen, "_model_mapping"):
        return chosen._model_mapping[type(config)]
    return chosen
