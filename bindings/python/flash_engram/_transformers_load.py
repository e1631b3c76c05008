"""Has transformers load all of a model but its tables, and loads those from the same files."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
import torch.distributed as dist
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled

from ._checkpoint import inspect
from ._errors import CheckpointError
from ._origin import Origin, local_path
from ._overlay import Overlay, overlays_by_layer
from ._safetensors import File
from ._table_tensors import CODEBOOK, OVERLAID, TRAINED
from ._transformers_fuse import CurrentEngram
from ._transformers_table import (
    HASH,
    TABLE,
    Folder,
    NgramTable,
    config_of,
    decoders,
    follow_weights,
    frozen,
    hash_of,
    is_stored_table,
    names_in_layer,
    rows_in,
    table_of,
    take_table,
    union,
)

_HARMLESS = re.compile(r"(^|\.)(input_scale|activation_scale|hashstats_\w*|token_lookup)$")
_logger = logging.getLogger("flash_engram")


@dataclass
class Request:
    """What `from_pretrained` was asked of the tables."""

    options: dict[str, Any]
    """Of `Table.load`."""
    overlays: tuple[Overlay, ...]
    path: Any
    """Where they are, if not in the model's checkpoint."""
    table_device: Any
    model_device: torch.device | None
    variant: str | None
    fused: bool


def drop_tables(model: Any) -> None:
    """For a model that is still on the meta device."""
    for decoder in stock_decoders(model):
        decoder.ple.ple_embedding.ngram_embedding = None
    model._no_placement_params = None


def stock_decoders(model: Any) -> list[Any]:
    return [module for module in model.modules() if module._modules.get("ple") is not None]


def load_model(
    request: Request, load: Any, model: Any, paths: list[str] | None, load_config: Any
) -> Any:
    """`load(state_dict, paths)` is transformers' own loading of weights."""
    if not paths or not all(str(path).endswith(".safetensors") for path in paths):
        raise CheckpointError(f"{paths and paths[0]}: the weights must be in safetensors files")
    for config in (model.config, model.config.get_text_config()):
        if (stated := getattr(config, "qwen4_norm_convention", "delta")) != "delta":
            raise CheckpointError(
                f"{paths[0]}: qwen4_norm_convention is {stated!r}, but transformers adds the 1"
            )
    files = [File(Path(path).absolute()) for path in paths]
    layers = {decoder.ple.layer_idx: decoder for decoder in stock_decoders(model)}
    overlays = overlays_by_layer((("overlay: it", each) for each in request.overlays), list(layers))
    result = _load_all_but_tables(load, files, layers)
    entry = _entry_of(files, model.config, load_config.sharded_metadata, request.variant)
    for layer, decoder in layers.items():
        _account_for(result[0], layer, entry)
        offloaded = bool(result[1]) and decoder.ple.norm_key.weight.is_meta  # to the disk
        table = _load_table(request, model, decoder, files, entry, overlays[layer], offloaded)
        if load_config.hf_quantizer is not None and load_config.hf_quantizer.pre_quantized:
            table.quantization = load_config.hf_quantizer.quantization_config.to_dict()
        decoder.ple.ple_embedding.ngram_embedding = table
        decoder.ple.register_forward_pre_hook(follow_weights)
        decoder.register_load_state_dict_pre_hook(take_table)
        decoder.engram = CurrentEngram(decoder)
    return result


