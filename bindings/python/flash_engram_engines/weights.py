"""Keeps the tables out of what an engine's loader reads."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from flash_engram._safetensors import File
from flash_engram._table_tensors import has_table, is_all_table, is_table_tensor, trained_layers

from .settings import Settings, refusal


def files_to_load(
    files: list[str], settings: Settings, whole_reader: str | None
) -> tuple[list[str], bool]:
    """Those that hold more than tables, and whether any of them holds a part of one too.

    `whole_reader` names the engine's setting, if there is one, under which it reads whole files.
    Otherwise it maps them, and reads only the tensors that it uses.
    """
    if others := [file for file in files if not file.endswith(".safetensors")]:
        raise refusal(f"the model must be in safetensors, but the engine would load {others[0]}")
    headers = {file: File(Path(file)) for file in files}
    for file, header in headers.items():
        if any(map(settings.path_of, trained_layers(header))):
            raise refusal(
                f"{file} has trained rows, which the table from path may lack; convert this "
                "model's own table, and serve a folder from `python -m flash_engram.strip`"
            )
    kept = [file for file, header in headers.items() if not is_all_table(header)]
    mixed = [file for file in kept if has_table(headers[file])]
    if mixed and whole_reader:
        raise refusal(
            f"{whole_reader} would read all of {mixed[0]}, which holds a table among other "
            "weights; leave that setting out, or serve a folder from `python -m flash_engram.strip`"
        )
    return kept, bool(mixed)


def without_tables(weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    return ((name, tensor) for name, tensor in weights if not is_table_tensor(name))
