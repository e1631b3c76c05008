"""Writes a model's folder without its Engram tables, for an engine that takes them from a file."""

import argparse
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

from ._arguments import StrPath
from ._errors import CheckpointError
from ._safetensors import File
from ._table_tensors import PLACEHOLDER, has_table, is_all_table, is_table_tensor, trained_layers

__all__ = ["strip"]

_INDEX = ".safetensors.index.json"
_PLACEHOLDER_FILE = "no-table.safetensors"


def strip(source: StrPath, target: StrPath) -> int:
    """Makes the new folder `target`, and returns the bytes of tables that it leaves out.

    `source` is not changed, and may lack the files that hold nothing but tables. Files of weights
    without a table become hard links where the file system allows that. `target` gets its name
    when it is whole and on the disk, so that `source` can then be deleted.
    """
    source, target = Path(source), Path(target)
    if os.path.lexists(target):
        raise FileExistsError(f"target: {target} exists already")
    if target.resolve().is_relative_to(source.resolve()):
        raise ValueError(f"target: {target} lies inside the source, {source}")
    files = list(_files(source))
    headers = {file: File(file) for file in files if file.suffix == ".safetensors"}
    indexes = {file: _read_index(file) for file in files if file.name.endswith(_INDEX)}
    listed = (name for index in indexes.values() for name in index["weight_map"])
    if not any(map(has_table, headers.values())) and not any(map(is_table_tensor, listed)):
        raise CheckpointError(f"{source}: no safetensors file there has an Engram table")
    if any(map(trained_layers, headers.values())):
        warnings.warn(
            f"{source} has trained rows, which are left out with its table. A table that is "
            "converted from this folder holds them; the base model's does not",
            stacklevel=2,
        )

    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        made = Path(scratch, "model")
        for file in files:
            to = made / file.relative_to(source)
            to.parent.mkdir(parents=True, exist_ok=True)
            if file in headers:
                _write_weights(headers[file], to)
            elif file in indexes:
                index = _stripped_index(file, indexes[file], headers)
                if file.parent == source:
                    index["weight_map"][PLACEHOLDER] = _PLACEHOLDER_FILE
                to.write_text(json.dumps(index, indent=2))
            elif file == source / "config.json":
                _write_config(file, to)
            else:
                shutil.copyfile(file, to)
        _write_placeholder(made / _PLACEHOLDER_FILE)
        for path in [*made.rglob("*"), made]:
            _sync(path)
        made.rename(target)
    _sync(target.parent)
    return sum(_bytes(header, tables=True) for header in headers.values())


def _files(folder: Path) -> Iterator[Path]:
    """Hidden folders are Git's or a download's own, and may hold the table once more."""
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield path
        elif not path.name.startswith("."):
            yield from _files(path)


def _bytes(file: File, *, tables: bool) -> int:
    return sum(each.size for name, each in file.tensors.items() if is_table_tensor(name) == tables)


def _read_index(path: Path) -> dict:
    try:
        index = json.loads(path.read_bytes())
        files = {name: path.parent / file for name, file in index["weight_map"].items()}
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise CheckpointError(f"{path}: it is no index of tensors: {error!r}") from error
    for file in {file for name, file in files.items() if not is_table_tensor(name)}:
        if not file.is_file():
            raise CheckpointError(f"{file}: {path.name} has weights in it, but it is missing")
    return index


def _stripped_index(path: Path, index: dict, headers: dict[Path, File]) -> dict:
    kept = {name: file for name, file in index["weight_map"].items() if not is_table_tensor(name)}
    files = {path.parent / file for file in kept.values()}
    if outside := files - headers.keys():
        raise CheckpointError(f"{path}: {min(outside)} is not a safetensors file of the folder")
    size = sum(_bytes(headers[file], tables=False) for file in files)
    return {"metadata": {"total_size": size}, "weight_map": kept}


def _write_config(path: Path, target: Path) -> None:
    """NGQ2 quantizes the table alone, and an engine refuses a method that it does not know."""
    shutil.copyfile(path, target)
    if b'"ngq2"' in path.read_bytes():
        config = json.loads(path.read_bytes())
        if (config.get("quantization_config") or {}).get("quant_method") == "ngq2":
            del config["quantization_config"]
            target.write_text(json.dumps(config, indent=2))


def _write_weights(file: File, target: Path) -> None:
    if not has_table(file):
        if not file.link(target):
            shutil.copyfile(file.path, target)
    elif not is_all_table(file):
        others = {name: name for name in file.tensors if not is_table_tensor(name)}
        file.copy(others, target, file.metadata)


def _write_placeholder(target: Path) -> None:
    text = json.dumps({PLACEHOLDER: {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}})
    text += " " * (-len(text) % 8)
    target.write_bytes(len(text).to_bytes(8, "little") + text.encode())


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _main() -> None:
    parser = argparse.ArgumentParser("python -m flash_engram.strip", description=__doc__)
    parser.add_argument("source", metavar="SOURCE", help="the model's folder; it is not changed")
    parser.add_argument("target", metavar="TARGET", help="the folder to make")
    arguments = parser.parse_args()
    try:
        left_out = strip(arguments.source, arguments.target)
    except (CheckpointError, OSError, ValueError) as error:
        parser.exit(1, f"strip: {error}\n")
    print(f"{arguments.target} is the model without {left_out:,} bytes of tables")


if __name__ == "__main__":
    _main()
