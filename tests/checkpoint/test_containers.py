"""GGUF and ONNX, written by `gguf` and `onnx`."""

import dataclasses
import os
import struct

import ml_dtypes
import numpy as np
import pytest
from support import qwen_model, relative_error
from support.containers import gguf_blocks, gguf_type, onnx_export, write_gguf, write_onnx
from support.exported_graph import new_sequences
from support.formats import decode_blocks, quantize_onnx_projection
from support.opening import LFS_POINTER, assert_opens, assert_refused

import flash_engram as fe


@pytest.fixture
def split(tmp_path, model):
    """Three parts. The first has only keys, and the last has nothing of the layer."""
    write_gguf(tmp_path / "m.gguf", model, split_max_tensors=7, small_first_shard=True)
    return sorted(tmp_path.iterdir())


def test_whole_gguf(tmp_path, model):
    path = write_gguf(tmp_path / "m.gguf", model)
    (tmp_path / "mmproj-F16.gguf").write_bytes(b"the vision tower")
    assert assert_opens(tmp_path, model).vocab_size == model.vocab_size
    assert fe.inspect(path)["container"] == "gguf"
    assert_opens(path.rename(tmp_path / "sha256-1f2e"), model)


def test_split_gguf_by_any_part(split, model):
    assert len(split) == 3
    for path in (split[0].parent, *split):
        assert_opens(path, model)
    split[2].unlink()
    assert_opens(split[0], model)


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 100), "cut short"),
        (lambda path: path.write_bytes(LFS_POINTER), "Git LFS pointer"),
    ],
)
def test_a_damaged_part_is_named(split, number, damage, message):
    damage(split[number])
    assert_refused(split[2], f"{split[number].name}: .*{message}")


def test_gguf_that_cannot_be_chosen(split, tmp_path, model):
    assert_refused(split[0].rename(tmp_path / "renamed.gguf"), "must end in -00001-of-00003.gguf")
    write_gguf(tmp_path / "other.gguf", model)
    assert_refused(tmp_path, "3 models; give the path of one of them: m-00001.*, other.gguf")


def test_gemmas_table_is_no_engram_table(tmp_path, model):
    path = write_gguf(tmp_path / "m.gguf", model, architecture="gemma3n")
    assert_refused(path, r"\(gemma3n\) has no Engram layer")


@pytest.mark.parametrize(
    ("part", "name"), [("table", "IQ4_XS"), ("table", "IQ2_S"), ("key", "Q8_1"), ("key", "I16")]
)
def test_an_unsupported_gguf_type_is_named(tmp_path, part, name):
    model = qwen_model(row_width=256, head_size=3, width=2)
    rows, width = (model.table if part == "table" else model.key_weight).shape
    kind = gguf_type(name)
    blocks = {part: (name, np.zeros((rows, width // kind.size * kind.block_bytes), np.uint8))}
    assert_refused(write_gguf(tmp_path / "m.gguf", model, blocks), f"has the type {name}")


def test_the_factor_of_nvfp4_in_the_next_part(tmp_path, model, rng):
    blocks, values = gguf_blocks("NVFP4", model.key_weight.shape, rng)
    more = {"blk.1.ple_key.scale": np.float32([0.125])}
    write_gguf(
        tmp_path / "m.gguf", model, {"key": ("NVFP4", blocks)}, more=more, split_max_tensors=7
    )
    assert_opens(tmp_path, dataclasses.replace(model, key_weight=values / 8))
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    assert_refused(tmp_path, "ple_key.scale is missing; .*m-00002-of-00002.gguf")


def header(tensors, keys, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


NAME = struct.pack("<Q", 1) + b"k"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (header(0, 0, version=3 << 24), "little-endian"),
        (header(2**40, 0), "tensors are more than the limit of 1000000"),
        (header(0, 2**40), "keys are more than the limit"),
        (header(0, 1) + struct.pack("<Q", 2**64 - 1), "the file ends at"),
        (header(0, 1) + NAME + struct.pack("<IIQ", 9, 4, 2**62), "list items are more"),
        (header(0, 1) + NAME + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 99, "nested"),
        (header(0, 1) + NAME + struct.pack("<I", 77), "value type 77"),
        (header(1, 0) + NAME + struct.pack("<I", 2**31), "axes, more than the limit"),
        (header(1, 0) + NAME + struct.pack("<IQIQ", 1, 4, 0, 2**64 - 8), "bytes before a tensor"),
    ],
    ids=range(9),
)
def test_gguf_past_the_limits(tmp_path, data, message):
    (tmp_path / "m.gguf").write_bytes(data)
    assert_refused(tmp_path, message)


@pytest.fixture
def onnx():
    return pytest.importorskip("onnx")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_onnx_with_external_data(onnx, tmp_path, model, dtype):
    folder = write_onnx(tmp_path, onnx_export(model, dtype), model.vocab_size)
    layer = fe.Layer.load(folder / "engram.onnx")
    assert (layer.dtype, layer.layer, layer.vocab_size) == (dtype, 1, model.vocab_size)
    ids, hidden = model.inputs(np.random.default_rng(0), (2, 9), dtype)
    np.testing.assert_array_equal(layer.row_ids(ids), model.row_ids(ids))
    if dtype == "float32":  # the narrower types round 1 + w
        assert_opens(folder, model)
    else:
        assert relative_error(layer(ids, hidden), hidden + model.term(ids, hidden)) < 2**-6


def test_onnx_divided_between_table_and_decoder(onnx, device, tmp_path, model):
    folder = write_onnx(tmp_path, onnx_export(model), divided=True)
    for path in (folder, folder / "engram.onnx", folder / "model.onnx"):
        assert_opens(path, model, device)
    (folder / "model.onnx").rename(folder / "away")
    assert_refused(folder, "only the layer's table")
    (folder / "away").rename(folder / "model.onnx")
    (folder / "engram.onnx.data").unlink()
    assert_refused(folder, "engram.onnx.data: .* missing")


def test_another_graph_in_the_folder_may_be_unreadable(onnx, tmp_path, model):
    folder = write_onnx(tmp_path, onnx_export(model), divided=True)
    (folder / "vision.onnx").write_bytes(LFS_POINTER)
    for path in (folder, folder / "engram.onnx"):
        assert_opens(path, model)
    (folder / "model.onnx").write_bytes(LFS_POINTER)
    assert_refused(folder, "model.onnx: .*Git LFS pointer")


def test_an_onnx_attribute_is_its_last_name_and_value(onnx, tmp_path, model):
    """As protobuf defines it, for fields in any order."""
    path = write_onnx(tmp_path, onnx_export(model)) / "engram.onnx"
    name, value, data = b"\n\x08dilation", b"\x18\x03", path.read_bytes()
    assert name + value in data
    path.write_bytes(data.replace(name + value, value + name))
    assert_opens(path, model)


def test_onnx_with_typed_fields_in_one_file(onnx, tmp_path, model):
    proto = onnx_export(model)
    for tensor in proto.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor)
        tensor.CopyFrom(
            onnx.helper.make_tensor(tensor.name, tensor.data_type, values.shape, values)
        )
    onnx.save(proto, tmp_path / "m.onnx")
    assert_opens(tmp_path, model)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn])