def load_adapter(
    model: Any,
    load: Callable[[], Any],
    paths: list[str],
    given: Mapping[str, Any] | None,
    expected: Iterable[str],
) -> Any:
    """`load` is that of `model.load_adapter`, which sets the parameters that exist, if their
    shapes agree, and skips all else. So an adapter's rows are put in place before it.

    `expected` names the adapter's parameters. One that is swapped in need not be the newest.
    """
    own = [model.get_submodule(name.rpartition(".")[0]) for name in expected if TRAINED[1] in name]
    files = [File(Path(path)) for path in paths if str(path).endswith(".safetensors")]
    with_rows = []
    for decoder in (decoder for decoder in decoders(model) if decoder.ple is not None):
        layer = decoder.ple.layer_idx
        rows = _read_pair(files, layer, TRAINED)
        for prefix, rest in names_in_layer(given or (), layer):
            if given and rest.removeprefix(TABLE) in TRAINED:
                rows[rest.removeprefix(TABLE)] = given[prefix + rest]
        copy = next((module for module in decoder.modules() if module in own), None)
        if rows:
            (copy or table_of(decoder.ple, newest=True)).load_state_dict(rows, strict=False)
            with_rows.append(layer)
        elif copy is not None:
            raise CheckpointError(
                f"layer {layer}: this adapter has no trained rows, but the one in its place has, "
                "and those would stay; load it under a name of its own"
            )
    result = load()
    skipped = result[0].unexpected_keys
    for decoder in decoders(model):
        layer = decoder.engram._index if decoder.ple is None else decoder.ple.layer_idx
        for prefix, rest in names_in_layer(sorted(skipped), layer):
            if decoder.ple is None:
                raise frozen(rest)
            if is_stored_table(rest):
                raise CheckpointError(
                    f"{prefix}{rest}: this adapter has a table, which transformers would skip; "
                    "load it with peft.PeftModel.from_pretrained"
                )
            if rest.removeprefix(TABLE) in TRAINED:
                if layer not in with_rows:
                    raise CheckpointError(f"{paths[0]}: trained rows must be in a safetensors file")
                skipped.discard(prefix + rest)
    return result


def _load_all_but_tables(load: Any, files: list[File], layers: Iterable[int]) -> Any:
    """transformers maps each file for writing, which fails if it is larger than memory."""
    others = {file: set(file.tensors) for file in files}
    for file, layer in itertools.product(files, layers):
        in_layer = names_in_layer(file.tensors, layer)
        others[file] -= {prefix + rest for prefix, rest in in_layer if rest.startswith(TABLE)}
    needed = [file for file in files if others[file]]
    paths = [str(file.path) for file in needed]
    # DeepSpeed's loader takes files or tensors, and no slices.
    if all(len(others[f]) == len(f.tensors) for f in needed) or is_deepspeed_zero3_enabled():
        return load(None, paths)
    with contextlib.ExitStack() as stack:
        slices: dict[str, Any] = {}
        for file in needed:
            backend = "mmap" if len(others[file]) == len(file.tensors) else "pread"
            opened = stack.enter_context(safetensors.safe_open(file.path, "pt", backend=backend))
            slices |= {name: opened.get_slice(name) for name in others[file]}
        return load(slices, paths)


def _entry_of(files: list[File], config: Any, index: Any, variant: str | None) -> Path:
    """The one file, or the index, that transformers opened."""
    if index is None:
        return files[0].path
    depth = len(Path(min(index["weight_map"].values())).parts)
    usual = f"model.safetensors.index{'' if variant is None else '.' + variant}.json"
    return files[0].path.parents[depth - 1] / (
        getattr(config, "transformers_weights", None) or usual
    )


def _account_for(info: Any, layer: int, entry: Path) -> None:
    """transformers would only warn, and run the layer with random or ignored weights."""
    for prefix, rest in names_in_layer(sorted(info.missing_keys), layer):
        if rest not in HASH:
            raise CheckpointError(f"{entry}: the tensor {prefix}{rest} is missing")
    for prefix, rest in names_in_layer(sorted(info.unexpected_keys), layer):
        if not rest.startswith(TABLE) and not _HARMLESS.search(rest):
            raise CheckpointError(f"{entry}: the layer has no use for the tensor {prefix}{rest}")
        info.unexpected_keys.discard(prefix + rest)
    info.unexpected_keys.discard(CODEBOOK)


def _read_pair(files: list[File], layer: int, names: tuple[str, str]) -> dict[str, Tensor]:
    """Row ids and their values, or nothing."""
    found = {}
    for file in files:
        for prefix, rest in names_in_layer(file.tensors, layer):
            if rest.removeprefix(TABLE) in names:
                with safetensors.safe_open(file.path, "pt", backend="pread") as opened:
                    found[rest.removeprefix(TABLE)] = opened.get_tensor(prefix + rest)
    if len(found) == 1:
        raise CheckpointError(f"{files[0].path.parent}: layer {layer} has only one of {names}")
    return found


