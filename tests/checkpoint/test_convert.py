"""convert and synth."""

import dataclasses
import itertools
import json
import os
from pathlib import Path

import numpy as np
import pytest
from support import (
    assert_accurate,
    qwen_config,
    qwen_model,
    qwen_tensors,
    relative_error,
    write_qwen,
    write_safetensors,
)
from support.containers import onnx_export, write_gguf, write_onnx
from support.converted import E4M3, group_of, header_of, read_table, requantized
from support.deepseek import write_deepseek
from support.formats import decode_blocks, write_checkpoint, write_format
from support.opening import assert_opens, assert_refused
from support.tables import write_table_in

import flash_engram as fe

DATA = Path(__file__).parents[1] / "data"


@pytest.mark.parametrize("table_type", ["fp8", "nvfp4", "mxfp4", "mxfp8", "bf16"])
@pytest.mark.parametrize(("width", "head_size"), [(160, 1000), (298, 20)])
def test_requantizing(tmp_path, rng, table_type, width, head_size):
    """Several pieces across shards; and rows that end in a short group, past the encoder's span."""
    model = qwen_model(row_width=width, head_size=head_size)
    values = rng.standard_normal(model.table.shape, np.float32)
    values *= np.exp2(rng.integers(-12, 3, (len(values), 1))).astype(np.float32)
    values[7] = 0
    source = write_qwen(tmp_path / "source", dataclasses.replace(model, table=values), shards=3)
    report = fe.convert(source, tmp_path / "layer.safetensors", table_type)

    expected, stored = requantized(values, table_type), read_table(tmp_path / "layer.safetensors")
    decoded = stored["codes"].astype(np.float32)
    if "scales" in stored:
        decoded = decode_blocks(stored["codes"], stored["scales"], group_of(table_type))
    np.testing.assert_array_equal(decoded * stored["scale"], expected)
    layer = assert_opens(tmp_path / "layer.safetensors", dataclasses.replace(model, table=expected))
    assert (layer.table_format, layer.family, layer.layer) == (table_type, "qwen4_exp", 1)
    assert report.relative_error == pytest.approx(relative_error(expected, values))
    assert report.max_error == np.abs(expected - values).max()
    assert report[2:] == (values.nbytes, layer.table_bytes, 0)


@pytest.mark.parametrize("table_type", ["fp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4", "affine5-32-float16", "IQ4_NL"])
def test_requantizing_a_quantized_table(tmp_path, name, table_type):
    """Its few distinct values make many ties."""
    model = write_format(tmp_path / "source", name, 96, head_size=23)
    fe.convert(tmp_path / "source", tmp_path / "layer", table_type)
    found = fe.Layer.load(tmp_path / "layer", dtype="float32").lookup(np.arange(len(model.table)))
    np.testing.assert_array_equal(found, requantized(model.table, table_type))


@pytest.mark.parametrize("name", ["f16", "fp8", "nvfp4", "mlx-mxfp8", "affine5-32-float16", "Q5_0"])
def test_extracting_keeps_the_table(tmp_path, name):
    model = write_format(tmp_path / "source", name, 96)
    assert fe.convert(tmp_path / "source", tmp_path / "layer").max_error == 0
    assert_opens(tmp_path / "layer", model)


def test_a_deepseek_layer_takes_its_token_map_along(tmp_path, rng):
    model = write_deepseek(tmp_path / "source")[14]
    fe.convert(tmp_path / "source", tmp_path / "layer.safetensors", layer=14)
    assert fe.inspect(tmp_path)["layers"][0]["projection_format"] == "mxfp8"
    layer = assert_opens(tmp_path, model)
    ids, hidden = model.inputs(rng, (1, 20))
    mask = rng.random(ids.shape) > 0.3
    assert_accurate(layer(ids, hidden, mask=mask), model, ids, hidden, mask=mask)


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_version_still_opens(place, version):
    """Both hold one layer, as the first release of that version wrote it. Never write anew."""
    known = json.loads((DATA / "converted_v1.json").read_text())
    path = DATA / f"converted_v{version}.safetensors"
    assert header_of(path)["version"] == version
    ids, hidden = np.array(known["ids"]), np.float32(known["hidden"])
    for table in ("device", "host", "disk"):
        layer = fe.Layer.load(path, device=place.device, table=table)
        term = place.call(layer, ids, hidden) - hidden
        assert relative_error(term, np.array(known["term"])) <= 1e-4


