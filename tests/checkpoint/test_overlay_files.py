"""Overlays on the disk, against the `safetensors` package and the manual's definition."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from support import write_qwen
from support.command import engram, engram_error

import flash_engram as fe

VERSION_1 = Path(__file__).parents[1] / "data" / "overlay_v1.safetensors"
IDS = np.array([7, 2, 300])
VALUES = np.arange(48, dtype=np.float32).reshape(3, 16) / 7


def checksum(ids, values):
    words = np.frombuffer(ids.tobytes() + values.tobytes(), np.uint32)
    return f"{sum(int(word) * (2 * i + 1) for i, word in enumerate(words)) % 2**64:016x}"


def write_by_hand(path, ids=IDS, values=VALUES, version=1, more=(), **keys):
    part = {"mode": "add", "checksum": checksum(ids, values), "layer": -1, "table_rows": 0}
    part |= {"width": 16, "multipliers": [], "head_sizes": []} | keys
    header = json.dumps({"version": version, "parts": [part]})
    tensors = {"overlay.0.row_ids": ids, "overlay.0.values": values} | dict(more)
    safetensors.numpy.save_file(tensors, path, {"flash_engram_overlay": header})
    return path


def assert_holds_the_rows(overlay, mode):
    assert overlay.mode == mode
    np.testing.assert_array_equal(overlay.row_ids, IDS)
    np.testing.assert_array_equal(overlay.values, VALUES)


def test_a_saved_overlay_is_what_the_manual_defines(checkpoint, model, tmp_path):
    fe.Overlay(IDS, VALUES, "replace", table=fe.Table.load(checkpoint)).save(tmp_path / "o")
    with safetensors.safe_open(tmp_path / "o", "numpy") as file:
        np.testing.assert_array_equal(file.get_tensor("overlay.0.row_ids"), IDS)
        np.testing.assert_array_equal(file.get_tensor("overlay.0.values"), VALUES)
        header = json.loads(file.metadata()["flash_engram_overlay"])
    part = {"mode": "replace", "checksum": checksum(IDS, VALUES), "layer": 1, "width": 16}
    part |= {"table_rows": len(model.table), "multipliers": model.multipliers.tolist()}
    assert header == {"version": 1, "parts": [part | {"head_sizes": model.sizes.tolist()}]}
    assert_holds_the_rows(fe.Overlay.load(write_by_hand(tmp_path / "by hand")), "add")


def test_version_1_opens(checkpoint):
    overlay = fe.Overlay.load(VERSION_1)
    assert_holds_the_rows(overlay, "replace")
    np.testing.assert_array_equal(fe.Table.load(checkpoint, overlay=overlay).lookup(IDS), VALUES)


def test_pleo(tmp_path):
    whole = b"PLEO" + struct.pack("<II", 3, 16) + IDS.astype("<i4").tobytes() + VALUES.tobytes()
    (path := tmp_path / "facts.pleo").write_bytes(whole)
    assert_holds_the_rows(fe.Overlay.load(path), "replace")
    for damaged in (whole[:7], whole[:-4], whole + b"\0", b"PLEO" + b"\xff" * 8):
        path.write_bytes(damaged)
        with pytest.raises(fe.CheckpointError, match=r"facts\.pleo: the overlay is damaged"):
            fe.Overlay.load(path)


def test_no_cut_and_no_changed_byte_gives_other_rows(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "damaged.safetensors"
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for contents in flipped + [whole[:size] for size in range(0, len(whole), 13)]:
        path.write_bytes(contents)
        try:
            overlay = fe.Overlay.load(path)
        except fe.CheckpointError as error:
            assert "damaged.safetensors" in str(error)
        else:  # a digit of the table that it records
            assert len(contents) == len(whole)
            assert_holds_the_rows(overlay, "replace")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2, but this release reads up to 1"),
        ({"mode": "multiply"}, "'multiply', but must be add or replace"),
        ({"scale": 2}, "scale is no key of an overlay"),
        ({"more": {"overlay.1.values": VALUES}}, "overlay.1.values is not one"),
        ({"ids": np.array([7, 2, 7])}, "row 7 is named twice"),
        ({"table_rows": 300}, "row 300, but the table has 300 rows"),
        ({"width": 8}, r"\(3, 16\)"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(fe.CheckpointError, match=message):
        fe.Overlay.load(write_by_hand(tmp_path / "o", **change))


def test_overlays_and_checkpoints_are_not_taken_for_each_other(model, tmp_path):
    (write_qwen(tmp_path, model) / "model.safetensors").rename(
        weights := tmp_path / "w.safetensors"
    )
    overlay = fe.Overlay(IDS, VALUES)
    for name in ("a.safetensors", "b.safetensors", "b.safetensors"):
        overlay.save(tmp_path / name)
    (bare := tmp_path / "engram.onnx.data").write_bytes(VALUES.tobytes())
    (cut := tmp_path / "cut").write_bytes(weights.read_bytes()[:-1])
    for path in (weights, bare, cut, tmp_path / "config.json"):
        before = path.read_bytes()
        with pytest.raises(ValueError, match="is no whole overlay"):
            overlay.save(path)
        assert path.read_bytes() == before
    (empty := tmp_path / "empty").touch()
    overlay.save(empty)
    np.testing.assert_array_equal(fe.Table.load(tmp_path).lookup(IDS), model.table[IDS])
    with pytest.raises(fe.CheckpointError, match="this is no overlay"):
        fe.Overlay.load(weights)
    with pytest.raises(fe.CheckpointError, match="this is an overlay"):
        fe.Layer.load(tmp_path / "a.safetensors")


def test_the_command_shows_which_tokens_read_the_rows(checkpoint, model, tmp_path):
    ids = np.array([[11, 12, 13, 14, 15, 16], [1, 13, 14, 2, 3, 4]])
    rows = model.row_ids(ids)
    taught = np.unique(rows[0, 3])
    values = np.full((len(taught), 16), 0.5)
    fe.Overlay(taught, values, table=fe.Table.load(checkpoint)).save(path := tmp_path / "o")
    assert "layer 1: adds to 4 rows of 16, RMS 0.5" in engram("overlay", path)

    arguments = ("overlay", path, checkpoint, "--ids", ids.tolist())
    counts = np.isin(rows, taught).sum(-1)
    readers = json.loads(engram(*arguments, "--json"))["readers"]
    assert [(r["sequence"], r["position"], r["id"], r["rows"]) for r in readers] == [
        (s, p, ids[s, p], counts[s, p]) for s, p in zip(*counts.nonzero(), strict=True)
    ]
    assert f"{len(readers)} of 12 tokens read its rows" in engram(*arguments)


def test_the_command_runs_with_an_overlay_and_leaves_it_whole(checkpoint, model, tmp_path):
    ids = np.array([[11, 12, 13]])
    rows = np.unique(model.row_ids(ids))
    fe.Overlay(rows, np.zeros((len(rows), 16)), "replace").save(path := tmp_path / "o")
    run = ("run", checkpoint, "--ids", ids.tolist(), "--overlay", path)
    assert "reference: 0.00e+00" in engram(*run, "--compare", "-o", tmp_path / "out.npy")
    assert not np.load(tmp_path / "out.npy").any()
    assert "the file of --overlay" in engram_error(*run, "-o", path)
