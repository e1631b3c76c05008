"""DeepSeek V4.1-Flash in GGUF."""

import dataclasses
import functools
import os
from pathlib import Path

import numpy as np
import pytest
from support import assert_accurate
from support.checkpoints import primes_from
from support.containers import gguf_blocks, gguf_type
from support.deepseek_gguf import (
    LAYERS,
    deepseek_models,
    dialect_keys,
    start_gguf,
    write_deepseek_gguf,
)
from support.opening import assert_opens
from support.publishers import small_deepseek

import flash_engram as fe

CASES = [
    *(("llama.cpp", table) for table in ("IQ4_NL", "Q5_K", "Q6_K", "MXFP8", "F8_E4M3", "BF16")),
    *(("each layer", table) for table in ("Q8_0", "Q3_K", "Q2_K")),
    ("ds4", None),
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(dialect, table):
        path = tmp_path_factory.mktemp("gguf") / "m.gguf"
        return path, write_deepseek_gguf(path, dialect, table)

    return write


@pytest.mark.parametrize(("dialect", "table"), CASES)
def test_every_dialect_and_placement(device, written, rng, dialect, table):
    path, models = written(dialect, table)
    for index, placement in ((1, "auto"), (14, "host"), (14, "disk")):
        model = models[index]
        layer = assert_opens(path, model, device, layer=index, table=placement)
        assert (layer.family, layer.table_rows) == ("deepseek_v41", len(model.table))
    ids, hidden = model.inputs(rng, (2, 20))
    mask = rng.random(ids.shape) > 0.2
    assert_accurate(layer(ids, hidden, mask=mask), model, ids, hidden, mask=mask)


def test_what_llama_cpp_itself_writes(tmp_path):
    for index, model in small_deepseek(tmp_path).items():
        assert_opens(Path(__file__).parents[1] / "data/deepseek_llama_cpp.gguf", model, layer=index)


@pytest.mark.parametrize(("dialect", "table"), [("llama.cpp", "MXFP8"), ("ds4", None)])
def test_the_parts_alone_and_converted(written, tmp_path, dialect, table):
    path, models = written(dialect, table)
    model = models[14]
    ids = np.arange(model.vocab_size)[None]
    np.testing.assert_array_equal(fe.Hasher.load(path, 14)(ids), model.row_ids(ids))
    given = fe.Table.load(path, layer=14, device="reference")
    assert_opens(path, model, layer=14, table=given)
    fe.convert(path, tmp_path / "layer", layer=14)
    assert_opens(tmp_path / "layer", model)


def test_the_joined_table_is_not_taken_for_a_layers(written):
    path, _ = written("llama.cpp", "Q6_K")
    with pytest.raises(fe.CheckpointError, match="but the sizes of this layer's heads give it"):
        fe.Layer.load(path, 14, table=fe.Table.load(path, "per_layer_token_embd"))


def test_a_split_set_as_unsloth_has_it(tmp_path):
    """No tensor in the first part, and the table alone in one before the last."""
    options = {"small_first_shard": True, "split_max_tensors": 1}
    models = write_deepseek_gguf(tmp_path / "m.gguf", "llama.cpp", "MXFP8", **options)
    parts = sorted(tmp_path.iterdir())
    parts[-1].unlink()
    assert_opens(parts[0], models[14], layer=14)
    parts[-2].unlink()
    with pytest.raises(fe.CheckpointError, match=f"token_embd.weight is missing.*{parts[-2].name}"):
        fe.Layer.load(tmp_path, 14)


def test_the_other_name_of_the_table(tmp_path):
    def rename(name):
        return name.replace("embd", "embed")

    models = write_deepseek_gguf(tmp_path / "m.gguf", "each layer", "MXFP4", rename=rename)
    assert_opens(tmp_path, models[1], layer=1)


@pytest.mark.parametrize(
    ("dialect", "keys", "message"),
    [
        *(
            ("each layer", {f"engram.{key}": None}, f"engram.{key} is missing")
            for key in ("multipliers", "primes", "offsets", "token_map", "pad_id")
        ),
        ("ds4", {"engram.encoding": "lloyd4_e5m3_32_r136"}, "encoding is 'lloyd4_e5m3_32_r136'"),
        ("ds4", {"engram.primes": np.full(12, 3)}, r"must be I8 \(18, 264\)"),
        ("llama.cpp", {"engram.file": "t.gguf"}, "engram.file says that the tables are in a file"),
        ("llama.cpp", {"engram.rotation": 1}, "engram.rotation is a setting"),
        ("llama.cpp", {"ple.layers": np.array([1, 1])}, "names a layer twice"),
        (
            "llama.cpp",
            {"ple.head_offsets": np.arange(6)},
            "6 entries, but must have 6 for each of 2",
        ),
        ("llama.cpp", {"ple.head_offsets": np.full(12, 10**6)}, "a head's range ends at"),
        ("llama.cpp", {"engram.pad_token_id": 300}, "pad_token_id is 300"),
        ("llama.cpp", {"engram.token_map": np.int32([0, 1, 2, -1])}, "token_map.3 is -1"),
    ],
)
def test_keys_that_are_refused(tmp_path, dialect, keys, message):
    write_deepseek_gguf(tmp_path / "m.gguf", dialect, keys=keys)
    with pytest.raises(fe.CheckpointError, match=message):
        fe.Layer.load(tmp_path, 1)


@pytest.mark.parametrize(
    ("dialect", "old", "new", "message"),
    [
        ("each layer", "blk.14.engram_q", "engram_multipliers", "ISTA's files for Strata"),
        ("ds4", "embd.", "embd.p0.", "blk.1.engram_embd.p0.weight is not one"),
        ("llama.cpp", "blk.14.engram_gate", "blk.1.engram_kv_b", "engram_kv_b.weight is not one"),
    ],
)
def test_tensors_that_are_refused(tmp_path, dialect, old, new, message):
    write_deepseek_gguf(tmp_path / "m.gguf", dialect, rename=lambda name: name.replace(old, new))
    with pytest.raises(fe.CheckpointError, match=message):
        fe.Layer.load(tmp_path, 1)


@pytest.mark.parametrize(
    ("dialect", "stored", "row_bytes"),
    [("llama.cpp", "MXFP8", 264), ("llama.cpp", "BF16", 512), ("ds4", "MXFP8", 264)],
)
def test_a_sparse_file_of_the_real_size(device, tmp_path, rng, dialect, stored, row_bytes):
    """202.8 or 393.2 GB, with the real vocabulary. The file ends with the last layer's rows."""
    models, _ = deepseek_models(129_280)
    for layer, sizes in zip(LAYERS, np.split(primes_from(16_000_000, 48), 2), strict=True):
        offsets = np.cumsum(sizes) - sizes
        models[layer] = dataclasses.replace(models[layer], sizes=sizes, offsets=offsets)
    counts = {layer: int(model.sizes.sum()) for layer, model in models.items()}
    assert sum(counts.values()) == 768_022_850
    blocks, values = gguf_blocks(stored, (3, 256), rng)
    writer = start_gguf(tmp_path / "m.gguf", dialect_keys(dialect, models))
    if dialect == "ds4":
        for layer, rows in counts.items():
            name = f"blk.{layer}.engram_embd.weight"
            writer.add_tensor_info(name, (rows, 264), np.dtype("i1"), rows * 264)
        blocks = blocks.reshape(3, 8, 33)
        blocks = np.hstack([blocks[..., 1:].reshape(3, 256), blocks[..., 0]])
        data_bytes = -(-counts[1] * 264 // 32) * 32 + counts[14] * 264
    else:
        rows, kind = sum(counts.values()), gguf_type(stored).number
        data_bytes = rows * row_bytes
        name = "per_layer_token_embd.weight"
        writer.add_tensor_info(name, (rows, 256), np.dtype("i1"), data_bytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with open(tmp_path / "m.gguf", "r+b") as file:
        file.seek(-(-file.seek(0, os.SEEK_END) // 32) * 32 + data_bytes - blocks.nbytes)
        file.write(blocks.tobytes())

    ids = rng.integers(0, 129_280, (1, 50))
    hasher = fe.Hasher.load(tmp_path, 14, device)
    np.testing.assert_array_equal(hasher(ids), models[14].row_ids(ids))
    table = fe.Table.load(tmp_path, layer=14, device=device, placement="disk")
    assert (table.rows, table.nbytes) == (384_016_682, 384_016_682 * row_bytes)
    found = table.lookup(np.arange(table.rows - 4, table.rows))
    np.testing.assert_array_equal(found, np.vstack([np.zeros(256), values]))