def test_a_newer_version_is_refused(tmp_path):
    newer = (DATA / "converted_v2.safetensors").read_bytes().replace(b'ion\\":2', b'ion\\":3')
    (tmp_path / "newer").write_bytes(newer)
    assert_refused(tmp_path / "newer", "version 3, but this release reads up to 2")


@pytest.mark.parametrize("name", ["nvfp4", "affine4"])
def test_whole_rows_serve_every_placement(place, tmp_path, rng, name):
    model, stored = write_table_in(name, tmp_path / "source")
    path = tmp_path / "layer"
    fe.convert(tmp_path / "source", path)
    np.testing.assert_array_equal(read_table(path)["rows"], stored)
    ids = rng.integers(7, len(stored), 700)
    options = {"device": place.device, "dtype": "float32", "row_range": (7, len(stored))}
    for placement, tensor in [("device", None), ("host", "table"), ("disk", "table.rows")]:
        table = fe.Table.load(path, tensor, placement=placement, **options)
        np.testing.assert_array_equal(place.call(table.lookup, ids), model.table[ids])
        np.testing.assert_array_equal(place.call(table.lookup_stored, ids), stored[ids])
    shared = fe.Table.load(path, placement="host", shared_table="whole-rows", **options)
    np.testing.assert_array_equal(place.call(shared.lookup, ids), model.table[ids])


@pytest.mark.parametrize(("table_type", "version"), [(None, 2), ("mxfp4", 2), ("fp8", 1)])
def test_whole_rows_convert_as_their_source_does(tmp_path, table_type, version):
    write_table_in("affine4", tmp_path / "source")
    fe.convert(tmp_path / "source", tmp_path / "whole")
    for source in ("source", "whole"):
        fe.convert(tmp_path / source, tmp_path / f"from-{source}", table_type)
    assert (tmp_path / "from-whole").read_bytes() == (tmp_path / "from-source").read_bytes()
    assert header_of(tmp_path / "from-whole")["version"] == version


CODES = {"name": "codes", "dtype": "U8", "bytes": 8}
SCALES = {"name": "scales", "dtype": "F8_E4M3", "bytes": 1}
ROWS = np.zeros((8, 9), np.uint8)


@pytest.mark.parametrize(
    ("planes", "tensors", "message"),
    [
        ([SCALES, CODES], {}, "must fill the 9 bytes of a row with its codes, then"),
        ([CODES, SCALES], {"table.rows": np.zeros((8, 10), np.uint8)}, "must fill the 10 bytes"),
        ([CODES], {"table.scales": ROWS[:, :1].astype(E4M3)}, "must fill the 9 bytes"),
        ([CODES], {}, "their scales are missing"),
        ([CODES, SCALES | {"bytes": 2}], {}, "bytes"),
        ([CODES, SCALES | {"dtype": "F16"}], {}, "1 bytes of F16, which are not whole elements"),
        ([CODES, SCALES | {"dtype": "F6"}], {}, "1 bytes of F6"),
        ([CODES, SCALES], {"table.codes": ROWS[:, :8]}, "table.codes is there twice"),
        ([CODES, SCALES], {"table.zeros": ROWS}, "table.zeros is not one that"),
        ([CODES, SCALES], {"table.rows": ROWS.ravel()}, "must be uint8 rows"),
        ([CODES, SCALES], {"table.rows": ROWS.view(np.int8)}, "must be uint8 rows"),
        (None, {}, "table.codes is missing"),
    ],
)
def test_planes_that_do_not_describe_the_rows(tmp_path, planes, tensors, message):
    from safetensors.numpy import load_file, save_file

    good = DATA / "converted_v2.safetensors"
    header = header_of(good)
    assert header["table"]["planes"] == [CODES, SCALES]
    header["table"]["planes"] = planes
    tensors = load_file(good) | {name: tensor.copy() for name, tensor in tensors.items()}
    save_file(tensors, tmp_path / "layer", {"flash_engram": json.dumps(header)})
    assert_refused(tmp_path / "layer", message)


