"""Adds the tables to what transformers saves, without reading them where a link will do."""

import json
import logging
import math
import os
import re
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from . import _transformers_merge as merging
from ._errors import CheckpointError
from ._safetensors import File
from ._table import Table
from ._table_tensors import CODEBOOK, OVERLAID, TRAINED
from ._torch_embedding import whole
from ._transformers_table import (
    HASH,
    TABLE,
    Folder,
    NgramTable,
    Rows,
    config_of,
    hash_of,
    is_stored_table,
    names_in_layer,
    table_of,
    unfused_layers,
    union,
)

# The copy of a file's tables that was saved last, under each set of names. The next save links to
# it, so a table that had to be copied is copied once, and outlives the checkpoint it came from.
_copies: weakref.WeakKeyDictionary[File, dict[frozenset[str], File]] = weakref.WeakKeyDictionary()
_logger = logging.getLogger("flash_engram")


def save(
    model: Any,
    write_rest: Callable[[Path], object],
    target: Path,
    options: Mapping[str, Any],
    merge_rows: bool,
) -> float | None:
    """`write_rest(folder)` is transformers' own saving with those `options`, which writes on the
    main rank alone. Files get their names only once all are whole."""
    tables = _tables_to_save(model, target, options)
    tag = "" if options.get("variant") is None else f".{options['variant']}"
    single, index = f"model{tag}.safetensors", f"model.safetensors.index{tag}.json"
    merged, left_out = _rows_to_merge(model, tables, options) if merge_rows else ({}, set())
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target) as name:
        folder, ignored = Path(name), model._keys_to_ignore_on_save
        model._keys_to_ignore_on_save = {*(ignored or ()), *left_out}
        try:
            write_rest(folder)
        finally:
            model._keys_to_ignore_on_save = ignored
        if (folder / single).exists():
            (folder / single).rename(folder / f"model{tag}-00001-of-00001.safetensors")
        files = [File(path) for path in sorted(folder.glob("*.safetensors"))]
        if not files:
            return None
        prefixes = {table: _prefix_in(files, table.layer) for table in tables}
        config = json.loads((folder / "config.json").read_text())
        _keep_the_hash(config, model)
        _declare_fp8(config, files, tables)
        (folder / "config.json").write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")
        rewritten = {
            file
            for table, rows in merged.items()
            for file in table.files
            if merging.holds_any(file, table.files, table.layer, rows.ids)
        }
        written = _write_tables(prefixes, rewritten, folder, tag)
        files += written.values()
        if not merge_rows:
            files += _write_overlays(
                prefixes, files, folder / f"engram-overlay{tag}-00001-of-00001.safetensors"
            )
        _write_index(folder / index, files)
        error = _merge(folder / index, list(written.values()), merged) if merge_rows else None
        names = sorted(os.listdir(folder), key=lambda name: name == index)
        for name in names:
            (folder / name).replace(target / name)
    part = re.compile(rf"(model|engram-\w+){re.escape(tag)}-\d{{5}}-of-\d{{5}}\.safetensors")
    for name in set(os.listdir(target)) - set(names):
        if name == single or part.fullmatch(name):  # of an earlier save
            (target / name).unlink()
    for source, copy in written.items():
        if source not in rewritten:
            copy.path = target / copy.path.name
            _copies.setdefault(source, {})[frozenset(copy.tensors)] = copy
    return error


def _tables_to_save(model: Any, target: Path, options: Mapping[str, Any]) -> list[NgramTable]:
    """Refuses what cannot be saved, before anything is written."""
    for name in ("push_to_hub", "distributed_checkpoint"):
        if options.get(name):
            raise ValueError(
                f"{name}: the copy would lack the Engram table; save the model to a folder, or "
                "call its push_to_hub method"
            )
    tables = [table_of(ple) for ple in unfused_layers(model, "save_pretrained")]
    for table in tables:
        table.table.check()
        if not table.files:
            raise ValueError(
                f"save_pretrained: the table is from {table.origin.path}, but in no file that "
                "transformers and vLLM read as this model's; save an adapter or an overlay"
            )
        if target.exists() and any(
            file.path.exists() and target.samefile(file.path.parent) for file in table.files
        ):
            raise ValueError(f"{target}: the model is read from this folder; save it in another")
        for prefix, rest in names_in_layer(options.get("state_dict") or (), table.layer):
            if is_stored_table(rest):
                raise ValueError(
                    f"state_dict: it has the table {prefix}{rest}, but the model's own is saved; "
                    "call load_state_dict first"
                )
    return tables


def _rows_to_merge(
    model: Any, tables: list[NgramTable], options: Mapping[str, Any]
) -> tuple[dict[NgramTable, Rows], set[str]]:
    """Those of each table that has any, and the names of the tensors that they replace."""
    weights, merged, names = options.get("state_dict") or model.state_dict(), {}, set()
    for table in tables:
        found = {rest: p + rest for p, rest in names_in_layer(weights, table.layer)}
        pair = [found[TABLE + name] for name in TRAINED if TABLE + name in found]
        names.update(pair)
        trained = Rows(weights[pair[0]].cpu(), whole(weights[pair[1]])) if pair else None
        ids = union(table.overlaid_ids(), trained and trained.ids)
        if len(ids):
            merging.expect_mergeable(table)
            merged[table] = table.values(ids, trained)
    return merged, names


