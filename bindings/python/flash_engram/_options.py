"""How a layer or a table runs, wherever its weights come from."""

from typing import Any

from . import _native
from ._arguments import device_name, dtype_name, integer, pair, text
from ._overlay import Overlay, natives

_NO_CACHE = -1


def load_options(
    device: Any = "cpu",
    dtype: Any = None,
    table: str = "auto",
    *,
    placement_name: str = "table",
    projection: str = "default",
    threads: int | None = None,
    shard: tuple[int, int] | None = None,
    cache_bytes: int | None = None,
    shared_table: str | None = None,
    overlays: tuple[Overlay, ...] = (),
) -> _native.LoadOptions:
    """The arguments of `Layer.load` as the C interface has them, where 0 is each one's default."""
    rank, count = (0, 0) if shard is None else _shard(shard)
    return _native.LoadOptions(
        device_name(device),
        text(placement_name, table),
        text("projection", projection),
        0 if dtype is None else _native.dtype_code(dtype_name(dtype)),
        0 if threads is None else integer("threads", threads, bits=32),
        rank,
        count,
        0 if cache_bytes is None else _cache_bytes(cache_bytes),
        "" if shared_table is None else text("shared_table", shared_table),
        natives(overlays),
    )


def _shard(shard: tuple[int, int]) -> tuple[int, int]:
    rank, count = (
        integer("shard", part, bits=32) for part in pair("shard", shard, "(rank, count)")
    )
    if not 0 <= rank < count:
        raise ValueError(
            f"shard: the rank is {rank}, but must be from 0 to below the count {count}"
        )
    return rank, count


def _cache_bytes(limit: int) -> int:
    if integer("cache_bytes", limit) < 0:
        raise ValueError(f"cache_bytes: {limit} is negative")
    return int(limit) or _NO_CACHE
