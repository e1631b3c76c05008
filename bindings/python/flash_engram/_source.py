"""What to read of which checkpoint."""

from typing import NamedTuple

from ._arguments import StrPath, integer, path_bytes, text
from ._arrays import Array


class Source(NamedTuple):
    """The fields of an engram_source."""

    path: bytes
    layer: int | None = None
    token_map: Array | None = None
    tensor: str | None = None
    zero_centered_norms: bool | None = None
    listing: list[str] | None = None
    part: str = "layer"


def local_source(
    name: str,
    path: StrPath,
    layer: int | None = None,
    token_map: Array | None = None,
    tensor: str | None = None,
    zero_centered_norms: bool | None = None,
) -> Source:
    """Checks a caller's arguments. `name` is that of `path`."""
    if not isinstance(zero_centered_norms, bool | None):
        raise TypeError(f"zero_centered_norms: {zero_centered_norms!r} is not True, False or None")
    return Source(
        path_bytes(name, path),
        None if layer is None else integer("layer", layer, bits=32),
        token_map,
        None if tensor is None else text("tensor", tensor),
        zero_centered_norms,
    )
