"""Checkpoints on the Hugging Face Hub, of which only the files that a layer needs are fetched."""

import contextlib
import errno
import json
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import _native
from ._arguments import StrPath
from ._errors import CheckpointError
from ._source import Source, local_source

# owner/name, then maybe @revision, then maybe a folder or a file in the repository.
_ADDRESS = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?((?:/\w[^/]*)*)/?", re.ASCII)
_SPLIT = re.compile(r"-\d{5}(-of-\d{5})(?=\.gguf$)")
_WEIGHTS = "model.safetensors"


def locate(name: str, path: StrPath, **what: Any) -> Source:
    """A checkpoint on this machine, after any download. The arguments are `local_source`'s.

    Whatever could be meant as a local path is one: only a `str` whose first part names nothing
    here is looked for on the Hub.
    """
    source = local_source(name, path, **what)
    address = _ADDRESS.fullmatch(path) if isinstance(path, str) else None
    if address is None or os.path.lexists(source.path.partition(b"/")[0]):
        return source
    try:
        import huggingface_hub
    except ImportError as error:
        raise _not_found(path, "a repository id needs `pip install flash-engram[hub]`") from error
    repository, revision, inside = address.groups()
    local = _Download(huggingface_hub, repository, revision).run(inside[1:], source.layer)
    return source._replace(path=os.fsencode(local))


def _not_found(path: StrPath, cause: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"{path} is not a local path, and {cause}")


def _is_part(name: str) -> bool:
    """Whether a safetensors file stands for its whole folder, as it does in a local path."""
    return name.endswith(".safetensors") and "-of-0" in name


class _Download:
    def __init__(self, hub: Any, repository: str, revision: str | None) -> None:
        self._hub = hub
        self._repository = repository
        self._revision = revision
        self._snapshot = Path()
        self._inside = ""
        self._names: list[str] = []
        self._fetched: set[str] = set()

    def run(self, inside: str, layer: int | None) -> Path:
        try:
            listing = self._hub.list_repo_files(self._repository, revision=self._revision)
        except Exception as error:  # the Hub's client raises those of whichever library it uses
            return self._cached(inside, error)
        is_file = inside in listing
        self._inside, chosen = posixpath.split(inside) if is_file else (inside, "")
        if chosen.endswith(".json"):  # the config or the index
            chosen = ""
        self._names = sorted(
            posixpath.basename(name) for name in listing if posixpath.dirname(name) == self._inside
        )
        for suffix, fetch in (
            (".safetensors", self._safetensors),
            (".gguf", self._gguf),
            (".onnx", self._onnx),
        ):
            if found := [name for name in self._ending(suffix) if chosen in ("", name)]:
                name = fetch(found, layer)  # which may have had no need of the chosen file
                return self._folder / (chosen if chosen in self._fetched else name)
        folders = sorted({posixpath.dirname(name) for name in listing} - {"", self._inside})
        raise CheckpointError(
            f"{self._repository}/{inside}: there is no .safetensors, .gguf or .onnx file"
            + (f"; add one of these folders to the id: {', '.join(folders)}" if folders else "")
        )

    def _cached(self, inside: str, cause: Exception) -> Path:
        """What an earlier download left, for a machine that is offline."""
        # No pattern, so that the client does not ask for the files that we never fetch.
        options: dict[str, Any] = {"allow_patterns": [], "local_files_only": True}
        with contextlib.suppress(FileNotFoundError):
            root = self._hub.snapshot_download(self._repository, revision=self._revision, **options)
            path = Path(root, _SPLIT.sub(r"-00001\1", inside))
            if _is_part(path.name) and not path.exists():  # the layer had no need of it
                path = path.parent
            if path.exists():
                return path
        address = posixpath.join(self._repository, inside).removesuffix("/")
        raise _not_found(address, f"the Hugging Face Hub gave: {cause}") from cause

    @property
    def _folder(self) -> Path:
        return self._snapshot / self._inside

    def _ending(self, suffix: str) -> list[str]:
        return [name for name in self._names if name.endswith(suffix) and "mmproj" not in name]

    def _fetch(self, names: Iterable[str]) -> None:
        """Skips what the repository lacks: opening the checkpoint names it."""
        for name in names:
            if name in self._names or "/" in name:
                inside = posixpath.join(self._inside, name)
                path = self._hub.hf_hub_download(self._repository, inside, revision=self._revision)
                self._snapshot = Path(path).parents[inside.count("/")]
                # A snapshot is named after its commit. All further files must be of that one.
                self._revision = self._snapshot.name
                self._fetched.add(name)

    def _safetensors(self, found: list[str], layer: int | None) -> str:
        alone = len(found) == 1 and found[0] != _WEIGHTS and not _is_part(found[0])
        if alone or "config.json" not in self._names:  # as a converted layer is
            self._fetch([self._only(found), "config.json"])
            self._fetch(self._needed(found[0], layer))
            return found[0]
        indexes = self._ending(".safetensors.index.json")
        if _WEIGHTS in self._names:  # which the index yields to
            indexes, found = [], [_WEIGHTS]
        elif _is_part(found[0]):  # without an index, any part may have the layer's tensors
            found = self._ending(".safetensors")
        self._fetch(["config.json", *indexes])
        if not indexes:
            # The config alone refuses a model without the layer. Weights that an earlier download
            # left would be taken for the whole model.
            if not any(self._folder.glob("*.safetensors")):
                self._needed("", layer)
            self._fetch(found)
        self._fetch(self._needed("", layer))
        return ""

    def _needed(self, name: str, layer: int | None) -> list[str]:
        """The files that those fetched so far ask for."""
        path = os.fsencode(self._folder / name)
        needed: list[str] = json.loads(_native.checkpoint_files(Source(path, layer)))["files"]
        if "tokenizer.json" in needed and "tokenizer.json" not in self._names:
            needed.append("engram_token_map.json")
        return needed

    def _gguf(self, found: list[str], layer: int | None) -> str:
        """No index says which part has a tensor, so parts are fetched until the layer is whole."""
        model = self._only({_SPLIT.sub("", name) for name in found})
        parts = [name for name in self._ending(".gguf") if _SPLIT.sub("", name) == model]
        for part in parts:
            self._fetch([part])
            try:
                _native.inspect(Source(os.fsencode(self._folder / part), layer))
                break
            except CheckpointError as error:
                if "is missing" not in str(error):
                    raise
        return parts[0]

    def _onnx(self, found: list[str], _layer: int | None) -> str:
        graphs = found
        if "genai_config.json" in self._names:
            self._fetch(["genai_config.json"])
            config = json.loads((self._folder / "genai_config.json").read_bytes())
            graphs = [config["model"]["decoder"]["filename"]]
        stems = ("engram.onnx", *graphs)  # external data is named after its graph
        self._fetch(name for name in self._names if name.startswith(stems))
        return ""

    def _only(self, models: Iterable[str]) -> str:
        first, *others = sorted(models)
        if others:
            raise CheckpointError(
                f"{self._repository}: there are several models, so add a file's name to the id: "
                + ", ".join([first, *others])
            )
        return first
