"""What is asked of any checkpoint that opens, and of one that must not."""

import numpy as np
import pytest

import flash_engram as fe

from .accuracy import assert_accurate

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def assert_opens(path, model, device="reference", **options):
    layer = fe.Layer.load(path, device=device, dtype="float32", **options)
    ids, hidden = model.inputs(np.random.default_rng(0), (2, 40))
    np.testing.assert_array_equal(layer.row_ids(ids), model.row_ids(ids))
    np.testing.assert_array_equal(layer.lookup(np.arange(len(model.table))), model.table)
    assert_accurate(layer(ids, hidden), model, ids, hidden)
    return layer


def assert_refused(path, message):
    with pytest.raises(fe.CheckpointError, match=message):
        fe.Layer.load(path, device="reference")
