"""Our table inside transformers' own Engram layer, and how to find it there."""

import json
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from ._origin import Origin
from ._overlay import Overlay
from ._safetensors import File
from ._table import Table
from ._table_tensors import CODEBOOK, OVERLAID, TRAINED
from ._torch_embedding import Embedding
from ._transformers_peft import guard_weighted_adapters

TABLE = "ple_embedding.ngram_embedding."
"""Under a layer's prefix, like the next."""
HASH = tuple(
    f"ple_embedding.{name}"
    for name in ("layer_multipliers", "ngram_heads_vocab_sizes", "ngram_heads_offsets")
)

_OF_A_LAYER = re.compile(r"((?:base_model\.|model\.|language_model\.)*layers\.(\d+)\.ple\.)(.*)")


def names_in_layer(names: Any, layer: int) -> Iterator[tuple[str, str]]:
    """Those of a decoder layer's Engram layer, each as its prefix and the rest."""
    for name in names:
        if (match := _OF_A_LAYER.fullmatch(name)) and int(match[2]) == layer:
            yield match[1], match[3]


def is_stored_table(rest: str) -> bool:
    return rest.startswith(TABLE) and rest.removeprefix(TABLE) not in (*TRAINED, *OVERLAID)


class Rows(NamedTuple):
    """Some rows of a table, with their values in float32. Both are on the CPU."""

    ids: Tensor
    values: Tensor


def rows_in(overlays: Iterable[Overlay], layer: int, *modes: str) -> Tensor:
    """The ids of a layer's rows that its overlays change in one of these modes."""
    parts = (p for o in overlays for p in [p for p in o.parts if p.layer == layer] or o.parts)
    return union(*(torch.tensor(part.row_ids) for part in parts if part.mode in modes))


def union(*ids: Tensor | None) -> Tensor:
    given = (some.to("cpu", torch.int64) for some in ids if some is not None)
    return torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *given]).unique()


class Folder:
    """A checkpoint of our own making, which lasts as long as this object."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="flash-engram-"))
        self.remove = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)
        (self.path / "config.json").write_text(json.dumps(config))

    def write(self, layer: int, tensors: Mapping[str, Tensor]) -> Path:
        """`tensors` are named from the layer's prefix on."""
        named = {f"model.layers.{layer}.ple.{name}": t.contiguous() for name, t in tensors.items()}
        path = self.path / "model.safetensors"
        safetensors.torch.save_file(named, path, {"format": "pt"})
        return path

    def link(self, files: list[File], layer: int, beside: tuple[str, ...] = ()) -> Path:
        """Shows only a layer's hash and stored table, and the tensors `beside` that table."""
        index: dict[str, str] = {}
        for number, file in enumerate(files):
            link = f"{number}-{file.path.name}"
            names = [
                prefix + rest
                for prefix, rest in names_in_layer(file.tensors, layer)
                if is_stored_table(rest) or rest in HASH or rest.removeprefix(TABLE) in beside
            ]
            if CODEBOOK in file.tensors:
                names.append(CODEBOOK)
            if names:
                (self.path / link).symlink_to(file.path)
                index |= dict.fromkeys(names, link)
        view = {"weight_map": index, "flash_engram_listed_only": True}
        (self.path / "model.safetensors.index.json").write_text(json.dumps(view))
        return self.path

    def __deepcopy__(self, memo: object) -> "Folder":
        return self


