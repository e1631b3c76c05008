"""Hy4-flash as exllamav3 stores it: four tables in one file, and the streams' weights stacked."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file
from support import write_safetensors
from support.checkpoints import primes_from
from support.formats import write_checkpoint
from support.hy4 import TABLE, hy4_checkpoint, hy4_model, hy4_prefix, hy4_tensors
from support.opening import assert_opens
from support.trellis import EXL3_FILE, exllamav3, read_by_exllamav3

import flash_engram as fe

pytestmark = pytest.mark.foreign

LAYER_IDS = (2, 12, 22, 32)


def table_name(layer):
    return hy4_prefix(layer + 1) + TABLE.removesuffix(".weight")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The folder, and each layer's model with the rows that exllamav3 reads there."""
    exllamav3()
    source, folder = (root := tmp_path_factory.mktemp("hy4")) / "source", root / "exl3"
    whole = hy4_checkpoint(width=128)[0]  # exllamav3 would pad a narrower projection
    config, tensors, models = whole["text_config"], {}, {}
    sizes = primes_from(20, 16).reshape(4, 2, 2).tolist()
    config["engram_layer_ids"] = list(LAYER_IDS)
    config["engram_layer_head_vocab_sizes"] = dict(zip(map(str, LAYER_IDS), sizes, strict=True))
    for number in LAYER_IDS:
        model = models[number - 1] = hy4_model(config, number)
        own = hy4_tensors(model) | {TABLE: model.table.astype("bfloat16")}
        tensors |= {hy4_prefix(number) + name: tensor for name, tensor in own.items()}
    write_checkpoint(source, whole, tensors)
    command = sys.executable, "-m", "support.exllamav3_hy4", source, folder, "5"
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
    for layer, model in models.items():
        model.table = read_by_exllamav3(folder / EXL3_FILE, table_name(layer))
    return folder, models


@pytest.mark.parametrize(
    ("layer", "table"), [(1, "device"), (11, "host"), (21, "disk"), (31, "auto")]
)
def test_each_layer(device, converted, layer, table):
    folder, models = converted
    opened = assert_opens(folder, models[layer], device, layer=layer, table=table)
    assert (opened.table_format, opened.row_width) == ("trellis5", 96)


def test_converted_and_the_tables_alone(converted, tmp_path):
    folder, models = converted
    fe.convert(folder, tmp_path / "layer", layer=21)
    assert_opens(tmp_path / "layer", models[21])
    (alone := tmp_path / EXL3_FILE).symlink_to(folder / EXL3_FILE)
    for path in (folder / EXL3_FILE, alone):
        found = {table["tensor"]: table["table_rows"] for table in fe.inspect(path)["tables"]}
        assert found == {table_name(layer): len(model.table) for layer, model in models.items()}
        table = fe.Table.load(path, layer=11, dtype="float32", device="reference")
        assert_opens(folder, models[11], layer=11, table=table)


def edited(folder, target, file, name, change):
    """A copy of the folder in which one tensor is changed or added."""
    for path in folder.iterdir():
        (target / path.name).write_bytes(path.read_bytes())
    tensors = load_file(folder / file)
    with safe_open(folder / file, "np") as opened:
        write_safetensors(
            target / file, tensors | {name: change(tensors.get(name))}, opened.metadata()
        )
    return target


def test_the_files_own_multipliers_count(converted, tmp_path):
    folder, models = converted
    edited(folder, tmp_path, EXL3_FILE, table_name(1) + ".layer_multipliers", lambda old: old + 2)
    other = dataclasses.replace(models[1], multipliers=models[1].multipliers + 2)
    assert_opens(tmp_path, other, layer=1)


@pytest.mark.parametrize("has_config", [False, True])
def test_the_tables_alone_know_their_layer_and_their_hash(converted, tmp_path, has_config):
    folder, models = converted
    edited(folder, tmp_path, EXL3_FILE, table_name(1) + ".layer_multipliers", lambda old: old + 2)
    (tmp_path / "model.safetensors").unlink()
    if not has_config:
        (tmp_path / "config.json").unlink()
    (summary,) = fe.inspect(tmp_path / EXL3_FILE, layer=1)["tables"]
    assert summary["multipliers"] == (models[1].multipliers + 2).tolist()
    assert summary["head_sizes"] == models[1].sizes.tolist()
    with pytest.raises(ValueError, match=r"from layer 1 .* other multipliers"):
        fe.Layer.load(folder, 1, table=fe.Table.load(tmp_path / EXL3_FILE, layer=1))
    overlay = fe.Overlay([0], np.ones((1, 96)), layer=1)
    with pytest.raises(ValueError, match="for layer 1, but the table is that of layer 11"):
        fe.Table.load(tmp_path / EXL3_FILE, layer=11, overlay=overlay)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "norm_key.0.weight",
            lambda _: np.ones(128, np.float16),
            r"norm_key\.0\.weight is not one",
        ),
        ("head_norm.weight", np.transpose, "head_norm.weight has the shape"),
    ],
)
def test_refused(converted, tmp_path, name, change, message):
    edited(converted[0], tmp_path, "model.safetensors", hy4_prefix(2) + name, change)
    with pytest.raises(fe.CheckpointError, match=message):
        fe.Layer.load(tmp_path, 1)
