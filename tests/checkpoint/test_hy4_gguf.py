"""Hy4-flash in GGUF."""

import dataclasses
import os

import numpy as np
import pytest
from support import assert_accurate, primes_from
from support.containers import gguf_type
from support.hy4 import hy4_config, hy4_model
from support.hy4_gguf import TABLE, small_tensors, start_hy4_gguf, write_hy4_gguf
from support.opening import assert_opens

import flash_engram as fe


@pytest.mark.parametrize(
    ("table", "projection"), [("BF16",) * 2, ("Q8_0",) * 2, ("IQ4_NL", "Q4_K")]
)
def test_every_placement(device, tmp_path, table, projection):
    models = write_hy4_gguf(tmp_path / "m.gguf", table, projection, shape={"heads_per_order": 4})
    for index, placement in ((1, "auto"), (11, "host"), (11, "disk")):
        layer = assert_opens(tmp_path, models[index], device, layer=index, table=placement)
        assert (layer.family, layer.table_rows) == ("hy_v4_flash", len(models[index].table))


def test_split_inspected_and_converted(tmp_path):
    models = write_hy4_gguf(tmp_path / "m.gguf", "Q4_0", split_max_tensors=5)
    layers = fe.inspect(tmp_path)["layers"]
    assert [(each["layer"], each["table_format"]) for each in layers] == [(1, "q4_0"), (11, "q4_0")]
    (tmp_path / "out").mkdir()
    fe.convert(tmp_path, tmp_path / "out/layer.safetensors", layer=11)
    assert_opens(tmp_path / "out/layer.safetensors", models[11])


@pytest.mark.parametrize("start", [[], [1, 0]])
def test_a_map_that_ends_in_identity_without_a_gap_is_kept(tmp_path, start):
    token_map = np.int32([*start, *range(len(start), 50)])
    model = write_hy4_gguf(tmp_path / "m.gguf", keys={"engram.token_map": token_map})[1]
    assert_opens(tmp_path, dataclasses.replace(model, token_map=token_map, fill=41), layer=1)


@pytest.mark.parametrize("name", ["kv_b", "gate", "lookup_norm", "hc_scale", "pre_gamma"])
def test_a_missing_tensor_is_named(tmp_path, name):
    write_hy4_gguf(tmp_path / "m.gguf", rename=lambda old: old.replace(f"engram_{name}", "other"))
    with pytest.raises(fe.CheckpointError, match=f"blk.1.engram_{name}.weight"):
        fe.Layer.load(tmp_path, 1)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ple.layers": None}, "has no Engram layer"),
        ({"engram.encoding": "e4m3_e8m0_32_row264"}, "engram.encoding is a setting"),
        ({"engram.pad_token_id": 50}, "pad_token_id is 50"),
    ],
)
def test_keys_that_are_refused(tmp_path, keys, message):
    write_hy4_gguf(tmp_path / "m.gguf", keys=keys)
    with pytest.raises(fe.CheckpointError, match=message):
        fe.Layer.load(tmp_path, 1)


class SparseRows(dict):
    """A table of zeros, but for these rows."""

    def __getitem__(self, ids):
        return np.array([self.get(i, np.zeros(96)) for i in ids.flat]).reshape(*ids.shape, 96)


def test_a_sparse_file_of_the_real_size(device, tmp_path, rng):
    """126.7 GB, with the real hash's shape and vocabulary, and a narrow hidden state."""
    token_map = np.arange(120_818) * 3 // 4
    model = dataclasses.replace(
        hy4_model(hy4_config(heads_per_order=8, head_size=2), 2),
        vocab_size=120_832,
        token_map=np.concatenate([token_map, np.full(14, token_map[120_002])]),
        fill=token_map[120_002],
        multipliers=2 * rng.integers(0, 2**45, 3) + 1,
        skipped_ids=(120_002, 120_120, 120_124),
        table=SparseRows(),
    )
    all_sizes = np.split(primes_from(10_312_007, 64), 4)
    models = {
        layer: dataclasses.replace(model, sizes=sizes, offsets=np.cumsum(sizes) - sizes)
        for layer, sizes in zip((1, 11, 21, 31), all_sizes, strict=True)
    }
    model, rows = models[31], int(np.sum(all_sizes))
    assert rows == 660_006_416
    keys = {"engram.token_map": np.int32([*token_map, *range(120_818, 120_832)])}
    writer = start_hy4_gguf(tmp_path / "m.gguf", models, keys | {"engram.pad_token_id": 120_002})
    dense = small_tensors(31, model)
    dense["blk.31.engram_kv.weight"] = np.float32(np.vstack([model.key_weight, model.value_weight]))
    for name, tensor in dense.items():
        writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes)
    writer.add_tensor_info(TABLE, (rows, 96), np.dtype("i2"), rows * 192, gguf_type("BF16").number)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()

    ids, hidden = model.inputs(rng, (1, 30))
    ids[0, 5:25:5] = *model.skipped_ids, 120_831
    with open(tmp_path / "m.gguf", "r+b") as file:
        file.seek(-(-file.seek(0, os.SEEK_END) // 32) * 32)
        file.write(b"".join(tensor.tobytes() for tensor in dense.values()))
        end = file.truncate(file.tell() + rows * 192)
        for row in set(model.row_ids(ids).ravel().tolist()) - {-1}:
            values = rng.standard_normal(96).astype("bfloat16")
            model.table[row] = values.astype(np.float64)
            file.seek(end - (int(model.sizes.sum()) - row) * 192)
            file.write(values.tobytes())

    layer = fe.Layer.load(tmp_path, 31, device=device, table="disk")
    np.testing.assert_array_equal(layer.row_ids(ids), model.row_ids(ids))
    assert_accurate(layer(ids, hidden), model, ids, hidden)
