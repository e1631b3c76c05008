"""A model's folder without its tables."""

import errno
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from support import Hole, qwen_config, qwen_model, qwen_tensors, write_qwen, write_safetensors
from support.deepseek import write_deepseek
from support.formats import TABLE, write_checkpoint

import flash_engram as fe
from flash_engram.strip import strip

MODEL = qwen_model()
TENSORS = qwen_tensors(MODEL, shards=3)
SHARDS = {name: tensor for name, tensor in TENSORS.items() if name.startswith(TABLE)}
DENSE = {name: tensor for name, tensor in TENSORS.items() if name not in SHARDS}
OTHER = {"lm_head.weight": np.arange(6, dtype=np.float16)}


@pytest.fixture
def source(tmp_path):
    """A file with one shard among other weights, one of shards alone, and one without any."""
    first, *rest = SHARDS.items()
    files = dict([first]) | DENSE, dict(rest), OTHER
    return write_checkpoint(tmp_path / "source", qwen_config(MODEL, shards=3), *files)


def part(folder, number):
    return folder / f"model-{number:05}-of-00003.safetensors"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_all_but_the_table_is_kept(source, tmp_path):
    before, target = contents(source), tmp_path / "target"
    assert strip(source, target) == MODEL.table.nbytes
    assert contents(source) == before
    assert not part(target, 2).exists()
    assert part(target, 3).samefile(part(source, 3))
    assert not (target / "config.json").samefile(source / "config.json")
    np.testing.assert_equal(load_file(part(target, 1)), DENSE)
    assert json.loads((target / "model.safetensors.index.json").read_text()) == {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in (DENSE | OTHER).values())},
        "weight_map": dict.fromkeys(DENSE, part(target, 1).name)
        | dict.fromkeys(OTHER, part(target, 3).name)
        | dict.fromkeys(load_file(target / "no-table.safetensors"), "no-table.safetensors"),
    }
    ids, hidden = MODEL.inputs(np.random.default_rng(0), (1, 5), "float32")
    layer = fe.Layer.load(target, table=fe.Table.load(source))
    np.testing.assert_array_equal(layer(ids, hidden), fe.Layer.load(source)(ids, hidden))


def test_a_folder_without_an_index_still_opens(tmp_path):
    source = write_qwen(tmp_path / "source", MODEL)
    strip(source, tmp_path / "target")
    ids = np.array([[5, 6, 7]])
    np.testing.assert_array_equal(fe.Hasher.load(tmp_path / "target")(ids), MODEL.row_ids(ids))


def test_trained_rows_are_not_left_out_in_silence(tmp_path):
    rows = {f"{TABLE}.trained_ids": np.arange(2), f"{TABLE}.trained_delta": MODEL.table[:2]}
    source = write_checkpoint(tmp_path / "source", qwen_config(MODEL, shards=3), TENSORS | rows)
    with pytest.warns(UserWarning, match="source has trained rows, which are left out"):
        strip(source, tmp_path / "target")
    (file,) = (tmp_path / "target").glob("model*.safetensors")
    assert load_file(file).keys() == DENSE.keys()


@pytest.mark.parametrize("seed", range(5))
def test_random_files_of_the_safetensors_package(tmp_path, seed):
    rng = np.random.default_rng(seed)
    types = ("uint8", "float16", "float32", "int64")

    def tensors(stem):
        return {
            f"{stem}.{i}.weight": rng.integers(0, 99, rng.integers(0, 4, 2)).astype(
                rng.choice(types)
            )
            for i in range(6)
        }

    kept = tensors("a") | tensors("z") | tensors("layers.1.engram.embed_norm")
    (source := tmp_path / "source").mkdir()
    save_file(kept | tensors(TABLE), source / "model.safetensors", {"format": "pt"})
    strip(source, tmp_path / "target")
    np.testing.assert_equal(load_file(tmp_path / "target/model.safetensors"), kept)
    with safe_open(tmp_path / "target/model.safetensors", "numpy") as file:
        assert file.metadata() == {"format": "pt"}


def test_deepseeks_tables_and_scales(tmp_path):
    models = write_deepseek(tmp_path / "source")
    rows = sum(len(model.table) for model in models.values())
    assert strip(tmp_path / "source", tmp_path / "target") == rows * (64 + 2)
    ids = np.array([[5, 6, 7]])
    found = fe.Hasher.load(tmp_path / "target", 14)(ids)
    np.testing.assert_array_equal(found, models[14].row_ids(ids))


def test_a_table_larger_than_memory_is_not_read(tmp_path):
    (source := tmp_path / "source").mkdir()
    table = {f"{TABLE}.weight": Hole((1 << 32, 256), "uint8")}
    write_safetensors(source / "model.safetensors", table | OTHER)
    assert strip(source, tmp_path / "target") == 1 << 40
    np.testing.assert_equal(load_file(tmp_path / "target/model.safetensors"), OTHER)


def test_a_download_without_the_tables_files_on_another_file_system(source, tmp_path, monkeypatch):
    """As in a download's cache, its files are symbolic links, and it has a hidden folder."""
    part(source, 2).unlink()
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in source.iterdir():
        (snapshot / file.name).symlink_to(file)
    (snapshot / ".git").mkdir()
    (snapshot / ".git/table").touch()
    strip(snapshot, linked := tmp_path / "linked")
    assert not any(path.is_symlink() or path.is_dir() for path in linked.iterdir())

    def link(*paths):
        raise OSError(errno.EXDEV, "another device")

    monkeypatch.setattr(os, "link", link)
    strip(snapshot, tmp_path / "copied")
    assert contents(tmp_path / "copied") == contents(linked)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: part(folder, 3).unlink(), "00003-of.* is missing"),
        (lambda folder: os.truncate(part(folder, 1), 3000), "00001-of.* cut short"),
        (lambda folder: part(folder, 3).write_text("version https://"), "00003-of.* LFS pointer"),
        (lambda folder: part(folder, 3).write_bytes(b"\2" + bytes(7) + b"[]"), "not a safetensors"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("{}"), "no index"),
    ],
)
def test_a_damaged_source_leaves_nothing(source, tmp_path, damage, message):
    damage(source)
    with pytest.raises(fe.CheckpointError, match=message):
        strip(source, tmp_path / "target")
    assert list(tmp_path.iterdir()) == [source]


def test_wrong_folders(source, tmp_path):
    with pytest.raises(ValueError, match="inside the source"):
        strip(source, source / "target")
    strip(source, target := tmp_path / "target")
    with pytest.raises(FileExistsError, match="exists already"):
        strip(source, target)
    with pytest.raises(fe.CheckpointError, match="no safetensors file there has an Engram table"):
        strip(write_checkpoint(tmp_path / "other", {}, OTHER), tmp_path / "again")


@pytest.mark.foreign
def test_the_command(source, tmp_path):
    line = [sys.executable, "-m", "flash_engram.strip", source, tmp_path / "target"]
    assert f"without {MODEL.table.nbytes:,} bytes" in subprocess.check_output(line, text=True)
    again = subprocess.run(line, capture_output=True, text=True)
    assert (again.returncode, again.stderr) == (1, f"strip: target: {line[-1]} exists already\n")