def test_onnx_table_with_block_scales(onnx, device, tmp_path, rng, dtype):
    model = qwen_model(row_width=48)
    codes = model.table.astype(dtype)
    scales = rng.uniform(0.5, 2, (len(codes), 2)).astype(np.float16)
    proto = onnx_export(model)
    for tensor in proto.graph.initializer:
        if (array := {"table": codes, "table_scale": scales}.get(tensor.name)) is not None:
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    proto.graph.node[1].attribute[0].i = 32  # block_size
    model = dataclasses.replace(model, table=decode_blocks(codes, scales, 32))
    assert_opens(write_onnx(tmp_path, proto), model, device)
    fe.convert(tmp_path, tmp_path / "layer")
    assert_opens(tmp_path / "layer", model)


@pytest.mark.parametrize(("bits", "zero_points"), [(4, False), (4, True), (8, True)])
def test_onnx_with_matmul_nbits(onnx, tmp_path, rng, bits, zero_points):
    onnxruntime = pytest.importorskip("onnxruntime", "1.31")
    model = qwen_model(row_width=20)  # five blocks, so that a row's zero points end mid-byte
    proto = onnx_export(model)
    for name in ("key_weight", "value_weight"):
        quantize_onnx_projection(proto, name, bits, zero_points, rng)
    ids, hidden = model.inputs(rng, (2, 9))
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    expected = session.run(None, new_sequences(model, ids, hidden))[0].reshape(hidden.shape)
    found = fe.Layer.load(write_onnx(tmp_path, proto))(ids, hidden)
    assert relative_error(found - hidden, expected - hidden) <= 1e-4


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../engram.onnx.data", "outside the checkpoint's folder"),
        ("location", "/etc/passwd", "outside the checkpoint's folder"),
        ("offset", str(2**63 - 1), "the file ends at"),
        ("offset", "-8", "the file ends at"),
        ("offset", "1e3", "must be a number"),
        ("length", "16", "has 16 bytes"),
    ],
)
def test_onnx_external_data_that_lies(onnx, tmp_path, model, key, value, message):
    path = write_onnx(tmp_path, onnx_export(model)) / "engram.onnx"
    proto = onnx.load(path, load_external_data=False)
    table = next(tensor for tensor in proto.graph.initializer if tensor.name == "table")
    next(entry for entry in table.external_data if entry.key == key).value = value
    path.write_bytes(proto.SerializeToString())
    assert_refused(path, message)


def test_onnx_cut_short_or_without_the_layer(onnx, tmp_path, model):
    path = write_onnx(tmp_path, onnx_export(model)) / "engram.onnx"
    os.truncate(path, 500)
    assert_refused(path, "engram.onnx: .*cut short")
    relu = onnx.helper.make_graph([onnx.helper.make_node("Relu", ["x"], ["y"])], "relu", [], [])
    onnx.save(onnx.helper.make_model(relu), path)
    assert_refused(tmp_path, "has no Engram layer")
