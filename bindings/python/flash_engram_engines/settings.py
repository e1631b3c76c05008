"""What an operator asks of a plug-in, in the same words for every engine."""

import dataclasses
import os
import re
from importlib import metadata
from typing import Any

NAME = "flash_engram"
_PLACEMENTS = ("auto", "device", "host", "disk")


def refusal(cause: str) -> ValueError:
    return ValueError(f"{NAME}: {cause}")


def is_named_in(text: str) -> bool:
    """Also in another spelling, such as the package's, which the engine would ignore."""
    return re.search("flash.?engram", text, re.IGNORECASE) is not None


def release_of(package: str) -> str:
    """Without its patch level."""
    return ".".join(metadata.version(package).split(".")[:2])


def expect_release(package: str, served: str) -> None:
    """The plug-ins rely on classes that an engine may change in any minor release."""
    if release_of(package) != served:
        raise refusal(
            f"{package} is {metadata.version(package)}, but this plug-in serves only {served}.x"
        )


@dataclasses.dataclass(frozen=True)
class Settings:
    table: str = "auto"
    path: str | dict[int, str] | None = None
    """For every layer, or by layer. None stands for the model's own files."""
    overlay: tuple[str, ...] = ()
    cache_bytes: int | None = None
    threads: int | None = None

    @classmethod
    def parse(cls, given: Any) -> "Settings":
        """From a JSON object."""
        keys = [field.name for field in dataclasses.fields(cls)]
        if not isinstance(given, dict):
            raise refusal(f'found {given!r}, but it must be an object, such as {{"table": "disk"}}')
        if unknown := [key for key in given if key not in keys]:
            raise refusal(f"{unknown[0]!r} is not one of the keys {', '.join(keys)}")
        table = given.get("table", cls.table)
        if table not in _PLACEMENTS:
            raise refusal(f"table is {table!r}, but must be one of {', '.join(_PLACEMENTS)}")
        return cls(
            table,
            _paths(given.get("path")),
            _overlays(given.get("overlay")),
            _count("cache_bytes", given.get("cache_bytes"), 0),
            _count("threads", given.get("threads"), 1),
        )

    def expect_layers(self, layers: list[int]) -> None:
        """`layers` are those of the model that have a table."""
        for layer in self.path if isinstance(self.path, dict) else ():
            if layer not in layers:
                raise refusal(
                    f"path names layer {layer}, but the model's Engram layers, counted from 0, "
                    f"are {layers}"
                )

    def path_of(self, layer: int) -> str | None:
        return self.path.get(layer) if isinstance(self.path, dict) else self.path


def engram_layers(text_config: Any) -> list[int]:
    """Counted from 0, which Qwen's and Hy4-flash's configs do not."""
    qwen = [layer - 1 for layer in getattr(text_config, "ple_layer_ids", None) or ()]
    first = 1 if hasattr(text_config, "engram_layer_head_vocab_sizes") else 0
    return qwen or [layer - first for layer in getattr(text_config, "engram_layer_ids", None) or ()]


def _count(key: str, value: Any, least: int) -> int | None:
    if value is not None and (type(value) is not int or value < least):
        raise refusal(f"{key} is {value!r}, but must be an integer of {least} or more")
    return value


def _path(key: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise refusal(f"{key} is {value!r}, but must be the name of a file or a folder")
    return os.path.expanduser(value)  # no shell does that inside JSON


def _overlays(value: Any) -> tuple[str, ...]:
    files = [] if value is None else value if isinstance(value, list | tuple) else [value]
    return tuple(_path("overlay", file) for file in files)


def _paths(value: Any) -> str | dict[int, str] | None:
    if not isinstance(value, dict):
        return None if value is None else _path("path", value)
    if wrong := [layer for layer in value if not str(layer).isdecimal()]:
        raise refusal(f"path has the key {wrong[0]!r}, but its keys must be numbers of layers")
    return {int(layer): _path(f"path of layer {layer}", path) for layer, path in value.items()}
