"""The one record that every suite reports, and its JSON form."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

OURS = "FlashEngram"


@dataclass(frozen=True)
class Timing:
    """Microseconds for one call: the median, and the 10th and 90th percentiles."""

    median: float
    low: float
    high: float
    samples: int

    @classmethod
    def of(cls, microseconds: Sequence[float]) -> "Timing":
        low, median, high = np.percentile(microseconds, [10, 50, 90]).tolist()
        return cls(median, low, high, len(microseconds))


@dataclass(frozen=True)
class Result:
    """One case. Results of one group share a table and a plot."""

    group: str  # "CPU layer, Qwen, bfloat16"
    case: str  # "decode 64"
    hardware: str  # from describe()
    times: dict[str, Timing] = field(default_factory=dict)  # OURS, and each peer by name
    floor_us: float | None = None  # the least time that the hardware allows
    peak_bytes: dict[str, int] = field(default_factory=dict)  # keyed like times
    notes: dict[str, float | str] = field(default_factory=dict)  # errors, hit rates, ...
    # Where `times` mixes kinds: the names that do all of our work, and only its matrix product.
    peers: list[str] = field(default_factory=list)
    projections: list[str] = field(default_factory=list)

    def speedup(self, peer: str) -> float:
        return self.times[peer].median / self.times[OURS].median

    def fastest(self, names: Sequence[str]) -> str | None:
        return min(self.times.keys() & names, key=self.speedup, default=None)

    @property
    def share_of_limit(self) -> float | None:
        return None if self.floor_us is None else self.floor_us / self.times[OURS].median


def by_group(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    """Keyed by group and hardware, in order of first appearance."""
    groups: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        groups.setdefault((result.group, result.hardware), []).append(result)
    return groups


def save(path: Path, run: dict[str, Any], results: Sequence[Result]) -> None:
    records = [asdict(result) | {"share_of_limit": result.share_of_limit} for result in results]
    path.write_text(json.dumps(run | {"results": records}, indent=1, default=float) + "\n")


def load(path: Path) -> list[Result]:
    results = []
    for record in json.loads(path.read_text())["results"]:
        del record["share_of_limit"]
        record["times"] = {name: Timing(**timing) for name, timing in record["times"].items()}
        results.append(Result(**record))
    return results
