"""Qwen layers as llama.cpp's converter and onnxruntime-genai write them, by `gguf` and `onnx`."""

import json
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

_E4M3, _E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu

# What ggml or unsloth has and `gguf` cannot decode: number, elements and bytes of a block, decoder.
_GGML_ONLY = {
    "Q1_0": (
        41,
        128,
        18,
        lambda b: b[:, :2].view("f2") * (2 * unpack(b[:, 2:], 1).astype("f4") - 1),
    ),
    "Q2_0": (42, 64, 18, lambda b: b[:, :2].view("f2") * (unpack(b[:, 2:], 2).astype("f4") - 1)),
    "Q8_K": (15, 256, 292, lambda b: b[:, :4].view("f4") * b[:, 4:260].view("i1")),
    "F8_E4M3": (43, 1, 1, lambda b: b.view(_E4M3).astype("f4")),
    "MXFP8": (43, 32, 33, lambda b: b[:, 1:].view(_E4M3).astype("f4") * b[:, :1].view(_E8M0)),
}


class GgufType(NamedTuple):
    number: int
    size: int
    block_bytes: int
    decode: Callable  # from (blocks, block_bytes) to (blocks, size)


def gguf_type(name):
    import gguf

    if name in _GGML_ONLY:
        return GgufType(*_GGML_ONLY[name])
    kind = gguf.GGMLQuantizationType[name]
    return GgufType(kind, *gguf.GGML_QUANT_SIZES[kind], lambda b: gguf.dequantize(b, kind))


def unpack(words, bits):
    """The codes of a little-endian bit stream in each row."""
    stream = np.unpackbits(words.view(np.uint8), axis=-1, bitorder="little")
    return (stream.reshape(len(words), -1, bits) << np.arange(bits, dtype=np.uint8)).sum(
        -1, np.uint8
    )


def gguf_blocks(name, shape, rng, spread=1.0):
    """Random blocks of a GGUF type as (rows, bytes), and their values.

    Random bytes reach every bit of a format. Blocks whose scales are out of hand are drawn again.
    """
    _, size, block_bytes, decode = gguf_type(name)
    count = shape[0] * shape[1] // size
    if size == 1:
        dtype = {"F32": "f4", "F16": "f2", "BF16": ml_dtypes.bfloat16, "F8_E4M3": _E4M3}[name]
        blocks = (spread * rng.standard_normal(shape)).astype(dtype).view(np.uint8)
    else:
        blocks = np.empty((0, block_bytes), np.uint8)
        while len(blocks) < min(count, 64):
            drawn = rng.integers(0, 256, (1024, block_bytes), np.uint8)
            if name == "NVFP4":
                drawn[:, :4] &= 0x1F
            with np.errstate(all="ignore"):
                peak = np.abs(decode(drawn)).max(-1)
            blocks = np.concatenate([blocks, drawn[(peak < 8 * spread) & (peak > spread / 64)]])
        blocks = blocks[rng.integers(0, len(blocks), count)]
    return blocks.reshape(shape[0], -1), decode(blocks).reshape(shape)


def add_blocks(writer, name, kind, stored):
    """Rows of bytes as a tensor of the type named `kind`."""
    kind = gguf_type(kind)
    shape = len(stored), stored.shape[1] // kind.block_bytes * kind.size
    # For uint8 the writer would look up the block, which fails for a type that it lacks.
    writer.add_tensor(name, stored.view(np.int8), shape, kind.number)


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(
    path,
    model,
    blocks=None,
    architecture="qwen4exp",
    more=None,
    keys=None,
    *,
    alignment=None,
    **options,
):
    """`blocks` maps "table", "key" or "value" to a type's name and its bytes; the rest is F32.
    `more` has tensors to follow the layer's, and `keys` more integers of the architecture."""
    import gguf

    writer = gguf.GGUFWriter(path, architecture, **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for key, value in {
        "embedding_length": model.width,
        "embedding_length_per_layer_input": model.table.shape[1],
        "hyper_connection.count": model.streams,
        "ple.ngram_size": model.order,
        "ple.heads_per_ngram": model.heads // (model.order - 1),
        "ple.conv_kernel": model.conv.shape[1],
        "ple.eos_token_id": model.eos,
        **(keys or {}),
    }.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_array(f"{architecture}.ple.layers", [1])
    writer.add_layer_norm_rms_eps(model.epsilon)
    writer.add_token_list([str(token) for token in range(model.vocab_size)])
    writer.add_array("test.nested", [[1.5, 2.5], [3.5]])
    kinds = gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64
    for key, values in {
        "layer_multipliers": model.multipliers,
        "head_offsets": model.offsets,
        "head_vocab_sizes": model.sizes,
    }.items():
        writer.add_key_value(f"{architecture}.ple.{key}", values.tolist(), *kinds)
    for part, values in {
        "table": model.table,
        "key": model.key_weight,
        "value": model.value_weight,
        "norm_key": model.key_norm.ravel(),
        "norm_query": model.query_norm.ravel(),
        "norm_conv": model.conv_norm.ravel(),
        "conv1d": model.conv,
    }.items():
        name = "per_layer_token_embd.weight" if part == "table" else f"blk.1.ple_{part}.weight"
        if part in (blocks or {}):
            add_blocks(writer, name, *blocks[part])
        else:
            writer.add_tensor(name, values.astype(np.float32))
    for name, tensor in (more or {}).items():
        writer.add_tensor(name, tensor)
    writer.add_tensor("output_norm.weight", np.ones(model.width, np.float32))
    finish_gguf(writer)
    return path


def onnx_export(model, dtype="float32"):
    """The exported graph in one model, with the export's name for the norm that tells the layer."""
    # It imports flash_engram, which the packaging tests have only in environments of their own.
    from .exported_graph import exported_graph

    proto = exported_graph(model, dtype)
    name = "model.layers.1.ple.key_norm_scale"
    next(tensor for tensor in proto.graph.initializer if tensor.name == "key_norm").name = name
    next(node for node in proto.graph.node if node.op_type == "EngramGate").input[3] = name
    return proto


def write_onnx(folder, proto, vocab_size=None, divided=False):
    """Writes engram.onnx with external data. `divided` moves all but the hash and the table to
    model.onnx, as the export does."""
    import onnx

    def part(nodes):
        used = {name for node in nodes for name in node.input}
        weights = [tensor for tensor in proto.graph.initializer if tensor.name in used]
        return onnx.helper.make_model(onnx.helper.make_graph(nodes, "part", [], [], weights))

    folder.mkdir(parents=True, exist_ok=True)
    nodes = list(proto.graph.node)
    parts = (
        {"engram.onnx": nodes[:3], "model.onnx": nodes[3:]} if divided else {"engram.onnx": nodes}
    )
    for name, held in parts.items():
        external = {"save_as_external_data": True, "location": f"{name}.data", "size_threshold": 0}
        onnx.save(part(held), folder / name, **external)
    if vocab_size:
        config = {"model": {"vocab_size": vocab_size, "decoder": {"filename": "model.onnx"}}}
        (folder / "genai_config.json").write_text(json.dumps(config))
    return folder
