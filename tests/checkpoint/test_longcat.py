"""LongCat's hash, its tables and its input embedding."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
from support import Hole, relative_error
from support.accuracy import FLOAT32_BOUND
from support.formats import write_checkpoint
from support.longcat import longcat_config, write_longcat

import flash_engram as fe

LITE = False, 131_072, 3072, 78, 4, 4
SECOND = True, 163_840, 8192, 100.567, 5, 4


def write_sparse(folder, shape, **changes):
    config, model = longcat_config(*shape)
    stem = "model.oe_embed_tokens" if shape[0] else "model.ngram_embeddings.embedders."
    width = config["hidden_size"] // len(model.sizes)
    tables = {f"{stem}{i}.weight": Hole((n, width), "bfloat16") for i, n in enumerate(model.sizes)}
    write_checkpoint(folder, config | changes, tables)
    return model


@pytest.mark.parametrize(("shape", "rows"), [(LITE, 122_683_536), (SECOND, 263_630_608)])
def test_the_released_sizes(place, device, tmp_path, rng, shape, rows):
    model = write_sparse(tmp_path, shape)
    ids = rng.integers(0, model.vocab_size, (3, 40))
    ids[rng.random(ids.shape) < 0.1] = 2
    ids[0, :6] = model.vocab_size - 1
    expected = np.stack([model.row_ids(sequence) for sequence in ids])
    hasher = fe.Hasher.load(tmp_path, device=device)
    np.testing.assert_array_equal(place.call(hasher, ids), expected)
    found = place.call(hasher, ids[:, 9:], past_ids=ids[:, 10 - model.order : 9])
    np.testing.assert_array_equal(found, expected[:, 9:])
    table = fe.Table.load(tmp_path, device=device, placement="disk")
    assert (table.rows, table.width, table.dtype) == (rows, shape[2] // hasher.heads, "bfloat16")
    assert not table.lookup(np.array([rows - 1])).any()


@pytest.mark.parametrize(
    "stated", [{"oe_ignore_tokens": "3,5:8,6"}, {"oe_ignored_token_ids": [3, 5, 6, 7]}]
)
def test_ignored_masked_and_packed_tokens(place, device, tmp_path, rng, stated):
    model = dataclasses.replace(write_longcat(tmp_path, True, **stated), ignored=(3, 5, 6, 7))
    ids, mask, offsets = rng.integers(0, 20, 300), rng.random(300) < 0.9, [0, 1, 1, 120, 300]
    found = place.call(
        fe.Hasher.load(tmp_path, device=device), ids, mask=mask, cu_seqlens=np.array(offsets)
    )
    sequences = np.split(np.where(mask, ids, -1), offsets[1:-1])
    np.testing.assert_array_equal(found, np.vstack([model.row_ids(s) for s in sequences]))


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("placement", ["auto", "host", "disk"])
def test_the_tables_are_joined_in_order(device, tmp_path, late, placement):
    rows = np.vstack(write_longcat(tmp_path, late).tables)
    table = fe.Table.load(tmp_path, device=device, placement=placement)
    np.testing.assert_array_equal(table.lookup(np.arange(len(rows))), rows)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"oe_vocab_size_ratio": 1.5}, r"tokens0.weight has the shape \(32, 3\), .* gives it 31"),
        ({"oe_vocab_size_ratio": 1e9}, "oe_vocab_size_ratio gives a table"),
        ({"oe_neighbor_num": 4, "hidden_size": 18}, "tokens6.weight is not one"),
        ({"emb_split_num": 4}, "emb_split_num and .*oe_split_num differ"),
        ({"oe_base": 7}, "oe_base is a setting"),
        ({"text_vocab_size": 10}, "text_vocab_size marks LongCat-Next"),
        *(({"oe_ignore_tokens": t}, "must be ids below 20") for t in ("5:21", "4:", "3;4", "7:5")),
    ],
)
def test_refused(tmp_path, change, message):
    write_longcat(tmp_path, True, **change)
    with pytest.raises(fe.CheckpointError, match=message):
        fe.Hasher.load(tmp_path), fe.Table.load(tmp_path)


def test_there_is_no_layer(tmp_path):
    write_longcat(tmp_path)
    with pytest.raises(fe.CheckpointError, match="open them as a Hasher and a Table"):
        fe.Layer.load(tmp_path)


@pytest.mark.foreign
@pytest.mark.parametrize(("late", "how"), [(False, "eager"), (True, "eager"), (True, "compiled")])
def test_the_module(device, tmp_path, rng, late, how):
    torch = pytest.importorskip("torch")
    from flash_engram.torch import LongCatEmbedding

    model = write_longcat(tmp_path, late, oe_ignore_tokens="4:6")
    module = LongCatEmbedding.load(tmp_path, device)
    if how == "compiled":
        torch.compiler.reset()
        module.compile(fullgraph=True, backend="aot_eager")
    ids = rng.integers(0, 20, (2, 60))
    expected = np.stack([dataclasses.replace(model, ignored=(4, 5)).embed(s) for s in ids])
    given = torch.from_numpy(ids).to(module.words.device)
    assert relative_error(module(given).detach(), expected) <= FLOAT32_BOUND
    step = module(given[:, -1:], past_ids=given[:, -model.order : -1])
    assert relative_error(step.detach(), expected[:, -1:]) <= FLOAT32_BOUND
    step.sum().backward()
    assert module.projection.grad.any()
    with pytest.raises((TypeError, torch._dynamo.exc.Unsupported), match="past_tokens"):
        module(given, past_tokens=given[:, :2])


@pytest.mark.foreign
@pytest.mark.parametrize("how", ["compiled", "exported"])
def test_the_module_as_one_graph_with_a_mask_and_offsets(tmp_path, rng, how):
    torch = pytest.importorskip("torch")
    from flash_engram.torch import LongCatEmbedding

    model, module = write_longcat(tmp_path), LongCatEmbedding.load(tmp_path)
    ids, mask = rng.integers(0, 20, 60), rng.random(60) < 0.8
    rows = np.vstack([model.row_ids(s) for s in np.split(np.where(mask, ids, -1), [25])])
    given = torch.from_numpy(ids)
    tokens = {"mask": torch.from_numpy(mask), "cu_seqlens": torch.tensor([0, 25, 60])}
    if how == "exported":
        call = torch.export.export(module, (given,), tokens).module()
    else:
        torch.compiler.reset()
        call = torch.compile(module, fullgraph=True, backend="aot_eager")
    words, projection = module.words.detach().double()[given], module.projection.detach().double()
    added = torch.from_numpy(np.vstack(model.tables)[rows]).double().flatten(1) @ projection.T
    expected = torch.where(tokens["mask"][:, None], (words + added) / (1 + rows.shape[1]), words)
    with torch.no_grad():
        assert relative_error(call(given, **tokens), expected.numpy()) <= FLOAT32_BOUND


@pytest.mark.foreign
def test_the_module_refuses_a_part_of_the_table(tmp_path):
    pytest.importorskip("torch")
    from flash_engram.torch import LongCatEmbedding

    write_longcat(tmp_path)
    with pytest.raises(ValueError, match="would give zeros for the others"):
        LongCatEmbedding.load(tmp_path, row_range=(0, 10))


@pytest.mark.foreign
def test_the_module_against_mlx_lm(tmp_path):
    """On ids without an EOS, which mlx-lm takes for any other token."""
    torch = pytest.importorskip("torch")
    from flash_engram.torch import LongCatEmbedding

    write_longcat(tmp_path)
    peer = np.load(Path(__file__).parents[1] / "data/longcat_mlx_lm.npz")
    found = LongCatEmbedding.load(tmp_path)(torch.from_numpy(peer["ids"])).detach()
    assert relative_error(found, peer["embeddings"]) <= FLOAT32_BOUND