def _merge(index: Path, files: list[File], merged: dict[NgramTable, Rows]) -> float:
    sums = [merging.merge(index, files, table.layer, rows) for table, rows in merged.items()]
    lost, change = sum(lost for lost, _ in sums), sum(change for _, change in sums)
    error = math.sqrt(lost / change) if change else 0.0
    count = sum(len(rows.ids) for rows in merged.values())
    _logger.warning("Merged %d rows; rounding is %.3g%% of their change", count, 100 * error)
    return error


def _prefix_in(files: list[File], layer: int) -> str:
    """What transformers has called the layer, which depends on the class that was saved."""
    for file in files:
        for prefix, rest in names_in_layer(file.tensors, layer):
            if rest in HASH:
                return prefix
    raise CheckpointError(f"state_dict: it lacks {HASH[0]} of layer {layer}")


def _write_tables(
    prefixes: dict[NgramTable, str], rewritten: set[File], folder: Path, tag: str
) -> dict[File, File]:
    """A file for each that holds a part of a table. One that is to be `rewritten` is no link."""
    renamed: dict[File, dict[str, str]] = {}
    for table, new in prefixes.items():
        for file in table.files:
            for old, rest in names_in_layer(file.tensors, table.layer):
                if is_stored_table(rest):
                    renamed.setdefault(file, {})[old + rest] = new + rest
            if CODEBOOK in file.tensors:
                renamed.setdefault(file, {})[CODEBOOK] = CODEBOOK
    written = {}
    for number, (file, names) in enumerate(renamed.items(), 1):
        # transformers never writes such a name, and so never writes through the link.
        path = folder / f"engram-table{tag}-{number:05}-of-{len(renamed):05}.safetensors"
        wanted = frozenset(names.values())
        copy = _copies.get(file, {}).get(wanted)
        ready = [f for f in (copy, file) if f and f.tensors.keys() == wanted and f.is_unchanged()]
        if file in rewritten or not any(f.link(path) for f in ready):
            source, names = (ready[0], {name: name for name in wanted}) if ready else (file, names)
            source.expect_unchanged()
            source.copy(names, path)
        written[file] = File(path)
    return written


def _write_overlays(prefixes: dict[NgramTable, str], files: list[File], path: Path) -> list[File]:
    """A file, if any is needed, with what the overlays add to the tables that `files` store."""
    tensors: dict[str, Tensor] = {}
    for table, prefix in prefixes.items():
        if len(ids := table.overlaid_ids()):
            view = Folder(config_of(table.config))
            stored = Table.load(
                view.link(files, table.layer), layer=table.layer, dtype="float32", placement="disk"
            )
            pair = ids, table.values(ids, None).values - stored.lookup(ids)
            tensors |= {prefix + TABLE + name: t for name, t in zip(OVERLAID, pair, strict=True)}
    if not tensors:
        return []
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    return [File(path)]


def _write_index(path: Path, files: list[File]) -> None:
    index = json.loads(path.read_text()) if path.exists() else {"metadata": {}}
    sizes = (tensor.size for file in files for tensor in file.tensors.values())
    index["metadata"]["total_size"] = sum(sizes)
    index["weight_map"] = {name: file.path.name for file in files for name in file.tensors}
    path.write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _keep_the_hash(config: dict[str, Any], model: Any) -> None:
    """Trainer gives the config its tokenizer's end token, too late for the layer. Loaded with that,
    the model would read other rows than it was trained on."""
    text = config.get("text_config", config)
    used = hash_of(unfused_layers(model, "save_pretrained")[0]).eos_token_id
    named = text.get("eos_token_id")
    if (named[0] if isinstance(named, list) else named) != used:
        _logger.warning("Saving eos_token_id=%s, which the layer hashes with, not %s", used, named)
        text["eos_token_id"] = used


def _declare_fp8(config: dict[str, Any], files: list[File], tables: list[NgramTable]) -> None:
    """A model that transformers dequantized has lost its `quantization_config`, and without one
    other loaders take the table's codes for its values. The new one covers the table alone."""
    declared = next((t.quantization for t in tables if t.table.format == "fp8"), None)
    if declared is None or "quantization_config" in config:
        return
    matrices = (n for file in files for n, tensor in file.tensors.items() if len(tensor.shape) > 1)
    modules = {re.sub(r"(?<=\.experts)\..*|\.\w+$", "", name) for name in matrices}
    plain = sorted(name for name in modules | {"lm_head"} if not name.endswith("ngram_embedding"))
    config["quantization_config"] = declared | {
        "dequantize": False,
        "modules_to_not_convert": plain,
    }