def test_a_family_is_a_plain_name(checkpoint, tmp_path):
    path = tmp_path / "layer"
    fe.convert(checkpoint, path)
    path.write_bytes(path.read_bytes().replace(b"qwen4_exp", rb"qwen4\\\""))
    assert_refused(path, "family must be a name")


@pytest.mark.parametrize("source", ["m.gguf", "m.safetensors"])
def test_a_converted_layer_does_not_take_its_sources_place(tmp_path, model, source):
    if source == "m.gguf":
        write_gguf(tmp_path / source, model)
    else:
        (write_qwen(tmp_path, model) / "model.safetensors").rename(tmp_path / source)
    for name in ("layer.safetensors", "layer-1-of-02.safetensors"):
        fe.convert(tmp_path, tmp_path / name, "nvfp4")
        assert fe.inspect(tmp_path / name)["layers"][0]["table_format"] == "nvfp4"
        assert_opens(tmp_path, model)
    (tmp_path / source).unlink()
    assert_refused(tmp_path, "2 models; give the path of one")


def test_a_folder_stands_for_its_model_safetensors_whatever_lies_beside_it(tmp_path, model):
    source = write_qwen(tmp_path / "source", model)
    fe.convert(source, tmp_path / "model.safetensors", "nvfp4")
    write_safetensors(tmp_path / "inputs.safetensors", {"ids": np.arange(3)})
    assert fe.inspect(tmp_path)["layers"][0]["table_format"] == "nvfp4"


def test_the_file_of_the_scales_is_not_replaced(tmp_path, model):
    tensors = qwen_tensors(model)
    (name, *_) = (name for name in tensors if name.endswith("value_proj.weight"))
    tensors[name] = tensors[name].astype(E4M3)
    scales = {name + "_scale": np.ones((model.width, 1), np.float32)}
    write_checkpoint(tmp_path, qwen_config(model), tensors, scales)
    with pytest.raises(ValueError, match="a file of the source"):
        fe.convert(tmp_path, tmp_path / "model-00002-of-00002.safetensors", overwrite=True)


def test_no_other_file_of_the_model_is_replaced(tmp_path, model):
    """Neither one with only other layers, nor one whose tensors are copied at load."""
    pytest.importorskip("onnx")
    other = {"model.layers.0.mlp.weight": np.ones(3, np.float32)}
    indexed = write_checkpoint(tmp_path / "a", qwen_config(model), qwen_tensors(model), other)
    loose = write_checkpoint(tmp_path / "b", qwen_config(model), qwen_tensors(model), other)
    (loose / "model.safetensors.index.json").unlink()
    export = write_onnx(tmp_path / "c", onnx_export(model), divided=True)
    part = "model-00002-of-00002.safetensors"
    for target in (indexed / part, loose / part, export / "model.onnx.data"):
        before = target.read_bytes()
        with pytest.raises(ValueError, match="a file of the source"):
            fe.convert(target.parent, target, overwrite=True)
        assert target.read_bytes() == before
        for _ in range(2):
            fe.convert(target.parent, target.parent / "layer.safetensors", overwrite=True)


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_no_file_of_the_source_is_replaced_under_another_name(tmp_path, link):
    source = fe.synth(tmp_path / "source", family="deepseek", shape="small")
    for file in source.iterdir():
        link(file, tmp_path / file.stem)
        with pytest.raises(ValueError, match=f"a file of the source .*{file.name}"):
            fe.convert(source, tmp_path / file.stem, overwrite=True)


def test_a_cache_of_links_keeps_its_blobs(checkpoint, tmp_path):
    """As the Hub's client lays a download out."""
    (tmp_path / "snapshot").mkdir()
    blobs = [tmp_path / f"blob{i}" for i in range(2)]
    for blob, file in zip(blobs, checkpoint.iterdir(), strict=True):
        blob.write_bytes(file.read_bytes())
        (tmp_path / "snapshot" / file.name).symlink_to(blob)
    (tmp_path / "latest").symlink_to("snapshot")
    for target in (*blobs, tmp_path / "latest"):
        with pytest.raises(ValueError, match="a file of the source"):
            fe.convert(tmp_path / "latest", target, overwrite=True)


