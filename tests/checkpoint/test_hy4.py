"""Hy4-flash's checkpoints. tests/mixer/test_norms_and_offsets.py has what its layer computes."""

from pathlib import Path

import numpy as np
import pytest
from support import assert_accurate
from support.formats import write_checkpoint
from support.hy4 import IMAGE, PAD, hy4_checkpoint, hy4_prefix, write_hy4

import flash_engram as fe


@pytest.mark.parametrize(("position", "layer"), [(0, 1), (1, 11)])
def test_the_rows_that_vllm_names(place, device, tmp_path, position, layer):
    """Of a model without vision. The pad token and ids past the token map are among these."""
    config, tensors, models = hy4_checkpoint()
    del config["vision_config"]
    write_checkpoint(tmp_path, config, tensors)
    peer = np.load(Path(__file__).parents[1] / "data/hy4_vllm.npz")
    hasher = fe.Hasher.load(tmp_path, layer, device)
    found = place.call(hasher, peer["ids"], cu_seqlens=peer["offsets"])
    np.testing.assert_array_equal(found, peer["row_ids"][position])
    for placement in ("auto", "host", "disk"):
        table = fe.Table.load(
            tmp_path, layer=layer, device=device, dtype="float32", placement=placement
        )
        np.testing.assert_array_equal(table.lookup(np.arange(table.rows)), models[layer].table)


def test_a_visual_token_outside_the_vocabulary_is_left_out(tmp_path):
    config, tensors, _ = hy4_checkpoint()
    del config["video_token_id"]
    rows = fe.Hasher.load(write_checkpoint(tmp_path, config, tensors), 1)(np.arange(50)[None])
    assert np.flatnonzero(rows[0, :, 0] < 0).tolist() == [IMAGE, PAD]


@pytest.mark.parametrize("layer", [1, 11])
def test_converted(tmp_path, rng, layer):
    model = write_hy4(tmp_path / "model")[layer]
    fe.convert(tmp_path / "model", tmp_path / "layer.safetensors", layer=layer)
    source = fe.Layer.load(tmp_path / "model", layer, dtype="float32")
    converted = fe.Layer.load(tmp_path / "layer.safetensors", dtype="float32")
    ids, hidden = model.inputs(rng, (2, 30))
    state, moved = source.new_state(2), converted.new_state(2)
    first = source(ids[:, :9], hidden[:, :9], state=state)
    for slot in range(2):
        moved.restore(slot, state.save(slot))
    rest = converted(ids[:, 9:], hidden[:, 9:], state=moved)
    assert_accurate(np.concatenate([first, rest], 1), model, ids, hidden)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"engram_max_ngram_size": 4}, "must be 3 lists of 2 sizes"),
        ({"engram_n_head_per_ngram": 1}, "must be 2 lists of 1 sizes"),
        ({"engram_pad_id": 44}, "has 44 tokens, but .* the pad token 44"),
        ({"engram_layer_head_vocab_sizes": {"2": [[3, 5], [7, 11]]}}, "has 120 rows, but"),
        ({"hc_mult": 3}, r"key_projs\.3\.bias is not one that"),
        ({"hc_mult": 5}, r"key_projs\.4"),
        ({"engram_kernel_size": 4}, "engram_kernel_size.* does not know"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, message):
    config, tensors, _ = hy4_checkpoint()
    config["text_config"] |= change
    with pytest.raises(fe.CheckpointError, match=message):
        fe.Layer.load(write_checkpoint(tmp_path, config, tensors), 1)


def test_every_tensor_is_needed_and_no_other_is_passed_over(tmp_path):
    config, tensors, _ = hy4_checkpoint(streams=2, row_width=2)
    stem = hy4_prefix(2)
    for name in (name for name in tensors if name.startswith(stem)):
        write_checkpoint(tmp_path, config, {k: v for k, v in tensors.items() if k != name})
        with pytest.raises(fe.CheckpointError, match=name.removesuffix(".weight")):
            fe.Layer.load(tmp_path, 1)
    write_checkpoint(tmp_path, config, tensors | {stem + "conv.weight": np.ones(3, np.float32)})
    with pytest.raises(fe.CheckpointError, match=r"conv\.weight is not one that"):
        fe.Layer.load(tmp_path, 1)
