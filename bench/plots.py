"""A plot for each group with every peer's time, and one for all groups with the fastest peer's."""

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


def plot_leads(hardware: str, groups: dict[str, list[Result]]) -> Figure:
    """A row for each group: our speed over the fastest peer's, our time over the projection's."""
    figure = Figure(figsize=(9, 0.6 + 1.6 * len(groups)), layout="constrained")
    rows = figure.subplots(len(groups), 2, sharex="col", squeeze=False, width_ratios=(2, 1))
    for (lead, cost), (group, results) in zip(rows, groups.items(), strict=True):
        for row, result in enumerate(results):
            if peer := result.fastest(result.peers):
                bar = lead.barh(row, result.speedup(peer), color=OUR_COLOUR)
                lead.bar_label(bar, [f"{result.speedup(peer):.2f}x {peer}"], padding=3, fontsize=8)
            if projection := result.fastest(result.projections):
                ratio = 1 / result.speedup(projection)
                bar = cost.barh(row, ratio, color=PEER_COLOURS[1])
                label = f"{ratio:.2f}x, {number(result.times[OURS].median)} µs"
                cost.bar_label(bar, [label], padding=3, fontsize=8)
        lead.set_title(group, loc="left", fontsize=10)
        lead.set_yticks(range(len(results)), [result.case for result in results], fontsize=9)
        cost.set_yticks([])
        for axes in (lead, cost):
            axes.axvline(1, color="black", linewidth=0.8)
            axes.set_ylim(len(results) - 0.5, -0.5)
            axes.margins(x=0.55)
            axes.spines[["top", "right"]].set_visible(False)
    lead.set_xlabel(f"{OURS}'s speed over the fastest peer's; longer is better")
    cost.set_xlabel("its time over the projection's alone")
    figure.suptitle(hardware, fontsize=11)
    return figure


def _save(figure: Figure, title: str, folder: Path) -> None:
    name = re.sub(r"\W+", "-", title.lower()).strip("-")
    # Text stays text and ids are fixed, so that the file is small and its diffs are too.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": name}):
        figure.savefig(folder / f"{name}.svg", metadata={"Date": None})


def draw(results: Sequence[Result], folder: Path) -> None:
    timed = [result for result in results if OURS in result.times]
    raced: dict[str, dict[str, list[Result]]] = {}
    for (group, hardware), members in by_group(timed).items():
        _save(plot(f"{group}\n{hardware}", members), f"{group} {hardware}", folder)
        if any(result.peers for result in members):
            raced.setdefault(hardware, {})[group] = members
    for hardware, groups in raced.items():
        _save(plot_leads(hardware, groups), f"fastest peer {hardware}", folder)
