"""Checkpoints whose table is random in each storage format, or of the real size and sparse."""

import dataclasses
import json

import ml_dtypes
import numpy as np

from .checkpoints import (
    QWEN_PREFIX,
    Hole,
    primes_from,
    qwen_config,
    qwen_model,
    qwen_tensors,
    write_safetensors,
)

FORMATS = ("f32", "f16", "bf16", "fp8", "nvfp4", "affine4")
_STEM = QWEN_PREFIX + "ple_embedding.ngram_embedding."


def _nibbles(pairs):
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(len(pairs), -1)


def _random_table(name, rows, width, rng):
    """Its planes by suffix, its other tensors, and its values."""

    def random(columns, dtype):
        return rng.standard_normal((rows, columns), np.float32).astype(dtype)

    pairs = rng.integers(0, 256, (rows, width // 2), np.uint8)
    if name == "nvfp4":
        scales = np.abs(random(width // 16, ml_dtypes.float8_e4m3fn))
        codes = _nibbles(pairs).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        values = codes * scales.astype(np.float32).repeat(16, -1) * 0.25
        return {"weight": pairs, "weight_scale": scales}, {"weight_scale_2": 0.25}, values
    if name == "affine4":
        scales, biases = (random(width // 32, ml_dtypes.bfloat16) for _ in range(2))
        wide = [plane.astype(np.float64).repeat(32, -1) for plane in (scales, biases)]
        planes = {"weight": pairs.view(np.uint32), "scales": scales, "biases": biases}
        return planes, {}, (_nibbles(pairs) * wide[0] + wide[1]).astype(np.float32)
    if name == "fp8":
        codes = random(width, ml_dtypes.float8_e4m3fn)
        return {"weight": codes}, {"weight_scale": 0.75}, codes.astype(np.float32) * 0.75
    codes = random(width, {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}[name])
    return {"weight": codes}, {}, codes.astype(np.float32)


def _write(folder, model, shards, table_tensors):
    dense = {name: t for name, t in qwen_tensors(model).items() if not name.startswith(_STEM)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(qwen_config(model, shards=shards)))
    tensors = dense | {_STEM + name: tensor for name, tensor in table_tensors.items()}
    return write_safetensors(folder / "model.safetensors", tensors)


def write_table_in(name, folder):
    """Writes a layer with three shards. Returns its model, and the stored bytes of each row."""
    model = qwen_model(row_width=160)
    rows = len(model.table)
    planes, scalars, values = _random_table(name, rows, 160, np.random.default_rng(1))
    step = -(-rows // 3)
    tensors = {key: np.array([value], np.float32) for key, value in scalars.items()}
    for k in range(3):
        tensors |= {f"shard_{k}.{key}": p[k * step : (k + 1) * step] for key, p in planes.items()}
    _write(folder, model, 3, tensors)
    stored = np.concatenate([plane.view(np.uint8) for plane in planes.values()], -1)
    return dataclasses.replace(model, table=values), stored


class SparseTable:
    """A layer whose rows are zeros until planted; by default Qwen3.8-Flash-Next's 320,001,536."""

    def __init__(self, folder, dtype="float8_e4m3fn", head_size=20_000_000, **shape):
        sizes = primes_from(head_size, 16)
        shard_rows = -(-int(sizes.sum()) // 128)
        small = qwen_model(heads_per_order=8, row_width=160, **shape)
        small = dataclasses.replace(small, sizes=sizes, offsets=np.cumsum(sizes) - sizes)
        tensors = {f"shard_{k}.weight": Hole((shard_rows, 160), dtype) for k in range(128)}
        if dtype == "float8_e4m3fn":
            tensors["weight_scale"] = np.ones(1, np.float32)
        # The shards follow each other in the file.
        self.start = _write(folder, small, 128, tensors)[_STEM + "shard_0.weight"]
        self.path = folder / "model.safetensors"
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
