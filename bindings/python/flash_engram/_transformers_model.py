"""The methods of a transformers model that must know of its tables."""

import functools
import inspect
from pathlib import Path
from typing import Any

import transformers

from . import _transformers_load as loading
from . import _transformers_save as saving
from ._transformers_table import decoders, table_of


def _in_place_of(base: Any) -> Any:
    """transformers finds a model's weight conversions and abilities by its class's names."""

    def rename(subclass: Any) -> Any:
        for name in ("__module__", "__name__", "__qualname__"):
            setattr(subclass, name, getattr(base, name))
        return subclass

    return rename


@functools.cache
def _with_tables(base: Any) -> Any:
    @_in_place_of(base)
    class Model(base):
        __module__ = base.__module__

        def save_pretrained(
            self, save_directory: Any, *args: Any, merge_rows: bool = False, **options: Any
        ) -> float | None:
            """transformers' own, with the tables. `merge_rows` writes changed rows into the copy
            of a table, and gives the norm of the rounding error over that of the change."""
            stock = super().save_pretrained
            if not decoders(self) or getattr(self, "_hf_peft_config_loaded", False):
                if merge_rows:
                    raise ValueError("merge_rows: no table is saved; merge the adapter first")
                return stock(save_directory, *args, **options)  # with an adapter, that alone
            given = inspect.signature(stock).bind(save_directory, *args, **options).arguments
            target = Path(save_directory).absolute()
            return saving.save(
                self, lambda to: stock(to, *args, **options), target, given, merge_rows
            )

        def enable_adapters(self) -> None:
            """transformers' own leaves off the copies of modules, in which adapters keep rows."""
            super().enable_adapters()
            for decoder in loading.stock_decoders(self):
                for module in decoder.ple.modules():
                    if "modules_to_save" in module._modules:
                        module.enable_adapters(enabled=True)

        @staticmethod
        def _load_pretrained_model(
            model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **options: Any
        ) -> Any:
            given = model, state_dict, checkpoint_files, *args
            load = functools.partial(base._load_pretrained_model, *given, **options)
            expected = options.get("expected_keys") or ()
            return loading.load_adapter(model, load, checkpoint_files, state_dict, expected)

    if hasattr(base, "generate"):

        @functools.wraps(base.generate)
        def generate(self: Any, *args: Any, **options: Any) -> Any:
            tokens = base.generate(self, *args, **options)
            # Replayed graphs run none of our Python, and no later call follows the last step.
            for decoder in decoders(self):
                fused = decoder.ple is None
                (decoder.engram.layer if fused else table_of(decoder.ple).table).check()
            return tokens

        Model.generate = generate
    return Model


def _loader(base: Any, request: loading.Request) -> Any:
    """A class that serves one `from_pretrained`, and whose model then changes its class."""

    @_in_place_of(base)
    class Loader(base):
        __module__ = base.__module__

        def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
            super().__init__(config, *args, **kwargs)
            loading.drop_tables(self)

        @staticmethod
        def _load_pretrained_model(model: Any, _: object, paths: Any, load_config: Any) -> Any:
            for module in model.modules():
                if isinstance(module, transformers.PreTrainedModel) and loading.stock_decoders(
                    module
                ):
                    kind: Any = base if module is model else type(module)
                    module.__class__ = _with_tables(kind)
            stock = functools.partial(base._load_pretrained_model, model, load_config=load_config)
            return loading.load_model(request, stock, model, paths, load_config)

    return Loader


def load(base: Any, request: loading.Request, path: Any, options: dict[str, Any]) -> Any:
    """`base.from_pretrained`, with our tables."""
    return _loader(base, request).from_pretrained(path, **options)
