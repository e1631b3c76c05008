"""save_pretrained of a model whose table is ours. transformers alone reads the results."""

import copy
import errno
import json
import os
import shutil

import numpy as np
import pytest
from support import transformers_models as models
from support.formats import write_checkpoint
from support.training import texts
from support.transformers_models import TABLE, assert_same, from_pretrained
from support.trellis import NGQ2_CONFIG, ngq2_entries

import flash_engram as fe

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.foreign]


@pytest.fixture(autouse=True)
def torch():
    torch, _ = models.import_both()
    with torch.no_grad():
        yield torch


@pytest.fixture
def theirs(tmp_path):
    model = models.text_model(ple_layer_ids=[1, 2])
    model.save_pretrained(tmp_path / "base", max_shard_size="40KB")
    return model


def opened(kind, folder, **options):
    model, report = kind.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    return model


def assert_same_weights(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    assert [name for name in expected if not found[name].equal(expected[name])] == []


def inodes(folder):
    return {file.stat().st_ino for file in folder.glob("engram-table*")}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("own_files", [True, False], ids=["linked", "copied"])
def test_the_table_is_linked_or_copied_once(theirs, tmp_path, own_files):
    if not own_files:
        shutil.rmtree(tmp_path / "base")
        theirs.save_pretrained(tmp_path / "base")
    ours = from_pretrained(tmp_path / "base", "disk")
    for model in ours, theirs:
        models.engram_layers(model)[0].key_proj.weight.neg_()
    ours.save_pretrained(tmp_path / "first")
    first = inodes(tmp_path / "first")
    assert (first <= {file.stat().st_ino for file in (tmp_path / "base").iterdir()}) == own_files
    shutil.rmtree(tmp_path / "base")  # as Trainer does with old checkpoints
    ours.save_pretrained(tmp_path / "second", max_shard_size="40KB")
    assert inodes(tmp_path / "second") == first
    for name in "first", "second":
        assert_same_weights(opened(type(theirs), tmp_path / name), theirs)
    assert_same(from_pretrained(tmp_path / "second")(texts()).logits, theirs(texts()).logits)
    assert fe.Layer.load(tmp_path / "second", 1).table_rows == len(models.table_weight(theirs))


@pytest.mark.parametrize("fate", ["renamed", "deleted"])
def test_the_table_is_saved_after_its_folder_has_gone(theirs, tmp_path, fate):
    ours = copy.deepcopy(from_pretrained(tmp_path / "base", "disk"))
    (tmp_path / "base").rename(tmp_path / "moved")
    if fate == "deleted":
        shutil.rmtree(tmp_path / "moved")
    models.text_model(1, ple_layer_ids=[1, 2]).save_pretrained(
        tmp_path / "base", max_shard_size="40KB"
    )
    ours.save_pretrained(tmp_path / "copy")
    assert_same_weights(opened(type(theirs), tmp_path / "copy"), theirs)


@pytest.mark.parametrize("kind", [models.text_model, models.vision_model])
def test_the_saved_end_token_is_the_one_that_was_hashed_with(kind, tmp_path, caplog):
    (theirs := kind()).save_pretrained(tmp_path / "base")
    ours = from_pretrained(tmp_path / "base")
    ours.config.get_text_config().eos_token_id = 12  # as Trainer does, from its tokenizer
    ours.save_pretrained(tmp_path / "copy")
    assert_same(opened(type(theirs), tmp_path / "copy")(texts()).logits, ours(texts()).logits)
    assert "Saving eos_token_id=5" in caplog.text


def test_where_no_link_can_be_made(theirs, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "another file system")

    monkeypatch.setattr(os, "link", refuse)
    ours = from_pretrained(tmp_path / "base")
    for _ in range(2):
        ours.save_pretrained(tmp_path / "copy")
        assert_same_weights(opened(type(theirs), tmp_path / "copy"), theirs)


def test_an_inner_model_and_a_variant(tmp_path):
    theirs = models.vision_model()
    theirs.save_pretrained(tmp_path / "base")
    ours = from_pretrained(tmp_path / "base")
    for name in "", "model", "model.language_model":
        folder, expected = tmp_path / f"copy-{name}", theirs.get_submodule(name)
        ours.get_submodule(name).save_pretrained(folder, variant="ema")
        assert_same_weights(opened(type(expected), folder, variant="ema"), expected)


def test_an_earlier_save_is_replaced_whole_or_not_at_all(theirs, tmp_path):
    target, ours = tmp_path / "target", from_pretrained(tmp_path / "base")
    models.text_model(1).save_pretrained(target)
    before = contents(target)
    for file in (tmp_path / "base").glob("*.safetensors"):
        os.utime(file, (0, 0))
    with pytest.raises(fe.CheckpointError, match="has changed"):
        ours.save_pretrained(target)
    assert contents(target) == before
    ours = from_pretrained(tmp_path / "base")
    for size in "40KB", "1GB":
        ours.save_pretrained(target, max_shard_size=size)
        index = json.loads((target / "model.safetensors.index.json").read_text())
        assert {f.name for f in target.glob("*.safetensors")} == set(index["weight_map"].values())
        assert_same_weights(opened(type(theirs), target), theirs)


def test_what_is_refused_writes_nothing(theirs, tmp_path):
    ours, before = from_pretrained(tmp_path / "base"), contents(tmp_path / "base")
    (tmp_path / "link").symlink_to(tmp_path / "base")
    with pytest.raises(ValueError, match="is read from this folder"):
        ours.save_pretrained(tmp_path / "link")
    assert contents(tmp_path / "base") == before
    with pytest.raises(ValueError, match=r"^distributed_checkpoint: "):
        ours.save_pretrained(tmp_path / "copy", distributed_checkpoint=True)
    with pytest.raises(ValueError, match=r"^state_dict: it has the table"):
        ours.save_pretrained(tmp_path / "copy", state_dict=theirs.state_dict())
    ours.save_pretrained(tmp_path / "copy", is_main_process=False)
    assert not contents(tmp_path / "copy")


def test_other_loaders_do_not_miss_trained_rows(theirs, tmp_path):
    from flash_engram.transformers import train_rows

    ours = from_pretrained(tmp_path / "base")
    train_rows(ours, texts())
    ours.get_parameter(TABLE + "trained_delta").normal_()
    ours.save_pretrained(tmp_path / "copy")
    assert from_pretrained(tmp_path / "copy")(texts()).logits.equal(ours(texts()).logits)
    _, report = type(theirs).from_pretrained(tmp_path / "copy", output_loading_info=True)
    assert TABLE + "trained_delta" in report["unexpected_keys"]


def with_trained_rows(folder, spread, **options):
    """A model, and the rows and changes of its last table."""
    from flash_engram.transformers import train_rows

    ours = from_pretrained(folder, **options)
    train_rows(ours, texts(1, 3))
    delta = ours.get_parameter(TABLE + "trained_delta").normal_(std=spread)
    return ours, ours.get_buffer(TABLE + "trained_ids"), delta


def test_rows_are_merged_into_a_copy_of_the_table(theirs, tmp_path):
    before = contents(tmp_path / "base")
    ours, ids, delta = with_trained_rows(tmp_path / "base", 1)
    ours.save_pretrained(tmp_path / "first")
    assert ours.save_pretrained(tmp_path / "merged", merge_rows=True) == 0
    ours.save_pretrained(tmp_path / "second")
    assert inodes(tmp_path / "first") == inodes(tmp_path / "second") != inodes(tmp_path / "merged")
    assert contents(tmp_path / "base") == before
    models.table_weight(theirs)[ids] += delta
    assert_same_weights(opened(type(theirs), tmp_path / "merged"), theirs)


@pytest.mark.parametrize(
    ("spread", "least", "most"), [(1e-3, 0.9, 1), (1, 0.01, 0.1), (99, 0.3, 1)]
)
def test_merging_into_fp8_tells_what_is_lost(tmp_path, caplog, spread, least, most):
    theirs = models.text_model(split_ngram_parts=1)
    theirs.save_pretrained(tmp_path / "base")
    models.store_in_fp8(theirs, tmp_path / "base", declared=False)
    ours, ids, delta = with_trained_rows(tmp_path / "base", spread)
    error = ours.save_pretrained(tmp_path / "merged", merge_rows=True)
    wanted = (models.table_weight(theirs)[ids] + delta).numpy()
    rounded = (8 * wanted).clip(-448, 448).astype("float8_e4m3fn").astype(np.float32) / 8
    assert fe.Table.load(tmp_path / "merged").lookup(ids.numpy()).tolist() == rounded.tolist()
    assert error == pytest.approx(np.linalg.norm(rounded - wanted) / delta.norm().item(), 1e-3)
    assert least < error <= most
    assert f"Merged {len(ids)} rows" in caplog.text


@pytest.mark.parametrize("beside", ["the other weights", "the table", "nothing"])
def test_an_ngq2_table_is_saved_with_its_codebook(torch, tmp_path, rng, beside):
    from safetensors.numpy import load

    theirs, base = models.text_model(split_ngram_parts=1), tmp_path / "base"
    theirs.save_pretrained(tmp_path / "dense")
    weight = models.table_weight(theirs)
    symbols = rng.integers(0, 256, (len(weight), weight.shape[1] // 4), np.uint8)
    book = rng.standard_normal((512, 2), np.float32)
    entries, negated = ngq2_entries(symbols)
    pairs = book[entries]
    pairs[negated, 0] *= -1
    weight.copy_(torch.from_numpy(pairs).view_as(weight))
    tensors = load((tmp_path / "dense/model.safetensors").read_bytes())
    files = {
        "the other weights": {n: t for n, t in tensors.items() if not n.startswith(TABLE)},
        "the table": {
            TABLE + "shard_0.ngq2_symbols": symbols,
            TABLE + "shard_0.ngq2_gain": np.ones(len(weight), "bfloat16"),
        },
    }
    files.setdefault(beside, {})["ngq2.codebook"] = book
    config = json.loads((tmp_path / "dense/config.json").read_text())
    write_checkpoint(base, config | {"quantization_config": NGQ2_CONFIG}, *files.values())
    index = base / "model.safetensors.index.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"metadata": {}}))

    ours, ids, delta = with_trained_rows(base, 1)
    weight[ids] += delta
    for name in "first", "second":
        ours.save_pretrained(tmp_path / name)
        ours, report = from_pretrained(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        assert_same(ours(texts(1)).logits, theirs(texts(1)).logits)


def test_an_fp8_table_stays_declared_when_the_rest_is_dequantized(tmp_path, monkeypatch):
    transformers = models.import_both()[1]
    theirs = models.text_model(split_ngram_parts=1)
    theirs.save_pretrained(tmp_path / "base")
    models.store_in_fp8(theirs, tmp_path / "base", declared=True)
    dequantize = transformers.FineGrainedFP8Config(dequantize=True)
    ours = from_pretrained(tmp_path / "base", quantization_config=dequantize)
    # transformers 5.17 cannot turn dequantized experts back into their original format.
    ours.save_pretrained(tmp_path / "copy", save_original_format=False)
    # Without a GPU transformers would not try the table in FP8, though it can read it.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    for model in opened(type(theirs), tmp_path / "copy"), from_pretrained(tmp_path / "copy"):
        assert_same(model(texts()).logits, theirs(texts()).logits)