class NgramTable(Embedding):
    """The `ngram_embedding` of transformers' layer."""

    _origin: Origin

    def __init__(
        self,
        origin: Origin,
        device: Any,
        *,
        overlays: list[Overlay],
        layer: int,
        config: Any,
        files: list[File],
        folder: Folder | None,
    ) -> None:
        super().__init__(origin.load(device, overlay=overlays))
        self._origin, self._folder = origin, folder
        self.layer, self.config = layer, config
        self.files = [file.hold() for file in files]
        """Those with the table's tensors. None has them if the table is not the checkpoint's."""
        self.quantization: dict[str, Any] | None = None
        """The `quantization_config` under which transformers reads those tensors."""
        self.kept_ids: dict[tuple[str, str], Tensor] = {}
        """The rows that the checkpoint keeps beside the table, as `TRAINED` or `OVERLAID`."""

    @property
    def origin(self) -> Origin:
        return self._origin

    def _hold(self, table: Table) -> None:
        if hasattr(self, "table"):
            self.table._watchers.discard(self)
        super()._hold(table)
        table._watchers.add(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For a copy, such as an adapter's."""
        super().__setstate__(state)
        self.table._watchers.add(self)

    def _resize(self, ids: Tensor) -> torch.nn.Parameter:
        guard_weighted_adapters()
        return super()._resize(ids)

    def expect_overlays(self, overlays: tuple[Overlay, ...]) -> None:
        """What is trained is added to the row as it is now, so no replacement may come or go."""
        if self.trained_ids is None:
            return
        replaced = rows_in(set(overlays) ^ set(self.table.overlays), self.layer, "replace")
        both = replaced[torch.isin(replaced, self.trained_ids.cpu())]
        if len(both):
            raise ValueError(
                f"overlay: row {int(both[0])} of layer {self.layer} is trained, and that would be "
                "added to other values if an overlay that replaces it were set or removed; load "
                'the model with engram={"overlay": ...}, or with fused=True'
            )

    def overlaid_ids(self) -> Tensor:
        """The rows that `table` does not give as they are stored."""
        given = rows_in(self.table.overlays, self.layer, "add", "replace")
        return union(self.kept_ids.get(OVERLAID), given)

    def values(self, ids: Tensor, trained: Rows | None) -> Rows:
        """These rows, which rise, as they are with the overlays and `trained`, which they cover."""
        values = self.table.lookup(ids)
        self.table.check()
        if trained is not None:
            values[torch.searchsorted(ids, trained.ids)] += trained.values
        return Rows(ids, values)

    def replace(self, tensors: Mapping[str, Tensor]) -> None:
        """Takes the table of a state dict. It goes through a file, so any placement can have it."""
        shape = tuple(tensors[TABLE + "weight"].shape)
        if shape != (self.num_embeddings, self.embedding_dim):
            raise ValueError(
                f"{TABLE}weight: the shape is {shape}, but the table's is "
                f"{(self.num_embeddings, self.embedding_dim)}"
            )
        folder = Folder(config_of(self.config))
        path = folder.write(self.layer, tensors)
        origin = Origin(path, self.layer, **self._origin.options)
        self._hold(origin.load(self.table.device, overlay=self.table.overlays))
        self.kept_ids = {}
        self._origin, self._folder, self.files = origin, folder, [File(path)]


def config_of(config: Any) -> dict[str, Any]:
    return json.loads(config.to_json_string(use_diff=False))


def decoders(model: torch.nn.Module) -> list[Any]:
    """The decoder layers that have an Engram layer of ours, fused or not."""
    with_layer = (m for m in model.modules() if "engram" in vars(m) or "engram" in m._modules)
    return [module for module in with_layer if hasattr(module, "ple")]


def unfused_layers(model: torch.nn.Module, caller: str) -> list[Any]:
    found = decoders(model)
    if not found:
        raise TypeError("model: it is not from flash_engram.transformers.from_pretrained")
    if any(decoder.ple is None for decoder in found):
        raise frozen(caller)
    return [decoder.ple for decoder in found]


def unwrapped(module: Any, newest: bool = False) -> Any:
    """The module that runs, where peft keeps a copy of it for each adapter.

    `newest` asks for the copy of the adapter that was added last, and so is being loaded.
    """
    if "modules_to_save" not in module._modules:
        return module
    copies = module.modules_to_save
    names = (
        list(copies)[::-1] if newest else [] if module.disable_adapters else module.active_adapters
    )
    return next((copies[name] for name in names if name in copies), module.original_module)


def hash_of(ple: Any, newest: bool = False) -> Any:
    return unwrapped(unwrapped(ple, newest).ple_embedding, newest)


def table_of(ple: Any, newest: bool = False) -> NgramTable:
    return unwrapped(hash_of(ple, newest).ngram_embedding, newest)


def follow_weights(ple: Any, _arguments: object) -> None:
    """A hook. FSDP2 and mixed precision move and cast parameters, and call no module's `.to()`."""
    table, weight = table_of(ple), ple.norm_key.weight
    if table.dtype != weight.dtype:
        table.dtype = weight.dtype
    if table.device != weight.device and not weight.is_meta:  # as an offloaded one is
        table.device = weight.device


def take_table(decoder: Any, state_dict: dict[str, Any], prefix: str, *_: object) -> None:
    """A hook of `load_state_dict`, for the tensors that no parameter is waiting for."""
    stem = prefix + "ple."
    if decoder.ple is None:
        if name := next((name for name in state_dict if name.startswith(stem)), None):
            raise frozen(name)
        return
    table = table_of(decoder.ple, newest=True)
    if stem + TABLE + "weight" in state_dict:
        own = hash_of(decoder.ple).state_dict(prefix="ple_embedding.")
        tensors = {name: state_dict.get(stem + name, own[name]) for name in HASH}
        for name in [name for name in state_dict if name.startswith(stem + TABLE + "weight")]:
            tensors[name.removeprefix(stem)] = state_dict.pop(name)
        table.replace(tensors)
    # peft leads a tensor to its adapter's copy only if that has the tensor already.
    path = next(name for name, module in decoder.named_modules() if module is table)
    for name in TRAINED:
        if stem + TABLE + name in state_dict:
            state_dict[f"{prefix}{path}.{name}"] = state_dict.pop(stem + TABLE + name)


def frozen(what: str) -> ValueError:
    return ValueError(
        f"{what}: this Engram layer is fused, and so frozen; load the model without fused=True, "
        "and call fuse(model) once its weights are final"
    )
