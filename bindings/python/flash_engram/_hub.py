"""Checkpoints on the Hugging Face Hub, of which only the files that the library asks for are
fetched."""

import errno
import json
import os
import re
import urllib.parse
from pathlib import Path
from typing import Any, Literal

from . import _native
from ._arguments import StrPath
from ._errors import CheckpointError
from ._hub_cache import RepositoryCache
from ._source import Source, local_source

# owner/name, then maybe @revision, then maybe a folder or a file in the repository. As in the Hub's
# own addresses, a slash within a branch's name is written %2F.
_WORD = r"\w[\w.+-]*"
_REVISION = rf"(?:refs/(?:pr|convert|heads|tags)/)?{_WORD}(?:%2[Ff]{_WORD})*"
_ADDRESS = re.compile(rf"(\w[\w.-]*/\w[\w.-]*)(?:@({_REVISION}))?((?:/\w[^/]*)*)/?", re.ASCII)

Part = Literal["layer", "table", "hash", "dense"]


def locate(name: str, path: StrPath, *, part: Part = "layer", **what: Any) -> Source:
    """A checkpoint on this machine, after any download. The arguments are `local_source`'s, and
    `part` is what will be loaded; "dense" is all of a layer but its table.

    Whatever could be meant as a local path is one: only a `str` whose first part names nothing
    here is looked for on the Hub.
    """
    source = local_source(name, path, **what)
    address = _ADDRESS.fullmatch(path) if isinstance(path, str) else None
    if address is None or os.path.lexists(source.path.partition(b"/")[0]):
        return source
    try:
        import huggingface_hub.constants
    except ImportError as error:
        raise _not_found(path, "a repository id needs `pip install flash-engram[hub]`") from error
    repository, revision, inside = address.groups()
    revision = urllib.parse.unquote(revision or "main")
    download = _Download(
        huggingface_hub, repository, revision, inside[1:], source._replace(part=part)
    )
    return source._replace(path=os.fsencode(download.run(path)))


def _not_found(path: StrPath, cause: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, f"{path} is not a local path, and {cause}")


class _Download:
    def __init__(
        self, hub: Any, repository: str, revision: str, inside: str, source: Source
    ) -> None:
        self._api = hub.HfApi()
        self._repository = repository
        self._revision = revision
        self._inside = inside
        self._source = source
        self._root = Path(hub.constants.HF_HUB_CACHE).expanduser()
        self._cache = RepositoryCache(self._root, repository)

    def run(self, address: StrPath) -> Path:
        try:
            info = self._api.repo_info(self._repository, revision=self._revision)
        except Exception as error:  # the Hub's client raises those of whichever library it uses
            return self._offline(address, error)
        listing = [file.rfilename for file in info.siblings]
        # Files are asked for by commit, so that all are of one, and the revision stays with the
        # older commit until this one is whole.
        while True:
            missing, path = self._ask(info.sha, listing)
            if not missing:
                self._cache.note_download(self._revision, info.sha, listing)
                return path
            for name in missing:
                self._fetch(info.sha, name)

    def _fetch(self, commit: str, name: str) -> None:
        self._api.hf_hub_download(self._repository, name, revision=commit, cache_dir=self._root)
        (self._cache.snapshot(commit) / name).stat()  # or the library would ask for it for ever

    def _offline(self, address: StrPath, cause: Exception) -> Path:
        """The latest commit of the revision that earlier downloads left whole."""
        refusal = None
        for commit in self._cache.commits_of(self._revision):
            try:
                missing, path = self._ask(commit, self._cache.listing(commit))
            except FileNotFoundError:
                continue
            except CheckpointError as error:
                refusal = refusal or error
                continue
            if not missing:
                return path
        raise refusal or _not_found(address, f"the Hugging Face Hub gave: {cause}") from cause

    def _ask(self, commit: str, listing: list[str]) -> tuple[list[str], Path]:
        """The repository's files to fetch next, and the path to load once there are none."""
        is_folder = any(name.startswith(f"{self._inside}/") for name in listing)
        inside = f"{self._inside}/" if is_folder else self._inside
        folder = inside[: inside.rfind("/") + 1]
        snapshot = self._cache.snapshot(commit)
        question = self._source._replace(
            path=os.fsencode(f"{snapshot}/{inside}"),
            listing=[name.removeprefix(folder) for name in listing if name.startswith(folder)],
        )
        answer = json.loads(_native.checkpoint_files(question))
        return [folder + name for name in answer["files"]], snapshot / folder / answer["name"]
