"""Advice makes a table on disk read rows before they are asked for."""

import os
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_accurate, to_torch
from support.tables import write_table_in

import flash_engram as fe


def settled(table):
    """Its counters, once the device has given its advice and all of that has been followed."""
    table.check()
    deadline = time.monotonic() + 60
    while (stats := table.stats())["advice_pending"]:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    return stats


def test_advised_rows_need_no_read(place, checkpoint, model, rng):
    table = fe.Table.load(checkpoint, device=place.device, placement="disk", row_range=(10, 400))
    ids = rng.integers(-1, table.rows, (40, 6), np.int32)
    held = (ids >= 10) & (ids < 400)
    table.advise(place.put(ids[:, :3]))
    table.advise(ids[:, 3:])
    table.advise(place.put(ids[:0]))
    before = settled(table)
    assert (before["rows"], before["advice_dropped"]) == (0, 0)
    assert before["advice_read"] == len(np.unique(ids[held]))
    assert before["bytes_read"] == before["advice_read"] * table.row_bytes

    assert_array_equal(place.call(table.lookup, ids), model.table[ids] * held[..., None])
    after = table.stats()
    assert after["hits"] == after["rows"] == held.sum()
    assert after["bytes_read"] == before["bytes_read"]


@pytest.mark.parametrize("form", ["plain", "packed", "state"])
def test_a_layer_advises_exactly_the_rows_of_its_tokens(place, checkpoint, load, model, rng, form):
    layer = fe.Layer.load(checkpoint, device=place.device, table="disk")
    ids, hidden = model.inputs(rng, (2, 7))
    batch = {}
    if form == "packed":
        ids = ids.ravel()
        batch = {
            "cu_seqlens": place.put(np.array([0, 5, 5, 12])),
            "mask": place.put(np.arange(14) != 3),
            "past_ids": place.put(rng.integers(-1, 9, (3, layer.order - 1))),
        }
    if form == "state":
        other = load(place.device)
        history = other.new_state()
        other(ids[:1, ::-1], hidden[:1], state=history)
        batch = {"state": layer.new_state(2), "slots": place.put(np.array([1, -1]))}
        batch["state"].restore(1, history.save(0))
    rows = place.call(layer.row_ids, ids, **batch)
    layer.advise(place.put(ids), **batch)
    assert settled(layer)["advice_read"] == len(np.unique(rows[rows >= 0]))
    layer.lookup(rows)
    assert layer.stats()["hits"] == (rows >= 0).sum()


def test_a_long_prompt_is_advised_whole_and_runs_in_chunks(checkpoint, model, rng):
    layer = fe.Layer.load(checkpoint, table="disk")
    ids, hidden = model.inputs(rng, (1, 600))
    layer.advise(ids)
    settled(layer)
    state = layer.new_state()
    out = [
        layer(ids[:, at : at + 200], hidden[:, at : at + 200], state=state) for at in (0, 200, 400)
    ]
    assert_accurate(np.concatenate(out, 1), model, ids, hidden)
    assert layer.stats()["hits"] == 600 * layer.heads


def test_rows_in_memory_take_no_advice(place, checkpoint):
    layer = fe.Layer.load(checkpoint, device=place.device, table="host")
    layer.advise(place.put(np.array([[1, 2, 3]])))
    layer.embedding.advise(place.put(np.array([1, 2, 3])))
    assert not any(settled(layer).values())


@pytest.mark.parametrize("table", ["host", "disk"])
def test_bad_arguments_are_refused_in_every_placement(device, checkpoint, table):
    layer = fe.Layer.load(checkpoint, device=device, table=table)
    with pytest.raises(ValueError, match=f"row_ids: entry 1 is {layer.table_rows}"):
        layer.embedding.advise([0, layer.table_rows])
    with pytest.raises(TypeError, match="row_ids"):
        layer.embedding.advise(np.zeros(2, np.float32))
    with pytest.raises(ValueError, match=f"input_ids: token 1 is {layer.vocab_size}"):
        layer.advise([[0, layer.vocab_size]])
    with pytest.raises(ValueError, match="cu_seqlens: offset 1 is 3"):
        layer.advise([1, 2], cu_seqlens=[0, 3])
    assert not any(settled(layer).values())


def test_advice_that_cannot_be_read_leaves_the_error_to_the_lookup(tmp_path):
    write_table_in("fp8", tmp_path)
    table = fe.Table.load(tmp_path, placement="disk")
    os.truncate(tmp_path / "model.safetensors", 100)
    table.advise([3, 4, 5])
    stats = settled(table)
    assert (stats["advice_read"], stats["advice_dropped"], stats["cached_bytes"]) == (0, 3, 0)
    with pytest.raises(fe.CheckpointError, match="cut short"):
        table.lookup([3])


@pytest.mark.devices("cuda")
def test_tokens_on_the_host_do_not_queue_behind_the_stream(checkpoint, model, rng):
    import torch

    layer = fe.Layer.load(checkpoint, device="cuda", table="disk")
    ids, _ = model.inputs(rng, (1, 9))
    # What is given to a stream in a capture does not run.
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device="cuda")
        layer.advise(ids)
    assert settled(layer)["advice_read"] == len(np.unique(model.row_ids(ids)))


@pytest.mark.devices("cuda")
def test_a_graph_advises_in_each_replay(checkpoint, model, rng):
    import torch

    layer = fe.Layer.load(checkpoint, device="cuda", table="disk")
    ids = torch.zeros((1, 5), dtype=torch.int64, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layer.advise(ids)
    rows = set()
    for _ in range(3):
        tokens, _ = model.inputs(rng, (1, 5))
        rows |= set(model.row_ids(tokens).flat)
        ids.copy_(to_torch(tokens))
        graph.replay()
        assert settled(layer)["advice_read"] == len(rows)
