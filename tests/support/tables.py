"""For testing tables: a checkpoint with known stored bytes, a sparse one, and checks of rows."""

import dataclasses
import json

import numpy as np

import flash_engram as fe

from .checkpoints import Hole, primes_from, qwen_config, qwen_model, write_safetensors
from .formats import TABLE, dense_tensors, random_matrix, write_checkpoint

# One, two and three planes. test_formats.py reads every other format from every place.
FORMATS = ("bf16", "fp8", "nvfp4", "affine4")


def write_table_in(name, folder):
    """Writes a layer with three shards. Returns its model, and the stored bytes of each row."""
    model = qwen_model(row_width=160)
    kind = "affine4-32-bfloat16" if name == "affine4" else name
    planes, shared, values = random_matrix(kind, model.table.shape, np.random.default_rng(1))
    tensors = {f"{TABLE}.{suffix}": tensor for suffix, tensor in shared.items()}
    for suffix, plane in planes.items():
        tensors |= {
            f"{TABLE}.shard_{k}.{suffix}": p for k, p in enumerate(np.array_split(plane, 3))
        }
    write_checkpoint(folder, qwen_config(model, shards=3), dense_tensors(model) | tensors)
    stored = np.concatenate([plane.view(np.uint8) for plane in planes.values()], -1)
    return dataclasses.replace(model, table=values), stored


def rows_of(path):
    table = fe.Table.load(path, dtype="float32")
    return table.lookup(np.arange(table.rows))


def assert_rows(found, table, ids):
    wanted = np.where((ids >= 0)[..., None], table[ids], 0).astype(found.dtype)
    np.testing.assert_array_equal(found.astype(np.float32), wanted.astype(np.float32))


class SparseTable:
    """A layer whose rows are zeros until planted; by default Qwen3.8-Flash-Next's 320,001,536."""

    def __init__(self, folder, dtype="float8_e4m3fn", head_size=20_000_000, **shape):
        sizes = primes_from(head_size, 16)
        shard_rows = -(-int(sizes.sum()) // 128)
        small = qwen_model(heads_per_order=8, row_width=160, **shape)
        small = dataclasses.replace(small, sizes=sizes, offsets=np.cumsum(sizes) - sizes)
        tensors = {f"{TABLE}.shard_{k}.weight": Hole((shard_rows, 160), dtype) for k in range(128)}
        if dtype == "float8_e4m3fn":
            tensors[f"{TABLE}.weight_scale"] = np.ones(1, np.float32)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(qwen_config(small, shards=128)))
        self.path = folder / "model.safetensors"
        starts = write_safetensors(self.path, dense_tensors(small) | tensors)
        self.start = starts[f"{TABLE}.shard_0.weight"]  # the other shards follow it
        self._dtype = dtype
        self._planted = {}
        self.model = dataclasses.replace(small, table=self)

    def plant(self, ids):
        with open(self.path, "r+b") as file:
            for row in map(int, np.ravel(ids)):
                values = np.random.default_rng(row).standard_normal(160).astype(self._dtype)
                file.seek(self.start + row * values.nbytes)
                file.write(values.tobytes())
                self._planted[row] = values.astype(np.float32)

    def __getitem__(self, ids):
        zeros = np.zeros(160, np.float32)
        rows = [self._planted.get(int(row), zeros) for row in np.ravel(ids)]
        return np.reshape(rows, (*np.shape(ids), 160))
