"""The hash on its own."""

import numpy as np
import pytest
from support import QWEN_PREFIX, qwen_config, qwen_tensors
from support.formats import write_checkpoint

import flash_engram as fe


@pytest.fixture
def hasher(checkpoint, device):
    return fe.Hasher.load(checkpoint, device=device)


def test_describes_itself(hasher, model):
    assert (hasher.order, hasher.heads, hasher.vocab_size) == (3, model.heads, model.vocab_size)


@pytest.mark.parametrize("seed", range(4))
def test_packed_and_masked_sequences(place, hasher, model, seed):
    rng = np.random.default_rng(seed)
    offsets = np.cumsum([0, *rng.choice([0, 1, 2, 40], 12)])
    ids, _ = model.inputs(rng, offsets[-1] + 3)
    given = {"cu_seqlens": offsets, "mask": rng.random(len(ids)) < 0.8}
    np.testing.assert_array_equal(place.call(hasher, ids, **given), model.row_ids(ids, **given))


@pytest.mark.parametrize("cut", [1, 2, 9])
def test_goes_on_from_past_ids(place, hasher, model, rng, cut):
    ids, _ = model.inputs(rng, (5, 20))
    past = np.concatenate([np.full((5, 2), -1), ids[:, :cut]], 1)[:, -2:]
    found = place.call(hasher, ids[:, cut:], past_ids=past)
    np.testing.assert_array_equal(found, model.row_ids(ids)[:, cut:])


def test_needs_no_table_and_no_projection(model, rng, tmp_path):
    tensors = qwen_tensors(model)
    small = {name: t for name, t in tensors.items() if "proj" not in name and "shard" not in name}
    assert any(name.startswith(QWEN_PREFIX) for name in tensors.keys() - small.keys())
    write_checkpoint(tmp_path, qwen_config(model), small)
    ids, _ = model.inputs(rng, (2, 20))
    np.testing.assert_array_equal(fe.Hasher.load(tmp_path)(ids), model.row_ids(ids))


def test_a_layers_hasher_outlives_it(checkpoint, device, model, rng):
    ids, _ = model.inputs(rng, (2, 20))
    hasher = fe.Layer.load(checkpoint, device=device).hasher
    np.testing.assert_array_equal(hasher(ids), model.row_ids(ids))


def test_bad_input(place, hasher):
    with pytest.raises(ValueError, match=r"^input_ids: token 1 is 100"):
        place.call(hasher, [[1, 100]])
        hasher.check()
    with pytest.raises(ValueError, match=r"^out: .*\(1, 2, 4\)"):
        place.call(hasher, [[1, 2]], out=np.zeros((1, 2, 3), np.int64))
    with pytest.raises((TypeError, ValueError), match="slots"):
        hasher([[1]], slots=[0])
