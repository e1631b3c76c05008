"""A transformers model whose Engram layers are this library's."""

import errno
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers

from ._arguments import StrPath
from ._errors import CheckpointError
from ._transformers_layer import DecoderEngram

__all__ = ["from_pretrained"]

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


def from_pretrained(
    path: StrPath,
    table: str = "auto",
    *,
    model_class: Any = None,
    device: Any = None,
    engram: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """The model of a checkpoint, with its Engram layers replaced. PyTorch never loads the table.

    Args:
        path: A folder or a Hugging Face repository id.
        table: Where the rows live, as in `Layer.load`.
        model_class: A model or Auto class of transformers. By default the checkpoint's own.
        device: Where to put the whole model, in place of a `device_map`.
        engram: More arguments of `Layer.load`, such as the `path` of a requantized layer. By
            default a layer runs where its decoder does, in the model's dtype.
        options: All else goes to transformers' own `from_pretrained`.
    """
    if not os.path.exists(path) and not (isinstance(path, str) and _REPOSITORY.fullmatch(path)):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    config = transformers.AutoConfig.from_pretrained(path, **hub)
    if not getattr(config.get_text_config(), "ple_layer_ids", None):
        raise CheckpointError(f"{path}: this {config.model_type} model has no Engram layer")
    loaded = _without_engram(_class_for(config, model_class)).from_pretrained(path, **options)
    model = loaded[0] if options.get("output_loading_info") else loaded
    if device is not None:
        model.to(device)
    # The weights were just fetched, and lie beside the config.
    folder = Path(transformers.utils.cached_file(path, transformers.CONFIG_NAME, **hub)).parent
    for index, decoder in _engram_decoders(model):
        usual = {"path": folder, "layer": index, "device": _device_of(decoder), "table": table}
        decoder.engram = DecoderEngram.load(**{**usual, "dtype": model.dtype, **(engram or {})})
        decoder.register_forward_pre_hook(_add_memory, with_kwargs=True)
    return loaded


def _add_memory(decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # The decoder would add what `ple` returns to its input. Our layer has fused that sum.
    return (decoder.engram.add_memory(args[0], kwargs), *args[1:]), kwargs


def _class_for(config: Any, chosen: Any) -> type:
    if chosen is None:
        named = (getattr(transformers, name, None) for name in config.architectures or ())
        chosen = next(filter(None, named), transformers.AutoModelForCausalLM)
    if hasattr(chosen, "_model_mapping"):
        return chosen._model_mapping[type(config)]
    return chosen


@functools.cache
def _without_engram(base: Any) -> Any:
    """A subclass that drops those layers while they are still on the meta device."""

    class Model(base):
        # transformers finds a model's weight conversions and abilities by these.
        __module__, __qualname__ = base.__module__, base.__qualname__

        def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(config, *args, **kwargs)
            for _, decoder in _engram_decoders(self):
                decoder.ple = None
            ignored = self._keys_to_ignore_on_load_unexpected or ()
            self._keys_to_ignore_on_load_unexpected: set[str] = {*ignored, r"\.ple\."}
            self._no_placement_params = None

        def save_pretrained(self, *args: Any, **kwargs: Any) -> NoReturn:
            raise NotImplementedError(
                "PyTorch does not hold this model's Engram layers, so the saved copy would lack "
                "them; load the model with transformers alone to save it"
            )

    Model.__name__ = base.__name__
    return Model


def _engram_decoders(model: Any) -> list[tuple[int, Any]]:
    decoders = [module for module in model.modules() if hasattr(module, "ple")]
    numbers = model.config.get_text_config().ple_layer_ids  # counted from 1
    return [(number - 1, decoders[number - 1]) for number in numbers]


def _device_of(decoder: Any) -> torch.device:
    """Weights that are offloaded stay on the meta device; the layer then runs on the CPU."""
    device = next(decoder.parameters()).device
    return device if device.type == "cuda" else torch.device("cpu")