def test_a_converted_layer_hides_no_model(checkpoint, tmp_path, model):
    other = {"model.layers.0.mlp.weight": np.ones(3, np.float32)}
    indexed = write_checkpoint(tmp_path / "a", qwen_config(model), qwen_tensors(model), other)
    loose = write_qwen(tmp_path / "b", model)
    (loose / "model.safetensors").rename(loose / "weights.safetensors")
    (tmp_path / "c").mkdir()
    gguf = write_gguf(tmp_path / "c" / "m.gguf", model)
    (tmp_path / "link").symlink_to(indexed)
    for source, folder in [
        (indexed, indexed),
        (indexed / "model.safetensors.index.json", tmp_path / "link"),
        (checkpoint, indexed),
        (loose / "weights.safetensors", loose),
        (gguf.parent, gguf.parent),
    ]:
        with pytest.raises(ValueError, match="would hide the model"):
            fe.convert(source, folder / "model.safetensors", overwrite=True)
    fe.convert(gguf, gguf.parent / "model.safetensors")  # the source's path means what it did

    absent = indexed / "model-00002-of-00002.safetensors"
    absent.unlink()
    with pytest.raises(ValueError, match="a file of the source"):
        fe.convert(indexed, absent)


def test_a_relative_target_stays_where_it_was_named(checkpoint, model, tmp_path, monkeypatch):
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(tmp_path)
    fe.convert(checkpoint, "layer", progress=lambda *_: os.chdir(tmp_path / "other"))
    assert_opens(tmp_path / "layer", model)


def test_an_interrupted_run_leaves_the_folder_as_it_was(checkpoint, tmp_path):
    target = tmp_path / "layer.safetensors"
    seen = []

    def stop_at_the_end(done, total):
        seen.append(target.read_bytes())
        if done == total:
            raise KeyboardInterrupt

    target.write_bytes(b"older")
    with pytest.raises(KeyboardInterrupt):
        fe.convert(checkpoint, target, "fp8", overwrite=True, progress=stop_at_the_end)
    assert len(seen) > 1
    assert {*seen, target.read_bytes()} == {b"older"}
    assert list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("change", ["overwritten", "cut short"])
@pytest.mark.parametrize(("table_type", "report"), [(None, 0), ("bf16", 0), ("fp8", 1)])
def test_a_source_that_changes_gives_no_target(tmp_path, change, table_type, report):
    """The second report of "fp8" comes between its two readings of the table."""
    weights = (
        fe.synth(tmp_path / "source", shape="small", table_bytes=100_000) / "model.safetensors"
    )
    newer = fe.synth(tmp_path / "newer", shape="small", table_bytes=100_000, seed=1) / weights.name
    os.utime(weights, (0, 0))  # the clock of files may not have ticked since
    reports = itertools.count()

    def meddle(done, total):
        if next(reports) == report:
            weights.write_bytes(newer.read_bytes()[: None if change == "overwritten" else -1])

    with pytest.raises(fe.CheckpointError, match="source/model.safetensors: the file was"):
        fe.convert(weights.parent, tmp_path / "layer", table_type, progress=meddle)
    assert {path.name for path in tmp_path.iterdir()} == {"source", "newer"}


def test_what_convert_refuses(tmp_path, model):
    table = model.table.copy()
    table[33, 2] = np.inf
    source = write_qwen(tmp_path, dataclasses.replace(model, table=table))
    (source / "notes").write_text("mine")
    before = {path: path.read_bytes() for path in source.iterdir()}
    for target, options, exception, message in [
        ("notes", {}, ValueError, "the file exists"),
        ("config.json", {"overwrite": True}, ValueError, "must not end in .json"),
        ("layer.gguf", {}, ValueError, "must not end in .gguf"),
        ("layer.onnx", {}, ValueError, "must not end in .onnx"),
        ("model.safetensors", {"overwrite": True}, ValueError, "a file of the source"),
        ("..", {"overwrite": True}, ValueError, "is a folder"),
        ("no/layer", {}, FileNotFoundError, "no/layer"),
        ("layer", {"table_type": "int4"}, ValueError, "'int4' is unknown"),
        ("layer", {"table_type": "mxfp4"}, fe.CheckpointError, "row 33 .* infinity"),
    ]:
        with pytest.raises(exception, match=message):
            fe.convert(source, source / target, **options)
    assert {path: path.read_bytes() for path in source.iterdir()} == before


