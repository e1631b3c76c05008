"""The benchmark's harness, on a clock that the test controls."""

import json
import time

import numpy as np
import pytest

from bench import OURS, FreshIds, Result, Timing, expect_close, plots, result, tables, time_calls


def test_contenders_take_turns_and_only_their_calls_are_timed(monkeypatch):
    now, order = 0, []

    def spend(name, microseconds):
        nonlocal now
        now += microseconds * 1000
        order.append(name)

    monkeypatch.setattr(time, "perf_counter_ns", lambda: now)
    monkeypatch.setattr(time, "perf_counter", lambda: now / 1e9)
    calls = {OURS: lambda: spend("a", 100), "peer": lambda: spend("b", 700)}
    times = time_calls(calls, 0.1, before=lambda: spend("", 1000))
    assert (times[OURS].median, times["peer"].median) == (100, 700)
    assert "".join(order).count("ab") >= 5
    assert order[::2] == [""] * (len(order) // 2)


def test_results_are_saved_printed_and_drawn(tmp_path):
    times = {OURS: Timing.of([90, 100, 110]), "peer": Timing.of([250])}
    results = [Result("Group", "case", "chip", times, floor_us=50, peak_bytes={OURS: 2_000_000})]
    result.save(tmp_path / "results.json", {}, results)
    assert result.load(tmp_path / "results.json") == results
    (record,) = json.loads((tmp_path / "results.json").read_text())["results"]
    assert record["share_of_limit"] == 0.5

    cells = [cell.strip() for cell in tables.table(results).splitlines()[-1].split("|")[1:-1]]
    assert cells == ["case", "100 ±8%", "250 ±0% (2.5x)", "50%", "2"]
    plots.draw(results, tmp_path)
    assert "250 µs, 2.5x" in (tmp_path / "group-chip.svg").read_text()


def test_the_ratios_are_to_the_fastest_peer_that_ran_and_the_fastest_projection(tmp_path):
    medians = {OURS: 100, "variant": 10, "slow": 300, "fast": 150, "wide": 200, "narrow": 80}
    times = {name: Timing.of([median]) for name, median in medians.items()}
    roles = {"peers": ["slow", "failed", "fast"], "projections": ["wide", "narrow"]}
    found = Result("Group", "case", "chip", times, **roles)
    cells = tables.cells(found)
    assert cells["speed over the fastest peer's"] == "1.50"
    assert cells["time over the projection's"] == "1.25"
    plots.draw([found], tmp_path)
    assert "1.50x fast" in (tmp_path / "fastest-peer-chip.svg").read_text()


def test_ids_change_in_place():
    fresh = FreshIds((1000,), 50)
    ids, before = fresh.ids, fresh.ids.copy()
    fresh()
    assert not np.array_equal(ids, before)
    assert 0 <= ids.min() <= ids.max() < 50


@pytest.mark.parametrize("ours", [[3.0, 5.0], [3.0, np.nan]])
def test_a_different_answer_is_refused(ours):
    with pytest.raises(AssertionError, match="peer differs"):
        expect_close("peer", ours, [3.0, 4.0], 0.1)
