"""Hy4-flash's hash and tables."""

from pathlib import Path

import numpy as np
import pytest
from support.hy4 import write_hy4

import flash_engram as fe


@pytest.mark.parametrize(("position", "layer"), [(0, 1), (1, 11)])
def test_the_rows_that_vllm_names(place, device, tmp_path, position, layer):
    """vLLM gives the pad token no rows. Ids past the token map are among these."""
    tables = write_hy4(tmp_path)[2]
    peer = np.load(Path(__file__).parents[1] / "data/hy4_vllm.npz")
    hasher = fe.Hasher.load(tmp_path, layer, device)
    found = place.call(hasher, peer["ids"], cu_seqlens=peer["offsets"])
    expected = peer["row_ids"][position]
    np.testing.assert_array_equal(np.where(peer["ids"][:, None] == 41, -1, found), expected)
    for placement in ("auto", "host", "disk"):
        table = fe.Table.load(
            tmp_path, layer=layer, device=device, dtype="float32", placement=placement
        )
        np.testing.assert_array_equal(table.lookup(np.arange(table.rows)), tables[layer])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"engram_max_ngram_size": 4}, "must be 3 lists of 2 sizes"),
        ({"engram_n_head_per_ngram": 1}, "must be 2 lists of 1 sizes"),
        ({"engram_pad_id": 44}, "has 44 tokens, but .* the pad token 44"),
        ({"engram_layer_head_vocab_sizes": {"2": [[3, 5], [7, 11]]}}, "has 120 rows, but"),
    ],
)
def test_refused(tmp_path, change, message):
    write_hy4(tmp_path, **change)
    with pytest.raises(fe.CheckpointError, match=message):
        fe.Hasher.load(tmp_path, 1), fe.Table.load(tmp_path, layer=1)


def test_there_is_no_layer(tmp_path):
    write_hy4(tmp_path)
    with pytest.raises(fe.CheckpointError, match="open as a Hasher and a Table"):
        fe.Layer.load(tmp_path, 1)
