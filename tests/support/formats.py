"""A layer in each table format, with its values from a decoder that is not the library's."""

import dataclasses
import json

import ml_dtypes
import numpy as np

from .checkpoints import QWEN_PREFIX, qwen_config, qwen_model, qwen_tensors, write_safetensors
from .containers import gguf_blocks, unpack, write_gguf

TABLE = QWEN_PREFIX + "ple_embedding.ngram_embedding"
K_QUANTS = ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K")
GGUF_TABLES = (
    *("IQ4_NL", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4", "BF16", "F16", "F32"),
    *("MXFP8", "F8_E4M3", *K_QUANTS),
)
# The types that only a projection may have.
GGUF_DECODED = (
    *("Q8_K", "IQ4_XS", "TQ1_0", "TQ2_0", "Q1_0", "Q2_0"),
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "NVFP4"),
)
_PLAIN = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_E4M3, _E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu


def decode_blocks(codes, scales, group):
    """FP8 or INT8 codes, or pairs of FP4 codes, times their group's scale."""
    if codes.dtype == np.uint8:
        codes = unpack(codes, 4).view(ml_dtypes.float4_e2m1fn)
    wide = scales.astype(np.float32).repeat(group, -1)[:, : codes.shape[1]]
    return codes.astype(np.float32) * wide


def random_matrix(name, shape, rng, spread=1.0):
    """Planes by suffix, tensors that all shards share, and the values.

    `name` is "f32", "f16", "bf16", "fp8", "mxfp8", "mxfp4" or "nvfp4", the last three also after
    "mlx-"; or "affineBITS-GROUP-DTYPE"; or "int8-GROUP-DTYPE".
    """
    rows, width = shape

    def normal(columns, deviation, dtype):
        return (deviation * rng.standard_normal((rows, columns))).astype(dtype)

    if name in _PLAIN:
        codes = normal(width, spread, _PLAIN[name])
        return {"weight": codes}, {}, codes.astype(np.float32)
    if name.startswith("affine"):
        bits, group, dtype = name.removeprefix("affine").split("-")
        bits, group = int(bits), int(group)
        words = rng.integers(0, 2**32, (rows, width * bits // 32), np.uint32)
        scales, biases = (normal(width // group, s, dtype) for s in (spread / 2**bits, spread))
        step, low = (plane.astype(np.float64).repeat(group, -1) for plane in (scales, biases))
        values = (unpack(words, bits) * step + low).astype(np.float32)
        return {"weight": words, "scales": scales, "biases": biases}, {}, values
    if name.startswith("int8"):
        _, group, dtype = name.split("-")
        codes = rng.integers(-128, 128, shape, np.int8)
        scales = (spread / 64 * rng.uniform(0.5, 2, (rows, -(-width // int(group))))).astype(dtype)
        values = decode_blocks(codes, scales, int(group))
        return {"weight": codes, "weight_scale": scales}, {}, values
    factor = np.array([0.03 * spread], np.float32)
    codes = normal(width, 32, _E4M3)
    if name == "fp8":
        return {"weight": codes}, {"weight_scale": factor}, codes.astype(np.float32) * factor
    if name.endswith("fp4"):
        codes = rng.integers(0, 256, (rows, width // 2), np.uint8)
    group = 16 if name.endswith("nvfp4") else 32
    typical = spread / (32 if name.endswith("fp8") else 3) / (factor if name == "nvfp4" else 1)
    scales = typical * rng.uniform(0.5, 2, (rows, -(-width // group)))
    scales = scales.astype(_E4M3 if group == 16 else _E8M0)
    values = decode_blocks(codes, scales, group)
    if name.startswith("mlx"):
        return {"weight": codes.view(np.uint32), "scales": scales.view(np.uint8)}, {}, values
    planes = {"weight": codes, "weight_scale": scales}
    return (
        (planes, {"weight_scale_2": factor}, values * factor)
        if group == 16
        else (planes, {}, values)
    )


def dense_tensors(model):
    return {name: t for name, t in qwen_tensors(model).items() if not name.startswith(TABLE)}


def write_checkpoint(folder, config, *files):
    """Writes the config and each dict of tensors as a file; several files get an index."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    if len(files) == 1:
        write_safetensors(folder / "model.safetensors", files[0])
        return folder
    places = {}
    for number, tensors in enumerate(files, 1):
        name = f"model-{number:05}-of-{len(files):05}.safetensors"
        write_safetensors(folder / name, tensors)
        places |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write_format(folder, name, row_width, **shape):
    """A layer whose table is of `random_matrix`, in three shards, or of a GGUF type.
    Returns its model."""
    model = qwen_model(row_width=row_width, **shape)
    rng = np.random.default_rng(2)
    folder.mkdir(parents=True, exist_ok=True)
    if name in GGUF_TABLES:
        blocks, values = gguf_blocks(name, model.table.shape, rng)
        write_gguf(folder / "model.gguf", model, {"table": (name, blocks)})
        return dataclasses.replace(model, table=values)
    planes, shared, values = random_matrix(name, model.table.shape, rng)
    tensors = {f"{TABLE}.{suffix}": tensor for suffix, tensor in shared.items()}
    for suffix, plane in planes.items():
        for k, part in enumerate(np.array_split(plane, 3)):
            tensors[f"{TABLE}.shard_{k}.{suffix}"] = part
    write_checkpoint(folder, qwen_config(model, shards=3), tensors | dense_tensors(model))
    return dataclasses.replace(model, table=values)


def quantize_onnx_projection(proto, name, bits, zero_points, rng, block=16):
    """Turns the MatMul of the weight `name` into a random MatMulNBits."""
    from onnx import helper, numpy_helper

    weight = next(tensor for tensor in proto.graph.initializer if tensor.name == name)
    inputs, outputs = weight.dims
    blocks = inputs // block
    arrays = {
        name: rng.integers(0, 256, (outputs, blocks, block * bits // 8), np.uint8),
        name + "_scales": rng.uniform(0.2, 0.4, outputs * blocks).astype(np.float32) / 2**bits,
    }
    if zero_points:
        arrays[name + "_zeros"] = rng.integers(0, 256, outputs * -(-blocks * bits // 8), np.uint8)
    proto.graph.initializer.remove(weight)
    proto.graph.initializer.extend(numpy_helper.from_array(a, key) for key, a in arrays.items())
    node = next(node for node in proto.graph.node if name in node.input)
    settings = {"K": inputs, "N": outputs, "bits": bits, "block_size": block}
    operands = [node.input[0], *arrays], list(node.output)
    node.CopyFrom(helper.make_node("MatMulNBits", *operands, domain="com.microsoft", **settings))
