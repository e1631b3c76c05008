"""Tables in files that no index lists."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import QWEN_PREFIX, assert_accurate, qwen_config, qwen_tensors, write_safetensors
from support.command import engram, engram_error
from support.containers import add_blocks, finish_gguf, gguf_blocks
from support.deepseek_gguf import start_gguf
from support.formats import TABLE, dense_tensors, write_checkpoint
from support.opening import assert_opens, assert_refused
from support.publishers import small_qwen_in_mtplx
from support.side_tables import (
    deepseek_apart,
    mlx_dense_tensors,
    write_exl3_deepseek,
    write_mlx_serve,
    write_mtplx,
    write_omlx,
)

import flash_engram as fe


@pytest.mark.parametrize("bits", [0, 4, 8])
@pytest.mark.parametrize(
    ("write", "file"),
    [(write_mlx_serve, "ngram_table.bin"), (write_mtplx, "ngram-table.safetensors")],
)
def test_qwen(device, tmp_path, write, file, bits):
    model = write(tmp_path, bits)
    for placement in ("auto", "disk"):
        assert_opens(tmp_path, model, device, table=placement)
    assert fe.inspect(tmp_path)["layers"][0]["table_rows"] == len(model.table)
    alone = fe.Table.load(tmp_path / file, device=device)
    (tmp_path / file).unlink()
    assert_opens(tmp_path, model, device, table=alone)
    assert_refused(tmp_path, f"{file}: this file of the checkpoint is missing")


def test_what_mtplx_itself_writes():
    folder = Path(__file__).parents[1] / "data/mtplx"
    assert_opens(folder, small_qwen_in_mtplx(folder))


@pytest.mark.parametrize("write", [write_omlx, write_exl3_deepseek])
def test_deepseek(device, tmp_path, write):
    for index, model in write(tmp_path).items():
        assert_opens(tmp_path, model, device, layer=index)


@pytest.mark.parametrize("with_config", [True, False])
def test_a_file_of_several_tables(tmp_path, with_config):
    models, path = write_exl3_deepseek(tmp_path), tmp_path / "ngram_embedding.safetensors"
    if not with_config:
        (tmp_path / "config.json").unlink()
    found = [(table["tensor"], table["table_rows"]) for table in fe.inspect(path)["tables"]]
    assert found == [(f"layers.{i}.engram.embed", len(m.table)) for i, m in models.items()]
    assert fe.inspect(path, 14)["tables"] == fe.inspect(path)["tables"][1:]
    for call in lambda: fe.convert(path, tmp_path / "out"), lambda: fe.inspect(path, 2):
        with pytest.raises(ValueError, match=r"^layer: .* counted from 0: 1, 14"):
            call()
    fe.convert(path, tmp_path / "out", layer=14)
    table = fe.Table.load(tmp_path / "out", dtype="float32")
    np.testing.assert_array_equal(table.lookup(np.arange(table.rows)), models[14].table)


@pytest.mark.parametrize("file", ["ngram_table.bin", "ngram-table.safetensors"])
def test_inspect_on_a_side_file(tmp_path, file):
    model = (write_mlx_serve if file.endswith(".bin") else write_mtplx)(tmp_path)
    (table,) = fe.inspect(tmp_path / file)["tables"]
    assert (table["table_rows"], table["row_width"]) == model.table.shape
    assert table["table_format"] == "affine4"


def test_the_releases_table_part_in_another_folder(tmp_path):
    models, config, dense, tables = deepseek_apart(pack := tmp_path / "pack")
    write_checkpoint(pack, config, dense)
    kept = write_checkpoint(tmp_path / "kept", config, dense, tables)
    (kept / "model-00001-of-00002.safetensors").unlink()
    table = fe.Table.load(kept, layer=14, device="reference")
    assert_opens(pack, models[14], layer=14, table=table)
    (kept / "model.safetensors.index.json").unlink()
    with pytest.raises(fe.CheckpointError, match="put that file or the model's index"):
        fe.Table.load(kept, layer=14)


def test_what_a_side_file_must_be(tmp_path):
    model = write_mlx_serve(tmp_path, mark="mlx-serve-ngram-fp8")
    assert_refused(tmp_path, "format is 'mlx-serve-ngram-fp8', which is not supported")
    (tmp_path / "ngram_table.bin").write_bytes(np.ones(model.table.shape, "bfloat16").tobytes())
    assert_refused(tmp_path, "ngram_table.bin: this is not a safetensors file")
    write_safetensors(tmp_path / "ngram_table.bin", {"weight": model.table[:50]})
    assert_refused(tmp_path, "has 50 rows, but a head's range ends at")
    write_mlx_serve(tmp_path / "inner", file="../outer.bin")
    assert_refused(tmp_path / "inner", "outside the checkpoint's folder")


def test_a_scale_in_the_index_is_not_left_out(tmp_path):
    model = write_mlx_serve(tmp_path)
    scale = {f"language_model.{TABLE}.weight_scale": np.float32([0.5])}
    write_safetensors(tmp_path / "model.safetensors", mlx_dense_tensors(model) | scale)
    assert_refused(tmp_path, "weight_scale is not one that FlashEngram can apply")


def test_one_file_does_not_serve_two_layers(tmp_path):
    write_mlx_serve(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["ple_layer_ids"] = [2, 3]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(fe.CheckpointError, match=r"look like a table: ngram_table\.bin"):
        fe.Layer.load(tmp_path, 1)


@pytest.mark.parametrize(
    ("write", "file", "layer"),
    [
        (lambda folder: write_mlx_serve(folder, file="rows"), "rows", None),
        (write_omlx, "engram/codes.safetensors", 1),
    ],
)
def test_convert_does_not_replace_a_side_file(tmp_path, write, file, layer):
    write(tmp_path)
    with pytest.raises(ValueError, match="this is a file of the source"):
        fe.convert(tmp_path, tmp_path / file, layer=layer, overwrite=True)


@pytest.fixture
def apart(tmp_path, model):
    """A model without its table, which is in a file that nothing names."""
    write_checkpoint(tmp_path, qwen_config(model), dense_tensors(model))
    table = {n: t for n, t in qwen_tensors(model, shards=2).items() if n.startswith(TABLE)}
    write_safetensors(tmp_path / "ple-table-1.safetensors", table)
    return tmp_path / "ple-table-1.safetensors"


def test_the_message_for_a_missing_table(apart, model):
    folder = apart.parent
    for name in ("Model-Engram-IQ4_NL.gguf", "ple_constants.json", "sample.bin"):
        (folder / name).touch()
    found = r"look like a table: Model-Engram-IQ4_NL.gguf, ple-table-1.safetensors\. .*Table.load"
    assert_refused(folder, f"ngram_embedding.weight is missing; in the folder, these {found}")
    assert_opens(folder, model, table=fe.Table.load(apart, device="reference"))


def test_no_constants_are_derived_for_a_table_alone(apart):
    """The model's own are random, and so not those of its config."""
    with pytest.raises(
        fe.CheckpointError, match="layer_multipliers, which the model's other files"
    ):
        fe.Hasher.load(apart)


