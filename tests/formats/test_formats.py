"""Every storage format on every device, against decoders that are not the library's."""

import dataclasses
import functools

import numpy as np
import pytest
from support import DTYPES, QWEN_PREFIX, assert_accurate, qwen_config, qwen_model, qwen_tensors
from support.containers import gguf_blocks, gguf_type, write_gguf
from support.deepseek import fp8_blocks
from support.formats import (
    GGUF_DECODED,
    GGUF_TABLES,
    K_QUANTS,
    TABLE,
    dense_tensors,
    random_matrix,
    write_checkpoint,
    write_format,
)
from support.opening import assert_opens, assert_refused

import flash_engram as fe

# The format's name in the tests, the row width, and its name in the library.
TABLES = [
    *((name, 160, name) for name in ("f32", "f16", "bf16", "fp8", "mxfp8", "nvfp4", "mxfp4")),
    *((name, 42, name) for name in ("bf16", "fp8", "mxfp8", "nvfp4", "mxfp4")),  # a short group
    *((f"mlx-{name}", 64, name) for name in ("mxfp8", "nvfp4", "mxfp4")),
    *((f"affine{bits}-32-bfloat16", 160, f"affine{bits}") for bits in (1, 2, 3, 4, 5, 6, 8)),
    *((f"affine{bits}-64-float16", 192, f"affine{bits}") for bits in (2, 3, 4, 5, 6, 8)),
    *((f"affine{bits}-128-float32", 256, f"affine{bits}") for bits in (2, 3, 4, 5, 6, 8)),
    ("int8-160-float32", 160, "int8"),
    ("int8-42-bfloat16", 42, "int8"),
    ("int8-32-float8_e8m0fnu", 256, "int8"),
    *((name, 160, name.lower()) for name in GGUF_TABLES if name not in (*K_QUANTS, "F8_E4M3")),
    *((name, 256, name.lower()) for name in ("MXFP8", *K_QUANTS)),
    ("Q6_K", 512, "q6_k"),
    ("F8_E4M3", 160, "fp8"),
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    @functools.cache
    def write(name, width):
        folder = tmp_path_factory.mktemp("format")
        return folder, write_format(folder, name, width, head_size=23)

    return write


def assert_runs(layer, model, rng):
    ids, hidden = model.inputs(rng, (2, 19), layer.dtype)
    assert_accurate(layer(ids, hidden), model, ids, hidden)


@pytest.mark.parametrize(("name", "width", "known_as"), TABLES)
def test_table(device, written, rng, name, width, known_as):
    folder, model = written(name, width)
    # Each format meets float32, where nothing is rounded, and one of the 16-bit types.
    for dtype in ("float32", DTYPES[1 + TABLES.index((name, width, known_as)) % 2]):
        layer = fe.Layer.load(folder, device=device, dtype=dtype)
        assert layer.table_format == known_as
        ids = rng.permutation(len(model.table))
        np.testing.assert_array_equal(layer.lookup(ids), model.table[ids].astype(dtype))
        assert_runs(layer, model, rng)
    for table in ("host", "disk"):
        layer = fe.Layer.load(folder, device=device, dtype="float32", table=table)
        np.testing.assert_array_equal(layer.lookup(ids), model.table[ids])


@pytest.mark.parametrize("name", GGUF_TABLES + GGUF_DECODED)
def test_gguf_projection(tmp_path, rng, name):
    model = qwen_model(row_width=128, width=8, head_size=5)
    key, key_values = gguf_blocks(name, model.key_weight.shape, rng, 0.05)
    value, value_values = gguf_blocks(name, model.value_weight.shape, rng, 0.05)
    write_gguf(tmp_path / "model.gguf", model, {"key": (name, key), "value": (name, value)})
    model = dataclasses.replace(model, key_weight=key_values, value_weight=value_values)
    assert_runs(fe.Layer.load(tmp_path, dtype="float32"), model, rng)


@pytest.mark.parametrize("name", GGUF_DECODED)
def test_gguf_blocks_decode_to_the_same_bits(tmp_path, rng, name):
    """Any bytes, and enough for every entry of a codebook. A converted file shows the values."""
    from safetensors.numpy import load_file

    model = qwen_model(row_width=128, width=128, head_size=2)
    kind = gguf_type(name)
    blocks = rng.integers(0, 256, (model.key_weight.size // kind.size, kind.block_bytes), np.uint8)
    key = blocks.reshape(len(model.key_weight), -1)
    fe.convert(write_gguf(tmp_path / "m.gguf", model, {"key": (name, key)}), tmp_path / "layer")
    found = load_file(tmp_path / "layer")["projection.0.codes"]
    with np.errstate(all="ignore"):
        expected = kind.decode(blocks).reshape(found.shape)
    np.testing.assert_array_equal(found, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", ["MXFP8", *K_QUANTS])
def test_gguf_tables_of_any_bytes(device, tmp_path, rng, name):
    """Scales of every size, and subnormal ones. WGSL promises nothing for what is not finite."""
    model = qwen_model(row_width=256, width=2, head_size=127)
    kind = gguf_type(name)
    blocks = rng.integers(0, 256, (model.table.size // kind.size, kind.block_bytes), np.uint8)
    stored = {"table": (name, blocks.reshape(len(model.table), -1))}
    table = fe.Table.load(write_gguf(tmp_path / "m.gguf", model, stored), device=device)
    found = table.lookup(np.arange(table.rows))
    with np.errstate(all="ignore"):
        expected = kind.decode(blocks).reshape(found.shape)
    compared = np.isfinite(expected) | (device != "webgpu")
    np.testing.assert_array_equal(found[compared], expected[compared])


@pytest.mark.parametrize("name", ["MXFP8", "F8_E4M3"])
@pytest.mark.parametrize("last", [False, True])
def test_type_43_is_told_by_its_bytes(tmp_path, rng, name, last):
    model = qwen_model(row_width=32)
    blocks, values = gguf_blocks(name, model.table.shape, rng)
    parts = {"split_max_tensors": 1} if last else {}
    write_gguf(tmp_path / "m.gguf", model, {"table": (name, blocks)}, **parts)
    assert_opens(tmp_path, dataclasses.replace(model, table=values))
    if last:
        first = min(tmp_path.iterdir())
        first.write_bytes(first.read_bytes()[:-40])
        assert_refused(tmp_path, f"F8_E4M3 if it takes {values.size} bytes .* cut short")


def test_type_43_that_fits_both_meanings(tmp_path, rng):
    """Five rows of 32 are 160 or 165 bytes, and padding to 256 hides which."""
    model = qwen_model(row_width=32, order=2, heads_per_order=1, head_size=5)
    blocks = {"table": ("MXFP8", gguf_blocks("MXFP8", (5, 32), rng)[0])}
    assert_refused(write_gguf(tmp_path / "m.gguf", model, blocks, alignment=256), "both fit")


def test_the_factor_of_an_fp8_table_in_gguf(tmp_path, model, rng):
    blocks, values = gguf_blocks("F8_E4M3", model.table.shape, rng)
    more = {"per_layer_token_embd.scale": np.float32([0.125])}
    stored = {"table": ("F8_E4M3", blocks)}
    write_gguf(tmp_path / "m.gguf", model, stored, more=more, split_max_tensors=7)
    assert_opens(tmp_path, dataclasses.replace(model, table=values / 8))
    (tmp_path / "m-00002-of-00002.gguf").unlink()
    assert_refused(tmp_path, "token_embd.scale is missing; .*m-00002-of-00002.gguf")


def test_int8_with_a_vector_of_scales_and_without_any(tmp_path, model, rng):
    planes, _, values = random_matrix("int8-16-float16", model.table.shape, rng)
    tensors = dense_tensors(model) | {f"{TABLE}.weight": planes["weight"]}
    assert_refused(write_checkpoint(tmp_path, qwen_config(model), tensors), "scales are missing")
    tensors[f"{TABLE}.weight_scale"] = planes["weight_scale"].ravel()
    write_checkpoint(tmp_path, qwen_config(model), tensors)
    assert_opens(tmp_path, dataclasses.replace(model, table=values))
    fe.convert(tmp_path, tmp_path / "layer")
    assert_opens(tmp_path / "layer", dataclasses.replace(model, table=values))
    tensors[f"{TABLE}.weight_zero_point"] = np.ones(len(values), np.int8)
    assert_refused(write_checkpoint(tmp_path, qwen_config(model), tensors), "weight_zero_point")


def test_pairs_of_fp4_in_int8_are_not_taken_for_integers(tmp_path):
    tensors = {"w1.weight": np.ones((4, 32), np.int8), "w1.scale": np.ones((4, 2), np.uint8)}
    with pytest.raises(fe.CheckpointError, match=r"w1\.weight .* may be pairs of FP4"):
        fe.Table.load(write_checkpoint(tmp_path, {}, tensors), "w1")


def test_every_type_that_gguf_decodes_is_listed():
    from gguf import GGMLQuantizationType, quants

    known = {kind.name for kind in GGMLQuantizationType if hasattr(quants, kind.name)}
    assert {"Q4_0", "IQ1_M"} <= known <= {*GGUF_TABLES, *GGUF_DECODED}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("fp8", "nvfp4"),
        ("affine4-64-bfloat16", "bf16"),
        ("mlx-mxfp4", "mxfp8"),
        ("int8-64-float32", "int8-32-float16"),
    ],
)
def test_projections_of_two_formats(device, tmp_path, rng, key, value):
    model = qwen_model()
    tensors, values = qwen_tensors(model), {}
    for part, name in {"key": key, "value": value}.items():
        shape = getattr(model, f"{part}_weight").shape
        planes, shared, values[f"{part}_weight"] = random_matrix(name, shape, rng, 0.1)
        tensors |= {f"{QWEN_PREFIX}{part}_proj.{k}": v for k, v in (planes | shared).items()}
    write_checkpoint(tmp_path, qwen_config(model), tensors)
    layer = fe.Layer.load(tmp_path, device=device, dtype="float32")
    assert_runs(layer, dataclasses.replace(model, **values), rng)


@pytest.mark.parametrize("block", [128, 96, 80])
def test_fp8_projection_whose_last_blocks_are_short(device, tmp_path, rng, block):
    """Two scales for 160 columns fit all of these, so the config must tell."""
    model = qwen_model(width=40, row_width=40)
    codes, scales, values = fp8_blocks((160, 160), (block, block), rng, -9)
    factors = np.float32([[1, 8], [2, 4]]) / 3
    values = values * factors.repeat(block, 0).repeat(block, 1)[:160, :160]
    stem = QWEN_PREFIX + "key_proj.weight"
    tensors = qwen_tensors(model) | {stem: codes, stem + "_scale_inv": scales * factors}
    config = qwen_config(model)
    assert_refused(write_checkpoint(tmp_path, config, tensors), "evenly and with a short last")
    config["quantization_config"] = {"weight_block_size": [block, block]}
    layer = fe.Layer.load(write_checkpoint(tmp_path, config, tensors), device=device)
    assert_runs(layer, dataclasses.replace(model, key_weight=values), rng)


def test_nvfp4_with_the_inverse_scale_of_compressed_tensors(tmp_path, model, rng):
    planes, shared, values = random_matrix("nvfp4", model.table.shape, rng)
    tensors = {
        f"{TABLE}.weight_packed": planes["weight"],
        f"{TABLE}.weight_scale": planes["weight_scale"],
        f"{TABLE}.weight_global_scale": 1 / shared["weight_scale_2"],
    }
    write_checkpoint(tmp_path, qwen_config(model), dense_tensors(model) | tensors)
    found = fe.Layer.load(tmp_path).lookup(np.arange(len(values)))
    np.testing.assert_allclose(found, values, rtol=2**-22)


@pytest.mark.parametrize(
    ("mode", "bits", "group"),
    [("affine", bits, group) for bits in (2, 3, 4, 5, 6, 8) for group in (32, 64, 128)]
    + [("mxfp4", 4, 32), ("nvfp4", 4, 16), ("mxfp8", 8, 32)],
)
@pytest.mark.foreign
def test_what_mlx_itself_writes(tmp_path, mode, bits, group):
    mx = pytest.importorskip("mlx.core")
    model = qwen_model(row_width=128, head_size=5)
    how = {"group_size": group, "bits": bits, "mode": mode}
    planes = mx.quantize(mx.array(model.table), **how)
    tensors = {name: mx.array(tensor) for name, tensor in dense_tensors(model).items()}
    names = [f"{TABLE}.shards.0.{suffix}" for suffix in ("weight", "scales", "biases")]
    write_checkpoint(tmp_path, qwen_config(model), {})
    mx.save_safetensors(
        tmp_path / "model.safetensors", tensors | dict(zip(names, planes, strict=False))
    )
    expected = np.array(mx.dequantize(*planes, **how, dtype=mx.float32))
    # MLX may round the product before it adds the bias.
    step = np.spacing(2 * np.abs(expected).max()) if mode == "affine" else 0
    found = fe.Layer.load(tmp_path).lookup(np.arange(len(expected)))
    np.testing.assert_allclose(found, expected, rtol=0, atol=step)