@pytest.mark.parametrize("family", ["qwen", "deepseek", "hy4"])
@pytest.mark.parametrize("table_type", ["fp8", "mxfp8", "nvfp4", "mxfp4", "bf16"])
def test_synth_gives_varied_rows(tmp_path, family, table_type):
    fe.synth(tmp_path, family=family, shape="small", table_type=table_type, table_bytes=200_000)
    layer = fe.Layer.load(tmp_path, dtype="float32")
    has_row_scales = (family, table_type) == ("hy4", "fp8")
    assert layer.table_format == ("fp8_blocks" if has_row_scales else table_type)
    assert 200_000 <= layer.table_bytes < 300_000
    rows = layer.lookup(np.arange(layer.table_rows))
    assert len({row.tobytes() for row in rows}) == len(rows)
    assert 0.8 < rows.std() < 1.3


def test_synth_depends_on_the_seed_alone(tmp_path):
    def written(seed, threads):
        fe.set_num_threads(threads)
        fe.synth(tmp_path, shape="small", table_bytes=3_000_000, seed=seed)
        return (tmp_path / "model.safetensors").read_bytes()[-3_000_000:]

    threads = fe.get_num_threads()
    try:
        assert written(1, 1) == written(1, 3) != written(2, 3)
    finally:
        fe.set_num_threads(threads)


def test_synth_replaces_only_its_own_files(tmp_path, model):
    fe.synth(tmp_path / "mixed", shape="small")
    config = (tmp_path / "mixed" / "config.json").read_text()
    for folder in (write_qwen(tmp_path / "real", model), write_qwen(tmp_path / "mixed", model)):
        if folder.name == "mixed":
            (folder / "config.json").write_text(config)
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(ValueError, match="must be new, empty or from synth"):
            fe.synth(folder, shape="small")
        assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_synth_keeps_another_token_map(tmp_path):
    for _ in range(2):
        fe.synth(tmp_path, family="deepseek", shape="small")
    (tmp_path / "engram_token_map.json").write_text("[0, 1]")
    with pytest.raises(ValueError, match="token map is not from synth"):
        fe.synth(tmp_path, family="deepseek", shape="small")
    assert (tmp_path / "engram_token_map.json").read_text() == "[0, 1]"


def test_synth_leaves_the_files_that_links_lead_to(tmp_path):
    first = fe.synth(tmp_path / "first", shape="small")
    before = {path: path.read_bytes() for path in first.iterdir()}
    (tmp_path / "copy").mkdir()
    for path in before:
        (tmp_path / "copy" / path.name).symlink_to(path)
    fe.synth(tmp_path / "copy", shape="small", seed=1)
    assert {path: path.read_bytes() for path in first.iterdir()} == before


@pytest.mark.foreign
def test_transformers_takes_what_synth_writes(tmp_path, rng):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file
    from transformers import AutoConfig
    from transformers.models.qwen4_exp.modeling_qwen4_exp import Qwen4ExpTextPLELayer

    fe.synth(tmp_path, shape="small", table_type="bf16")
    theirs = Qwen4ExpTextPLELayer(AutoConfig.from_pretrained(tmp_path), 1, 0)
    stored = load_file(tmp_path / "model.safetensors")
    weights = {name.removeprefix("model.layers.1.ple."): t for name, t in stored.items()}
    stem = "ple_embedding.ngram_embedding."
    weights[stem + "weight"] = torch.cat([weights.pop(f"{stem}shard_{k}.weight") for k in range(4)])
    assert all(torch.equal(derived, weights[name]) for name, derived in theirs.named_buffers())
    theirs.load_state_dict(weights)
    ids, hidden = torch.from_numpy(rng.integers(0, 248320, (1, 20))), 0.1 * torch.randn(1, 20, 256)
    with torch.no_grad():
        term = theirs(hidden, ids, None)
    assert (
        relative_error(fe.Layer.load(tmp_path, dtype="float32")(ids, hidden) - hidden, term) <= 1e-4
    )