def test_the_constants_may_be_in_the_tables_file(tmp_path, model, rng):
    tensors = qwen_tensors(model)
    table = {n: tensors.pop(n) for n in [*tensors] if n.startswith(QWEN_PREFIX + "ple_embedding.")}
    write_checkpoint(tmp_path, qwen_config(model), tensors)
    write_safetensors(path := tmp_path / "ple-table.safetensors", table)
    other = dataclasses.replace(model, multipliers=model.multipliers + 2)
    write_safetensors(tmp_path / "another-model.safetensors", qwen_tensors(other))
    ids, _ = model.inputs(rng, (2, 9))
    for named in tmp_path, tmp_path / "model.safetensors", path:
        np.testing.assert_array_equal(fe.Hasher.load(named)(ids), model.row_ids(ids))
    assert_opens(tmp_path, model, table=fe.Table.load(path, device="reference"))
    shutil.copy(path, tmp_path / "ple-table-2.safetensors")
    with pytest.raises(fe.CheckpointError, match="nothing tells whether they are .*table-2"):
        fe.Hasher.load(tmp_path)


def test_a_gguf_of_the_table_alone(tmp_path, rng):
    blocks, values = gguf_blocks("Q8_0", (5, 32), rng)
    writer = start_gguf(tmp_path / "t.gguf", {}, "qwen4exp")
    add_blocks(writer, "per_layer_token_embd.weight", "Q8_0", blocks)
    finish_gguf(writer)
    np.testing.assert_array_equal(fe.Table.load(tmp_path / "t.gguf").lookup(np.arange(5)), values)


def test_the_command_joins_the_two(apart, model, rng):
    folder, out = apart.parent, apart.parent / "out.npy"
    ids, hidden = model.inputs(rng, (2, 9))
    np.save(folder / "hidden.npy", hidden)
    run = "run", folder, "--ids", json.dumps(ids.tolist()), "--hidden", folder / "hidden.npy"
    assert "--table-from" in engram_error(*run)
    said = engram(*run, "--table-from", apart, "--table", "disk", "-o", out, "--compare")
    assert "table on disk" in said
    assert_accurate(np.load(out), model, ids, hidden)

    several = folder / "several"
    write_safetensors(several, {"a.weight": -model.table, "b.weight": model.table})
    named = "--table-from", several, "--table-tensor", "b"
    out.unlink()
    engram(*run, *named, "-o", out)
    assert_accurate(np.load(out), model, ids, hidden)
    assert "this is a file of the source" in engram_error(*run, *named, "-o", several)
    assert "--table-from" in engram_error(*run, "--table-tensor", "b", status=2)
