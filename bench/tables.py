"""Results as Markdown tables, which read well on a terminal and paste into the docs."""

from collections.abc import Sequence

from bench.result import OURS, Result, by_group


def number(value: float) -> str:
    """Three significant digits, or all before the point."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cells(result: Result) -> dict[str, str]:
    row = {"case": result.case}
    for name in sorted(result.times, key=lambda name: name != OURS):
        timing = result.times[name]
        text = f"{number(timing.median)} ±{(timing.high - timing.low) / 2 / timing.median:.0%}"
        if name != OURS and OURS in result.times:
            text += f" ({number(result.speedup(name))}x)"
        row[f"{name}, µs"] = text
    if peer := result.fastest(result.peers):
        row["speed over the fastest peer's"] = f"{result.speedup(peer):.2f}"
    if projection := result.fastest(result.projections):
        row["time over the projection's"] = f"{1 / result.speedup(projection):.2f}"
    if result.share_of_limit is not None:
        row["of the limit"] = f"{result.share_of_limit:.0%}"
    for name, size in result.peak_bytes.items():
        row[f"{name}, MB"] = number(size / 1e6)
    for name, note in result.notes.items():
        row[name] = note if isinstance(note, str) else number(note)
    return row


def table(results: Sequence[Result]) -> str:
    rows = [cells(result) for result in results]
    widths: dict[str, int] = {}
    for row in rows:
        for name, text in row.items():
            widths[name] = max(widths.get(name, len(name)), len(text))
    header = {name: name for name in widths}
    rule = {name: "-" * width for name, width in widths.items()}
    return "\n".join(
        "| " + " | ".join(row.get(name, "").ljust(width) for name, width in widths.items()) + " |"
        for row in (header, rule, *rows)
    )


def tables(results: Sequence[Result]) -> str:
    return "\n".join(
        f"{group} ({hardware})\n\n{table(members)}\n"
        for (group, hardware), members in by_group(results).items()
    )
