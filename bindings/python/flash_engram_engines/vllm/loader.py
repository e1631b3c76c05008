"""vLLM's default loader, without the tables."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from ..settings import Settings
from ..weights import files_to_load, without_tables
from .replaced import replaced


@contextmanager
def skipping_tables(settings: Settings, found: Callable[[Path], None]) -> Iterator[None]:
    """`found` gets a model's folder after any download, and before the weights are read.

    vLLM's own hook for unused weights would not do: it maps each file to read its names, and still
    yields a table that shares its file with other weights.
    """
    prepare, iterate = DefaultModelLoader._prepare_weights, DefaultModelLoader._get_weights_iterator

    def prepare_weights(loader: Any, *arguments: Any, **options: Any) -> Any:
        folder, files, *rest = prepare(loader, *arguments, **options)
        files, mixed = files_to_load(files, settings, _whole_reader(loader.load_config))
        if mixed and loader.load_config.safetensors_load_strategy is None:
            loader.load_config.safetensors_load_strategy = "lazy"  # NFS defaults to "prefetch"
        found(Path(folder))
        return folder, files, *rest

    with (
        replaced(DefaultModelLoader, "_prepare_weights", prepare_weights),
        replaced(
            DefaultModelLoader,
            "_get_weights_iterator",
            lambda loader, source: without_tables(iterate(loader, source)),
        ),
    ):
        yield


def _whole_reader(config: Any) -> str | None:
    if config.load_format in ("fastsafetensors", "instanttensor"):
        return f"--load-format {config.load_format}"
    if config.safetensors_load_strategy in ("eager", "prefetch"):
        return f"--safetensors-load-strategy {config.safetensors_load_strategy}"
    return None
