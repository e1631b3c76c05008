"""One repository in the cache of the Hub's client, and what a machine that is offline must know."""

import contextlib
import json
import os
import uuid
from pathlib import Path
from typing import Any


class RepositoryCache:
    """The client keeps `snapshots/COMMIT/` and, in `refs/REVISION`, one commit. Any program's
    download moves that on before it has a file, and a snapshot does not tell which files it lacks.
    So a file of our own has each revision's earlier commits, and each commit's listing."""

    def __init__(self, root: Path, repository: str) -> None:
        self._folder = root / f"models--{repository.replace('/', '--')}"
        self._notes = self._folder / "flash_engram.json"

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def commits_of(self, revision: str) -> list[str]:
        """Those that have a snapshot, the latest first. A commit is a revision too."""
        commits = [revision, *self._read_notes()["commits"].get(revision, [])]
        with contextlib.suppress(OSError):
            commits.insert(0, self._ref(revision).read_text().strip())
        return [c for c in dict.fromkeys(commits) if c and self.snapshot(c).is_dir()]

    def listing(self, commit: str) -> list[str]:
        """Of a commit that only other programs fetched, the files that they did."""
        noted: list[str] | None = self._read_notes()["listings"].get(commit)
        snapshot = self.snapshot(commit)
        return noted or [str(p.relative_to(snapshot)) for p in snapshot.rglob("*") if p.is_file()]

    def note_download(self, revision: str, commit: str, listing: list[str]) -> None:
        """Makes `commit` the revision's latest."""
        notes = self._read_notes()
        notes["commits"][revision] = [*dict.fromkeys([commit, *self.commits_of(revision)])]
        notes["listings"] = {
            noted: files
            for noted, files in (notes["listings"] | {commit: listing}).items()
            if self.snapshot(noted).is_dir()
        }
        with contextlib.suppress(OSError):  # a cache may be read-only
            _write(self._notes, json.dumps(notes))
            if revision != commit:
                _write(self._ref(revision), commit)

    def _ref(self, revision: str) -> Path:
        return self._folder / "refs" / revision

    def _read_notes(self) -> dict[str, Any]:
        notes: dict[str, Any] = {"commits": {}, "listings": {}}
        with contextlib.suppress(OSError, ValueError):
            notes |= json.loads(self._notes.read_bytes())
        return notes


def _write(path: Path, text: str) -> None:
    """Whole or not at all, since other processes read it meanwhile."""
    if path.is_file() and path.read_bytes() == text.encode():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}")
    try:
        partial.write_text(text)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
