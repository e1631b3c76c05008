"""One plot for each group: how many times our time each peer takes, case by case."""

import re
from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.result import OURS, Result, by_group
from bench.tables import number

OUR_COLOUR = "#d9480f"
PEER_COLOURS = ["#1c4e80", "#5b9bd5", "#6c757d", "#adb5bd", "#2b8a3e", "#862e9c"]
# One very slow peer must not flatten the rest, so longer bars are cut; their labels tell the truth.
LONGEST_BAR = 12.0


def plot(title: str, results: Sequence[Result]) -> Figure:
    peers = list(dict.fromkeys(name for r in results for name in r.times if name != OURS))
    colours = {name: PEER_COLOURS[i % len(PEER_COLOURS)] for i, name in enumerate(peers)}
    colours = {OURS: OUR_COLOUR} | colours
    height = 1.4 + 0.19 * len(results) * (len(colours) + 1)
    figure = Figure(figsize=(8, height), layout="constrained")
    axes = figure.subplots()
    thickness = 1 / (len(colours) + 1)
    for place, (name, colour) in enumerate(colours.items()):
        shown = {row: result for row, result in enumerate(results) if name in result.times}
        bars = axes.barh(
            [row + (place - len(peers) / 2) * thickness for row in shown],
            [min(result.speedup(name), LONGEST_BAR) for result in shown.values()],
            thickness,
            color=colour,
            label=name,
        )
        labels = [
            f"{number(result.times[name].median)} µs"
            + ("" if name == OURS else f", {number(result.speedup(name))}x")
            for result in shown.values()
        ]
        axes.bar_label(bars, labels, padding=3, fontsize=8)
    axes.set_yticks(range(len(results)), [result.case for result in results])
    axes.set_ylim(len(results) - 0.5, -0.5)
    axes.margins(x=0.22)
    cut = any(result.speedup(name) > LONGEST_BAR for result in results for name in result.times)
    note = f", cut at {LONGEST_BAR:g}" if cut else ""
    axes.set_xlabel(f"time as a multiple of {OURS}'s{note}; shorter is better")
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(title, loc="left", fontsize=11)
    figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=9)
    return figure


def draw(results: Sequence[Result], folder: Path) -> None:
    timed = [result for result in results if OURS in result.times]
    for (group, hardware), members in by_group(timed).items():
        name = re.sub(r"\W+", "-", f"{group} {hardware}".lower()).strip("-")
        # Text stays text and ids are fixed, so that the file is small and its diffs are too.
        with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
            figure = plot(f"{group}\n{hardware}", members)
            figure.savefig(folder / f"{name}.svg", metadata={"Date": None})
