"""The tables of one worker process, whatever its engine."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import flash_engram as fe
from flash_engram._overlay import overlays_by_layer

from .settings import NAME, Settings, refusal

# A table queues no more advice than this many tokens need.
_MOST_ADVISED_TOKENS = 1 << 16


class ServedTable:
    """One layer's table, as the engine's model expects it. It is made with the model, and opened
    once the engine has found the model's files."""

    table: fe.Table

    def __init__(self, layer: int, rows: int, width: int, dtype: Any) -> None:
        """The hash reaches `rows` rows. The table may be padded beyond them."""
        self.layer, self.rows, self.width, self.dtype = layer, rows, width, dtype
        self._adviser: fe.Hasher | None = None

    def open(
        self,
        settings: Settings,
        folder: Path,
        device: Any,
        shard: tuple[int, int] | None,
        overlays: list[fe.Overlay],
    ) -> None:
        path = settings.path_of(self.layer)
        if path is not None:
            self._expect_same_hash(path, folder)
        try:
            self.table = fe.Table.load(
                path or folder,
                layer=self.layer,
                device=device,
                dtype=self.dtype,
                placement=settings.table,
                threads=settings.threads,
                cache_bytes=settings.cache_bytes,
                shard=shard,
                shared_table=NAME if settings.table in ("auto", "host") else None,
                overlay=overlays,
                progress=False,
            )
        except fe.CheckpointError as error:
            if path is not None:
                raise
            advice = f"if the model's folder lacks the table of layer {self.layer}, give its path"
            raise refusal(f"{error}; {advice}") from error
        if self.table.width != self.width or self.table.rows < self.rows:
            raise refusal(
                f"{path or folder} has {self.table.rows} rows of {self.table.width}, but layer "
                f"{self.layer} of the model reads {self.rows} rows of {self.width}"
            )
        if self.table.placement == "disk":
            self._adviser = fe.Hasher.load(path or folder, self.layer, threads=1)

    def _expect_same_hash(self, path: str, folder: Path) -> None:
        """Another model's table may have the right shape, and would give wrong rows in silence."""
        try:
            hashers = [fe.Hasher.load(path, self.layer, threads=1)]
        except ValueError as error:
            raise refusal(f"{path} has no table for layer {self.layer}: {error}") from error
        hashers.append(fe.Hasher.load(folder, self.layer, threads=1))
        tokens = np.arange(min(hasher.vocab_size for hasher in hashers))[None]
        given, own = (hasher(tokens) for hasher in hashers)
        # The files may differ in which tokens they skip, and the engine decides that itself.
        if given.shape != own.shape or ((given != own) & (given >= 0) & (own >= 0)).any():
            raise refusal(
                f"{path} has another model's table: it hashes tokens to other rows than layer "
                f"{self.layer} of {folder}"
            )

    def advise(self, tokens: Sequence[int], start: int) -> None:
        if (hasher := self._adviser) is None or start >= len(tokens):
            return
        history = min(start, hasher.order - 1)
        ids = np.asarray(tokens[start - history : start + _MOST_ADVISED_TOKENS], np.int64)
        # An image's placeholders may lie outside the vocabulary, and advice need not be exact.
        self.table.advise(hasher(ids.clip(0, hasher.vocab_size - 1)[None])[0, history:])


class ServedTables(dict[int, ServedTable]):
    """By layer. A rank of a pipeline has only those of its own layers."""

    def __init__(self, settings: Settings, layers: list[int], logger: logging.Logger) -> None:
        """`layers` are all of the model's that have a table."""
        self.settings = settings
        self.is_open = False
        named = [(f"the overlay {file}", fe.Overlay.load(file)) for file in settings.overlay]
        try:
            self._overlays = overlays_by_layer(named, layers)
        except ValueError as error:
            raise refusal(str(error)) from None
        self._logger = logger

    def add(self, table: ServedTable) -> ServedTable:
        if self.is_open or table.layer in self:
            raise refusal("a second model with an Engram table, such as a draft, is not served")
        self[table.layer] = table
        return table

    def open(self, folder: Path, device: Any, shard: tuple[int, int] | None = None) -> None:
        """Only the first call counts: a draft model's files are found after the model's."""
        if self.is_open:
            return
        for layer, served in self.items():
            served.open(self.settings, folder, device, shard, self._overlays[layer])
            self._logger.info(
                "FlashEngram serves the table of layer %d from %s: %s, %.1f GB, placement %s%s",
                layer,
                self.settings.path_of(layer) or folder,
                served.table.format,
                served.table.nbytes / 1e9,
                served.table.placement,
                "".join(f", {overlay}" for overlay in served.table.overlays),
            )
        self.is_open = True

    def advise(self, tokens: Sequence[int], start: int = 0) -> None:
        """Starts to read the rows of a prompt's tokens from `start` on, if they are on disk."""
        for served in self.values():
            served.advise(tokens, start)

    def check(self) -> None:
        """Raises a failed read of any step that the GPU has finished. A graph's replay calls no
        table, so nothing else would."""
        for served in self.values():
            served.table.check(wait=False)
