"""Where the rows live changes nothing but the speed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import assert_accurate, to_numpy, to_torch
from support.tables import FORMATS, SparseTable, write_table_in

import flash_engram as fe

PLACEMENTS = ("device", "host", "disk")
MANY = 20_000  # rows, for which CUDA lets THREADS gather
THREADS = 8
REAL_SHARD_ROWS = 2_500_012
REAL_ROWS = 128 * REAL_SHARD_ROWS


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """For each format: the folder, its model, and its rows as stored."""
    folders = {name: tmp_path_factory.mktemp(name) for name in FORMATS}
    return {name: (folder, *write_table_in(name, folder)) for name, folder in folders.items()}


def with_zeros(rows):
    """So that the id -1 indexes a row of zeros."""
    return np.concatenate([rows, np.zeros_like(rows[:1])])


def resident_bytes():
    return int(re.search(r"VmRSS:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@pytest.mark.parametrize("name", FORMATS)
def test_every_placement_gives_the_same_bits(place, tables, name):
    folder, model, _ = tables[name]
    rng = np.random.default_rng(0)
    ids, hidden = model.inputs(rng, (3, 11))
    row_ids = rng.integers(-1, len(model.table), 700, np.int32)
    outs = []
    for table in (*PLACEMENTS, "auto"):
        layer = fe.Layer.load(folder, device=place.device, table=table)
        assert layer.table_format == name
        assert layer.table == table or (table == "auto" and layer.table != "disk")
        assert_array_equal(place.call(layer.lookup, row_ids), with_zeros(model.table)[row_ids])
        outs.append(place.call(layer, ids, hidden))
        outs.append(place.call(layer.apply, layer.prefetch(place.put(ids)), hidden))
        layer.check()
    for index, out in enumerate(outs):
        assert_accurate(out, model, ids, hidden)
        assert_array_equal(out, outs[index % 2])


@pytest.mark.parametrize("table", ["host", "disk"])
def test_a_large_batch_from_a_4_bit_table(place, tables, table):
    folder, model, _ = tables["nvfp4"]
    row_ids = np.random.default_rng(0).integers(-1, len(model.table), MANY)
    layer = fe.Layer.load(folder, device=place.device, table=table, threads=THREADS)
    assert np.array_equal(place.call(layer.lookup, row_ids), with_zeros(model.table)[row_ids])
    if table == "disk" or place.device.startswith("webgpu"):  # the host gathers every row
        assert layer.stats()["rows"] == (row_ids >= 0).sum()


@pytest.mark.parametrize("table", PLACEMENTS)
@pytest.mark.parametrize("name", ["fp8", "nvfp4", "affine4"])
def test_stored_rows_travel_between_shares(place, tables, name, table):
    folder, model, stored = tables[name]
    row_ids = np.random.default_rng(0).integers(-1, len(stored), (5, 61))
    shares = [
        fe.Layer.load(folder, device=place.device, table=table, shard=(rank, 2)) for rank in (0, 1)
    ]
    found = sum(place.call(share.lookup_stored, row_ids) for share in shares)
    assert_array_equal(found, with_zeros(stored)[row_ids])
    rows = place.call(shares[0].dequantize, with_zeros(stored)[row_ids])
    assert_array_equal(rows, with_zeros(model.table)[row_ids])
    with pytest.raises(ValueError, match=rf"stored: .*{stored.shape[1]}"):
        shares[0].dequantize(stored[:, 1:])


@pytest.mark.parametrize("table", PLACEMENTS)
def test_shares_are_even_take_global_ids_and_scale_once(place, tables, table):
    folder, model, _ = tables["fp8"]
    count = 3
    assert model.heads % count
    shares = [
        fe.Layer.load(folder, device=place.device, table=table, shard=(rank, count))
        for rank in range(count)
    ]
    every = np.arange(len(model.table))
    for share, held in zip(shares, np.array_split(every, count), strict=True):
        assert (share.first_row, share.held_rows) == (held[0], len(held))
        expected = model.table * np.isin(every, held)[:, None]
        assert_array_equal(place.call(share.lookup, every), expected)

    ids, hidden = model.inputs(np.random.default_rng(0), (2, 9))
    rows = sum(place.call(share.lookup, model.row_ids(ids)) for share in shares)
    assert_accurate(place.call(shares[1], ids, hidden, rows=rows), model, ids, hidden)


@pytest.mark.foreign
def test_a_table_of_the_real_size_serves_from_disk_in_little_memory(device, tmp_path, load):
    table = SparseTable(tmp_path)
    ids, hidden = table.model.inputs(np.random.default_rng(0), (2, 12))
    edges = np.array([1, 2, 10, 11, 127]) * REAL_SHARD_ROWS
    planted = [0, 2**31 // 160, 2**32 // 160, 2**32 // 160 + 1, *edges, *edges - 1, REAL_ROWS - 1]
    table.plant([*planted, *table.model.row_ids(ids).flat])

    load(device)  # a driver's own memory is not the table's
    before = resident_bytes()
    layer = fe.Layer.load(tmp_path, device=device, table="disk")
    assert layer.table_bytes == 51_200_245_760
    asked = np.array([*planted, 1, REAL_ROWS - 2])
    assert_array_equal(layer.lookup(asked), table[asked])
    assert_accurate(layer(ids, hidden), table.model, ids, hidden)
    layer.lookup(np.random.default_rng(0).integers(0, REAL_ROWS, 8192))
    assert resident_bytes() - before < 500e6


@pytest.mark.foreign
def test_a_host_table_takes_its_own_size_and_no_more_while_it_loads(device, tmp_path, load):
    SparseTable(tmp_path, head_size=55_000)  # a little over 128 MiB
    load(device, table="host")
    before, sizes = resident_bytes(), []
    layer = fe.Layer.load(
        tmp_path, device=device, table="host", progress=lambda *_: sizes.append(resident_bytes())
    )
    assert max(*sizes, resident_bytes()) - before < 1.2 * layer.table_bytes


def test_what_cannot_fit_is_refused_with_its_size_and_auto_takes_the_disk(device, tmp_path):
    size = REAL_ROWS * 640
    if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") > size:
        pytest.skip("this machine could hold the table")
    SparseTable(tmp_path, "float32")
    reports = []
    for table in ("device", "host"):
        with pytest.raises(MemoryError, match=rf"needs 204.8 GB \({size} bytes\).* only \d"):
            fe.Layer.load(
                tmp_path, device=device, table=table, progress=lambda *a: reports.append(a)
            )
    assert not reports
    assert fe.Layer.load(tmp_path, device=device).table == "disk"


@pytest.mark.parametrize("table", ["device", "host"])
def test_a_load_shows_progress_and_can_be_interrupted(device, tables, table):
    folder, _, stored = tables["nvfp4"]
    reports = []
    fe.Layer.load(folder, device=device, table=table, progress=lambda *a: reports.append(a))
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == ((0, stored.size), (stored.size, stored.size))

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fe.Layer.load(folder, device=device, table=table, progress=interrupt)


def test_stats_count_hits_bytes_and_time(device, tables):
    folder, *_ = tables["nvfp4"]
    for cache_bytes, cached in ((None, 3), (0, 0)):
        layer = fe.Layer.load(folder, device=device, table="disk", cache_bytes=cache_bytes)
        for _ in range(2):
            layer.lookup([4, 300, 4, -1, 77])
        stats = layer.stats()
        assert stats.pop("seconds_waited") > 0
        assert stats == {
            "rows": 8,
            "hits": 2 + cached,
            "bytes_read": 90 * (6 - cached),
            "cached_bytes": 90 * cached,
            "advice_pending": 0,
            "advice_read": 0,
            "advice_dropped": 0,
        }


def test_a_file_cut_short_while_open_is_an_error_that_leaves_the_state(place, tmp_path):
    model, _ = write_table_in("fp8", tmp_path)
    layer = fe.Layer.load(tmp_path, device=place.device, table="disk", cache_bytes=0)
    in_memory = fe.Layer.load(tmp_path, device=place.device, table="host")
    ids, hidden = model.inputs(np.random.default_rng(0), (1, 9))
    state = layer.new_state()
    expected = place.call(layer, ids, hidden, state=state)
    saved = state.save(0)

    file = tmp_path / "model.safetensors"
    whole, written = file.read_bytes(), file.stat().st_mtime_ns
    os.truncate(file, 100)
    calls = [
        lambda: place.call(layer, ids, hidden, state=state),
        lambda: place.call(layer.apply, layer.prefetch(place.put(ids), state=state), hidden),
        lambda: place.call(layer.lookup, [3]),
        lambda: place.call(layer.lookup_stored, [3]),
    ]
    queued = place.resident and place.device == "cuda"
    for call in calls:
        if queued:
            call()  # it does not wait for the device, so the error waits for check
        with pytest.raises(fe.CheckpointError, match=r"model\.safetensors.*cut short"):
            layer.check() if queued else call()
        assert state.save(0) == saved
    assert_accurate(place.call(in_memory, ids, hidden), model, ids, hidden)

    file.write_bytes(whole)
    os.utime(file, ns=(written, written))
    assert_array_equal(place.call(layer, ids, hidden, state=layer.new_state()), expected)
    layer.check()


def test_processes_share_one_host_copy(device, tables):
    folder, model, stored = tables["affine4"]
    name = f"test {os.getpid()}"
    layer = fe.Layer.load(folder, device=device, shared_table=name)
    assert layer.table == "host"
    program = (
        "import sys, flash_engram as fe\n"
        "_, path, name = sys.argv\n"
        "layer = fe.Layer.load(path, device='reference', shared_table=name, progress=print)\n"
        "print(layer.lookup_stored([5]).tobytes().hex())"
    )
    lines = subprocess.check_output([sys.executable, "-c", program, folder, name], text=True)
    # It reports no start, as it has nothing to load.
    assert lines.splitlines() == [f"{stored.size} {stored.size}", stored[5].tobytes().hex()]
    assert_array_equal(layer.lookup(np.arange(len(stored))), model.table)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"table": "gpu"}, 'table: "gpu" is not one of'),
        ({"table": "disk", "shared_table": "name"}, 'shared_table: .* table is "disk"'),
    ],
)
def test_bad_options_are_refused(checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        fe.Layer.load(checkpoint, **options)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("table", ["host", "disk"])
def test_graphs_of_two_sizes_replay_with_new_ids(tables, table):
    import torch

    folder, model, _ = tables["nvfp4"]
    layer = fe.Layer.load(folder, device="cuda", table=table, threads=THREADS)
    on_device = fe.Layer.load(folder, device="cuda", table="device")
    rng = np.random.default_rng(0)
    steps = []
    for shape in ((2, 3), (1, MANY // model.heads)):
        ids, hidden = (to_torch(array, "cuda") for array in model.inputs(rng, shape))
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outs = layer(ids, hidden), layer.apply(layer.prefetch(ids), hidden)
        steps.append((graph, ids, hidden, outs))

    for graph, ids, hidden, outs in steps * 3:
        ids.copy_(to_torch(model.inputs(rng, tuple(ids.shape))[0]))
        graph.replay()
        assert_array_equal(to_numpy(outs[0]), to_numpy(on_device(ids, hidden)))
        assert_accurate(outs[1], model, to_numpy(ids), to_numpy(hidden))
    layer.check()
    if table == "disk":
        assert layer.stats()["rows"] == 3 * 2 * (6 * model.heads + MANY)
