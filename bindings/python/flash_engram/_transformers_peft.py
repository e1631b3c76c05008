"""Keeps peft from combining adapters without their trained rows."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ._torch_embedding import Embedding


def guard_weighted_adapters() -> None:
    """`add_weighted_adapter` combines only its own method's weights. It asks no module, and its
    class is chosen after our model is made, so only a wrapper on that class can refuse."""
    if (peft := sys.modules.get("peft")) is not None:
        _guard(peft.LoraModel)
        _guard(peft.IA3Model)


@functools.cache
def _guard(tuner: Any) -> None:
    stock: Callable[..., Any] = tuner.add_weighted_adapter

    @functools.wraps(stock)
    def add_weighted_adapter(self: Any, adapters: list[str], *args: Any, **options: Any) -> Any:
        for name in adapters:
            if _has_rows(self, name):
                raise ValueError(
                    f"adapters: {name!r} has trained rows, which add_weighted_adapter would leave "
                    "out; combine adapters that have none, and keep the rows in an overlay"
                )
        return stock(self, adapters, *args, **options)

    tuner.add_weighted_adapter = add_weighted_adapter


def _has_rows(model: Any, adapter: str) -> bool:
    return any(
        isinstance(module, Embedding)
        and module.trained_ids is not None
        and f".modules_to_save.{adapter}." in f".{name}."
        for name, module in model.named_modules()
    )
