"""What a layer, a table and a hasher have in common."""

from typing import Any, NoReturn, Self


class Loaded:
    """Holds nothing that a call changes, so a copy is the object itself."""

    device: str
    _SHOWN: tuple[str, ...] = ()

    def _describe(self, info: dict[str, Any]) -> None:
        self._cuda_index: int = info.pop("cuda_index")
        vars(self).update(info)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        kind = type(self).__name__
        raise TypeError(f"a {kind} cannot be pickled; load it again in the other process")

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in self._SHOWN)
        return f"{type(self).__name__}({shown})"
