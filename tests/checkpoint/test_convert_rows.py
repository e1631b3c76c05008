"""convert with changed rows, and of a matrix alone. Expected values are rounded by ml_dtypes."""

import numpy as np
import pytest
from support import qwen_config, qwen_tensors, relative_error, write_safetensors
from support.converted import header_of, read_table, requantized
from support.formats import TABLE, write_checkpoint
from support.tables import rows_of, write_table_in

import flash_engram as fe


@pytest.fixture
def target(tmp_path_factory):
    return tmp_path_factory.mktemp("converted") / "target.safetensors"


@pytest.mark.parametrize("table_type", ["fp8", "nvfp4", "mxfp4", "bf16"])
@pytest.mark.parametrize("mode", ["add", "replace"])
def test_an_overlay_is_merged_before_the_scale_is_chosen(tmp_path, target, rng, table_type, mode):
    model, _ = write_table_in("affine4", tmp_path)
    ids = rng.permutation(len(model.table))[:40]
    values = rng.standard_normal((40, 160), np.float32) * 3 * np.abs(model.table).max()
    wanted = model.table.astype(np.float32)
    wanted[ids] = values if mode == "replace" else wanted[ids] + values

    report = fe.convert(tmp_path, target, table_type, overlay=fe.Overlay(ids, values, mode))
    found = rows_of(target)
    np.testing.assert_array_equal(found, requantized(wanted, table_type))
    assert report.relative_error == pytest.approx(relative_error(found, wanted), rel=1e-4)
    change = wanted[ids] - model.table[ids]
    lost = np.linalg.norm(found[ids] - wanted[ids]) / np.linalg.norm(change)
    assert report.overlay_error == pytest.approx(lost, rel=1e-4)


@pytest.mark.parametrize(("name", "error"), [("bf16", 2**-8), ("fp8", 2**-4), ("nvfp4", 2**-2)])
def test_without_a_type_all_other_rows_keep_their_bytes(tmp_path, target, name, error):
    model, stored = write_table_in(name, tmp_path)
    ids = np.array([len(stored) - 1, 0, 77])
    values = model.table[[5, 6, 7]] * np.float32(0.7)
    fe.convert(tmp_path, target, overlay=fe.Overlay(ids, values, "replace"))
    table = fe.Table.load(target, dtype="float32")
    others = np.setdiff1d(np.arange(table.rows), ids)
    np.testing.assert_array_equal(table.lookup_stored(others), stored[others])
    assert relative_error(table.lookup(ids), values) < error


def test_a_change_that_rounding_loses_is_reported(tmp_path, target):
    model, _ = write_table_in("fp8", tmp_path)
    report = fe.convert(tmp_path, target, overlay=fe.Overlay([3], model.table[3:4] / 1024))
    np.testing.assert_array_equal(rows_of(target), model.table)
    assert report.overlay_error == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "row", "value", "message"),
    [
        ("fp8", 3, 1e9, "row 3 a value of magnitude .* name a table_type"),
        ("nvfp4", 3, 1e9, "row 3 a value of magnitude .* name a table_type"),
        ("affine4", 3, 1, "cannot be written in this table's affine4; name a table_type"),
        ("bf16", 3, 3.4e38, "row 3 has a value of magnitude .* which bf16 cannot hold"),
        ("bf16", 10**6, 1, "1000000"),
    ],
)
def test_rows_that_cannot_be_merged(tmp_path, target, name, row, value, message):
    write_table_in(name, tmp_path)
    with pytest.raises(ValueError, match=message):
        fe.convert(tmp_path, target, overlay=fe.Overlay([row], np.full((1, 160), float(value))))
    assert not list(target.parent.iterdir())


def test_the_target_cannot_be_the_overlay(checkpoint, target):
    fe.Overlay([3], np.ones((1, 16))).save(target)
    before = target.read_bytes()
    with pytest.raises(ValueError, match="the overlay's file"):
        fe.convert(checkpoint, target, overlay=target, overwrite=True)
    assert target.read_bytes() == before


def test_trained_rows_stay_beside_the_table_unless_merged(tmp_path, target, model, rng):
    ids, delta = np.array([9, 2]), rng.standard_normal((2, 16), np.float32) / 1000
    trained = {f"{TABLE}.trained_ids": ids, f"{TABLE}.trained_delta": delta}
    write_checkpoint(tmp_path, qwen_config(model), qwen_tensors(model) | trained)
    fe.convert(tmp_path, target, "fp8")
    wanted = requantized(model.table.astype(np.float32), "fp8")
    wanted[ids] += delta
    np.testing.assert_array_equal(rows_of(target), wanted)
    assert header_of(target)["version"] == 2

    nothing = fe.Overlay(np.zeros(0, np.int64), np.zeros((0, 16)))
    fe.convert(tmp_path, target, "bf16", overlay=nothing, overwrite=True)
    wanted = model.table.astype(np.float32)
    wanted[ids] += delta
    np.testing.assert_array_equal(rows_of(target), requantized(wanted, "bf16"))
    assert set(read_table(target)) == {"codes", "scale"}


@pytest.mark.parametrize("table_type", [None, "fp8", "mxfp4"])
def test_a_matrix_alone(tmp_path, target, rng, table_type):
    matrix = rng.standard_normal((300, 96), np.float32)
    source = tmp_path / "model.safetensors"
    write_safetensors(source, {"embed.weight": matrix, "other": matrix[:2]})
    fe.convert(source, target, table_type, tensor="embed")
    wanted = requantized(matrix, table_type) if table_type else matrix
    np.testing.assert_array_equal(rows_of(target), wanted)
    np.testing.assert_array_equal(fe.Table.load(target, "table").lookup([7])[0], wanted[7])
    with pytest.raises(fe.CheckpointError, match="a matrix alone, and no layer"):
        fe.Layer.load(target)


@pytest.mark.parametrize(
    "option",
    [{"layer": 1}, {"zero_centered_norms": True}, {"token_map": np.arange(4, dtype=np.int32)}],
)
def test_a_matrix_takes_no_option_of_a_layer(checkpoint, target, option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))}: .*must be left out"):
        fe.convert(checkpoint, target, tensor=TABLE, **option)