def _load_table(
    request: Request,
    model: Any,
    decoder: Any,
    files: list[File],
    entry: Path,
    overlays: list[Overlay],
    offloaded: bool,
) -> NgramTable:
    layer, options = decoder.ple.layer_idx, dict(request.options)
    if options["placement"] in ("auto", "host") and _is_one_of_several_ranks():
        options.setdefault("shared_table", "flash_engram.transformers")  # one copy for a machine
    rests = {file: [rest for _, rest in names_in_layer(file.tensors, layer)] for file in files}
    holders = [file for file in files if any(map(is_stored_table, rests[file]))]
    if holders:
        holders += [file for file in files if CODEBOOK in file.tensors and file not in holders]
    path, folder = entry, None
    kept = {
        names: pair for names in (TRAINED, OVERLAID) if (pair := _read_pair(files, layer, names))
    }
    if request.path is not None:
        path, holders = local_path(request.path, part="table", layer=layer), []
        _expect_same_hash(path, layer, decoder.ple.ple_embedding)
        if kept:
            _logger.warning(
                "The changed rows in %s are a part of its table, so they apply only if %s was "
                "converted from it",
                entry,
                path,
            )
        kept = {}
    elif request.fused:  # the library adds them, and keeps them under any later overlay
        kept = {}
    elif TRAINED in kept and offloaded:  # accelerate would not find the parameter on the disk
        kept = {OVERLAID: {OVERLAID[0]: union(*(pair[names[0]] for names, pair in kept.items()))}}
    elif TRAINED in kept:  # they become a parameter again, so the library must not add them too
        folder = Folder(config_of(model.config))
        path = folder.link(files, layer, OVERLAID)
    weight = decoder.ple.norm_key.weight  # on the meta device if it is offloaded
    device = request.model_device or (torch.device("cpu") if weight.is_meta else weight.device)
    table = NgramTable(
        Origin(path, layer, files=[file.path for file in holders], **options),
        request.table_device or (device if device.type == "cuda" else "cpu"),
        overlays=overlays,
        layer=layer,
        config=model.config,
        files=holders,
        folder=folder,
    )
    table.device, table.dtype = device, weight.dtype
    table.kept_ids = {names: pair[names[0]] for names, pair in kept.items()}
    table.load_state_dict(kept.get(TRAINED, {}))
    if table.trained_ids is not None and table.trained_delta is not None:
        # As in the library, a replacement overrides the checkpoint's own rows.
        replaced = rows_in(overlays, layer, "replace").to(device)
        table.trained_delta.data[torch.isin(table.trained_ids, replaced)] = 0
    return table


def _is_one_of_several_ranks() -> bool:
    """Under torchrun a model is often loaded before the process group is made."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size() > 1
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1


def check_derived_hashes(model: Any) -> None:
    """transformers derives the constants that its files lack only after it has loaded them. A table
    from another file, such as EXL3's, may have its own."""
    for decoder in stock_decoders(model):
        table = table_of(decoder.ple)
        if not table.files:
            _expect_same_hash(table.origin.path, table.layer, hash_of(decoder.ple))


def _expect_same_hash(path: Path, layer: int, ours: Any) -> None:
    summary = inspect(path, layer)
    theirs = summary.get("tables", summary["layers"])[0]
    if not theirs["multipliers"]:
        raise CheckpointError(
            f"{path}: nothing tells which hash this table is for; give its model's folder, or a "
            "layer that was converted from that"
        )
    for name, buffer in (
        ("multipliers", ours.layer_multipliers),
        ("head_sizes", ours.ngram_heads_vocab_sizes),
    ):
        # One that the checkpoint lacks is derived later, from the config.
        if not buffer.is_meta and buffer.tolist() != theirs[name]:
            raise CheckpointError(
                f"{path}: the table is another model's: its {name} are {theirs[name]}, but this "
                f"layer's are {buffer.tolist()}"
            )
