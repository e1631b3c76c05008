"""Rows of a table that are changed while its file is left alone."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from . import _native
from ._arguments import StrPath, integer, path_bytes, text
from ._arrays import Array

if TYPE_CHECKING:
    from ._table import Table


class Overlay:
    """Values that are added to some rows after dequantizing, or that take their place.

    One that was made for a table, or set on one, records that table's shape and hash constants,
    and is refused by another.
    """

    __module__ = "flash_engram"
    _is_trained = False
    """Whether it is all that is left of a fused model's trained rows."""

    def __init__(
        self,
        row_ids: Array,
        values: Array,
        mode: str = "add",
        *,
        layer: int | None = None,
        table: "Table | None" = None,
    ) -> None:
        """Copies both arrays.

        Args:
            row_ids: (rows) integers, none of them twice.
            values: (rows, width) floating-point numbers, which are kept as float32.
            mode: "add" or "replace".
            layer: The decoder layer that it is for.
            table: The table that it is for.
        """
        if table is not None and not isinstance(getattr(table, "_native", None), _native.Table):
            raise TypeError(f"table: {type(table).__name__} is not a Table")
        self._native = _native.new_overlay(
            _on_host(row_ids),
            _floats(values),
            text("mode", mode),
            None if layer is None else integer("layer", layer, bits=32),
            None if table is None else table._native,
        )

    @classmethod
    def _of(cls, native: _native.Overlay) -> Self:
        overlay = cls.__new__(cls)
        overlay._native = native
        return overlay

    @classmethod
    def load(cls, path: StrPath) -> Self:
        """Reads what `save` wrote, or a .pleo file of ENGRAFT."""
        return cls._of(_native.load_overlay(path_bytes("path", path)))

    @classmethod
    def join(cls, overlays: Iterable["Overlay | StrPath"]) -> Self:
        """One overlay with the parts of all, as for the layers of one model."""
        return cls._of(_native.join_overlays(natives(as_overlays(list(overlays)))))

    def save(self, path: StrPath) -> None:
        """Writes a safetensors file, which replaces an older one whole or not at all."""
        self._native.save(path_bytes("path", path))

    @property
    def parts(self) -> tuple[Self, ...]:
        """Those that were joined. Each has the four attributes below."""
        count = self._native.info()["parts"]
        return (
            (self,) if count == 1 else tuple(self._of(self._native.part(i)) for i in range(count))
        )

    @property
    def row_ids(self) -> np.ndarray[Any, np.dtype[np.int64]]:
        return self._field("row_ids")

    @property
    def values(self) -> np.ndarray[Any, np.dtype[np.float32]]:
        return self._field("values")

    @property
    def mode(self) -> str:
        return self._field("mode")

    @property
    def layer(self) -> int | None:
        layer = self._field("layer")
        return None if layer < 0 else layer

    def _field(self, name: str) -> Any:
        info = self._native.info()
        if info["parts"] != 1:
            raise ValueError(f"{name}: this overlay has {info['parts']} parts; ask one of `parts`")
        return info[name]

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Overlay cannot be pickled; save it, and pass its path")

    def __repr__(self) -> str:
        shown = (f"{p.mode} {len(p.row_ids)} rows of layer {p.layer}" for p in self.parts)
        return f"Overlay({', '.join(shown).replace(' of layer None', '')})"


Overlays = Overlay | StrPath | list[Any] | tuple[Any, ...] | None
"""An overlay, the path of one, or a list of those."""


def as_overlays(given: Overlays) -> tuple[Overlay, ...]:
    items = [] if given is None else given if isinstance(given, list | tuple) else [given]
    for item in items:
        if not isinstance(item, Overlay | str | os.PathLike):
            raise TypeError(f"overlay: {type(item).__name__} is neither an Overlay nor a path")
    return tuple(item if isinstance(item, Overlay) else Overlay.load(item) for item in items)


def overlays_by_layer(
    overlays: Iterable[tuple[str, Overlay]], layers: list[int]
) -> dict[int, list[Overlay]]:
    """Deals out a model's overlays, each of which comes with its name for a message.

    A table refuses an overlay that has nothing for it, and passes over the parts for other layers.
    So each gets only its own, and a part that no table would take is refused here.
    """
    chosen: dict[int, list[Overlay]] = {layer: [] for layer in layers}
    for name, overlay in overlays:
        named = {part.layer for part in overlay.parts}
        if None in named and len(layers) > 1:
            raise ValueError(
                f"{name} does not say which of the layers {layers} it is for; make it with "
                "fe.Overlay(..., layer=)"
            )
        if len(layers) == 1 and len(named - {None}) <= 1:
            named = {layers[0]}  # the table decides, which goes by the hash where that is known
        for layer in named:
            if layer not in chosen:
                raise ValueError(
                    f"{name} has rows for layer {layer}, but the model's Engram layers, counted "
                    f"from 0, are {layers}"
                )
            chosen[layer].append(overlay)
    return chosen


def natives(overlays: Iterable[Overlay]) -> list[_native.Overlay]:
    return [overlay._native for overlay in overlays]


def _on_host(array: Array) -> Array:
    """A PyTorch tensor may be a parameter on a GPU."""
    return array.detach().cpu() if hasattr(array, "detach") else array


def _floats(values: Array) -> Array:
    """NumPy's and Python's own floats are float64."""
    if isinstance(values, list | tuple) or getattr(values, "dtype", None) == np.float64:
        return np.asarray(values, np.float32)
    return _on_host(values)
