"""What only WebGPU can get wrong. The other files run on it through the `device` fixture."""

import locale
import os
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from support import (
    Place,
    Texts,
    assert_accurate,
    qwen_model,
    relative_error,
    saved,
    step,
    write_qwen,
)
from support.operator_cases import (
    conv_case,
    extended_case,
    gate_case,
    gather_case,
    hash_case,
    window_case,
)
from support.operators import assert_same
from support.webgpu import callers_device, new_device

import flash_engram as fe

pytestmark = pytest.mark.devices("webgpu")

REFERENCE = Place("reference")
BINDING = 4096


@pytest.fixture(scope="module")
def cramped():
    """A device on which small arrays exceed a binding, and small grids an axis."""
    limits = {
        "max-storage-buffer-binding-size": BINDING,
        "max-compute-workgroups-per-dimension": 40,
    }
    return new_device(limits)


def assert_agrees(case, place, **more):
    """State and ids are exact, and sums within the bound for float32."""
    found, expected = case.run(place, **more), case.run(REFERENCE)
    sums = {"EngramGate": 2, "CausalConvWithState": 1, "VarlenCausalConvWithState": 1}.get(
        case.op, 0
    )
    assert_same(found[sums:], expected[sums:], case)
    for ours, theirs in zip(found[:sums], expected[:sums], strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, err_msg=str(case))


class TestLargerThanABinding:
    @pytest.mark.parametrize("table", ["device", "host"])
    def test_table_weights_tokens_and_state(self, cramped, checkpoint, model, table):
        layer = fe.Layer.load(checkpoint, device=cramped.name, table=table)
        state = layer.new_state(9, max_rollback=2)
        assert layer.table_bytes > 4 * BINDING and 9 * layer.state_bytes(2) > 2 * BINDING
        texts = Texts(Place(cramped.name), layer, model, np.random.default_rng(0))
        a, b = texts.new(100), texts.new(40)
        step(state, [(8, a[:70]), (0, b[:1])], snapshot=([1, -1], [35, 0]))
        state.fork([8, 0], [4, 8])
        state.rollback([4], [2])
        state.reset([0])
        step(
            state,
            [(1, a[35:50]), (4, a[68:]), (8, b[1:]), (0, b)],
            snapshot=([7, -1, -1, -1], [2] * 4),
        )
        step(state, [(7, a[37:45])])
        rows = np.arange(-1, layer.table_rows)
        assert_same([layer.lookup(rows)], [fe.Layer.load(checkpoint).lookup(rows)])
        assert (layer.lookup_stored(rows) == fe.Layer.load(checkpoint).lookup_stored(rows)).all()

    def test_hash(self, cramped):
        case = hash_case(1, packed=True, lengths=[200, 1, 150], order=4, everything=True)
        assert_agrees(case, Place(cramped.name))

    def test_gate(self, cramped):
        assert_agrees(gate_case(0, shape=(2, 30, 3, 20), everything=True), Place(cramped.name))

    @pytest.mark.parametrize(
        ("codes", "shape", "axes"),
        [
            ("float8_e4m3fn", (700, 40), (0, 1)),
            ("int4", (1500, 17), (0, 1)),
            ("uint8", (900, 21), (0, 1)),
            ("float8_e5m2", (3, 500, 17), (1, 1)),
        ],
    )
    def test_gather(self, cramped, codes, shape, axes):
        rows = shape[axes[0]]
        # With as many indices as rows, the whole table goes to the device.
        indices = np.random.default_rng(0).integers(-rows - 9, rows + 9, rows, np.int32)
        attributes = {"gather_axis": axes[0], "quantize_axis": axes[1], "block_size": 32}
        case = gather_case(3, codes, shape=shape, **attributes).but(indices=indices)
        assert_agrees(case, Place(cramped.name))

    @pytest.mark.parametrize("layout", ["first", "last", "packed"])
    def test_convolution_with_its_state_in_place(self, cramped, layout):
        lengths = [7, 1, 90, 2] * 5
        case = conv_case(
            2, layout=layout, lengths=lengths, channels=18, taps=(4, 3), everything=True
        )
        assert_agrees(case, Place(cramped.name))
        name = "initial_state" if layout == "packed" else "past_state"
        expected, state = case.run(REFERENCE), cramped.array(case[name])
        out = [np.empty_like(result) for result in expected]
        out[1] = state
        case.function(**case.arguments | {name: state}, out=tuple(out))
        assert_same([state.numpy()], expected[1:2])

    @pytest.mark.parametrize("make", [window_case, extended_case])
    def test_convolution_with_a_window_or_a_slice(self, cramped, make):
        for seed in range(4):
            case = make(seed, lengths=[6] * 20, channels=16, taps=(4, 2), everything=True)
            assert_agrees(case, Place(cramped.name))

    def test_strided_arrays(self, cramped):
        case = gate_case(0, shape=(1, 60, 3, 20), everything=True)
        backwards = cramped.array(case["key"][:, ::-1].repeat(2, axis=3))[:, ::-1, :, ::2]
        found = case.function(**case.arguments | {"key": backwards})
        assert_same([array.numpy() for array in found], case.run(Place(cramped.name)))

    def test_what_cannot_be_split_is_refused(self, cramped):
        with pytest.raises(ValueError, match=r"8000 bytes are more than the \d+ that webgpu"):
            gate_case(0, shape=(1, 1, 1, 2000)).run(Place(cramped.name))


def test_more_than_65535_groups():
    assert_agrees(gate_case(0, shape=(1, 22_000, 3, 4), everything=True), Place("webgpu"))


def test_empty_arrays_are_never_bound(load):
    layer, place = load(callers_device().name), Place(callers_device().name, resident=True)
    hidden = np.ones((3, 96), np.float32)
    no_sequences = {"cu_seqlens": [0], "slots": [], "state": layer.new_state(1)}
    assert (place.call(layer, [1, 2, 3], hidden, **no_sequences) == hidden).all()
    assert_agrees(conv_case(0, layout="last", lengths=[0, 0], taps=(3, 1), everything=True), place)


def test_arrays_take_numpys_integers_and_types():
    device = callers_device()
    assert device.array([[1, 2], [3, 4]])[np.int64(1), np.int32(0) :].numpy().tolist() == [3, 4]
    assert device.empty((2,), np.float16).numpy().dtype == np.float16
    with pytest.raises(TypeError, match="dtype: int4 is not one of int8, "):
        device.array(np.ones(2, ml_dtypes.int4))


def test_one_buffer_holds_all_of_a_call_at_odd_offsets(tmp_path):
    """Outputs share words with their neighbours, which must stay as they are."""
    device, model = callers_device(), qwen_model(width=7, streams=3, row_width=5)
    layer = fe.Layer.load(write_qwen(tmp_path, model, "bfloat16"), device=device.name)
    ids, hidden = model.inputs(np.random.default_rng(0), (1, 5), "bfloat16")
    mask = np.array([[1, 1, 0, 1, 1]], bool)
    arena = device.array(np.full(1024, 0xA5, np.uint8))

    def part(offset, values):
        arena[offset : offset + values.nbytes] = values.reshape(-1).view(np.uint8)
        return replace(arena, offset=offset, shape=values.shape, dtype=values.dtype.name)

    arrays = part(8, ids), part(54, hidden)
    keywords = {"mask": part(49, mask), "out": part(54 + hidden.nbytes + 2, hidden)}
    expected = arena.numpy()
    out = layer(*arrays, **keywords)
    assert_accurate(out.numpy(), model, ids, hidden, mask=mask)
    expected[out.offset :][: hidden.nbytes] = out.numpy().reshape(-1).view(np.uint8)
    np.testing.assert_array_equal(arena.numpy(), expected)


@pytest.mark.parametrize("features", [(), ("shader-f16",)], ids=["plain", "shader-f16"])
def test_every_float16_is_read_and_rounded_exactly(features):
    from flash_engram import webgpu

    if not webgpu.request_adapter().features.issuperset(features):
        pytest.skip("the adapter has no shader-f16")
    device = new_device(features=features) if features else callers_device()
    scales = np.arange(65536, dtype=np.uint16).view(np.float16)[:, None]
    codes = np.array([1, 0.5, 1.125, -0.001953125, 448, 0, 1.875, -3], ml_dtypes.float8_e4m3fn)
    data = np.tile(codes, (len(scales), 1))
    found = fe.ops.gather_block_quantized(
        data, np.arange(len(scales)), scales, block_size=0, device=device.name
    )
    with np.errstate(all="ignore"):
        expected = (data.astype(np.float32) * scales.astype(np.float32)).astype(np.float16)
    assert_same([found], [expected])


def test_subnormal_infinite_and_nan_products_are_exact():
    """A GPU may flush subnormals, and the shaders cannot spell the other two."""
    bits = np.random.default_rng(0).integers(0, 20 << 23, 300, np.uint32)
    edges = [0, 1, 2, 3, 0x7FFFFF, 0x800000, 0x80000001, 0x7F7FFFFF, 0x7F800000, 0x7FC00000]
    scales = np.concatenate([bits, bits >> 9, np.uint32(edges)]).view(np.float32)[:, None]
    data = np.tile(np.arange(256, dtype=np.uint8), (len(scales), 1)).view(ml_dtypes.float8_e5m2)
    found = fe.ops.gather_block_quantized(
        data, np.arange(len(scales)), scales, block_size=0, device="webgpu"
    )
    with np.errstate(all="ignore"):
        assert_same([found], [data.astype(np.float32) * scales])


def test_affine_rows_are_rounded_once_at_any_magnitude():
    """WGSL's fma() may round twice. The reference's is the C library's."""
    rng, rows = np.random.default_rng(0), 4000
    scales = rng.integers(0, 2**32, (rows, 1), np.uint32)
    # Of either sign, and near enough to the products to cancel them.
    biases = (scales + rng.integers(-12 << 23, 12 << 23, (rows, 1))) % 2**31
    biases = (biases + (rng.integers(0, 2, (rows, 1)) << 31)).astype(np.uint32)
    codes = rng.integers(0, 2**32, (rows, 8), np.uint32)
    arrays = {
        "table": fe.Quantized(codes, scales.view(np.float32), biases.view(np.float32)),
        "multipliers": [1, 3],
        "head_sizes": [rows],
        "vocab_size": 9,
        "eos_id": 0,
        "epsilon": 1e-6,
    }
    for name in ("key_projection", "value_projection"):
        arrays[name] = np.ones((4, 32), np.float32)
    arrays["key_norm"] = arrays["query_norm"] = np.ones((1, 4), np.float32)
    found, expected = (
        fe.Layer.from_arrays(**arrays, device=device, dtype="float32").lookup(np.arange(rows))
        for device in ("webgpu", "reference")
    )
    assert_same([found], [expected])


@pytest.mark.parametrize("tokens", [4, 140])
def test_error_of_the_fp8_projection(tmp_path, tokens):
    """Rounding a weight to three bits of mantissa moves it by 2.7% on average."""
    model = qwen_model(width=40, row_width=20)
    layer = fe.Layer.load(write_qwen(tmp_path, model), device="webgpu", projection="fp8")
    ids, hidden = model.inputs(np.random.default_rng(0), (1, tokens))
    assert 0.015 < relative_error(layer(ids, hidden) - hidden, model.term(ids, hidden)) < 0.05


def test_a_locale_with_a_decimal_comma(tmp_path, monkeypatch):
    definition = 'LC_NUMERIC\ndecimal_point ","\nthousands_sep "."\ngrouping 1\nEND LC_NUMERIC\n'
    # It warns of the categories that are left out, so its status says nothing.
    subprocess.run(
        ["localedef", "-c", tmp_path / "comma"], input=definition, text=True, capture_output=True
    )
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    before = locale.setlocale(locale.LC_NUMERIC)
    try:
        locale.setlocale(locale.LC_NUMERIC, "comma")
    except locale.Error:
        pytest.skip("localedef made no locale: install the locales package")
    try:
        assert locale.format_string("%.1f", 12.5, grouping=True) == "1.2,5"
        case = gate_case(0, shape=(1, 2, 3, 20), everything=True).but(epsilon=0.25)
        assert_agrees(case, Place(new_device().name))  # a new device compiles anew
    finally:
        locale.setlocale(locale.LC_NUMERIC, before)


class TestErrors:
    def test_a_validation_error_changes_nothing(self, load, model):
        import wgpu

        device = callers_device()
        layer = load(device.name)
        state = layer.new_state(1)
        ids, hidden = model.inputs(np.random.default_rng(0), (1, 5))
        before, good = saved(state), device.array(hidden)
        unusable = device.wgpu.create_buffer(size=hidden.nbytes, usage=wgpu.BufferUsage.COPY_DST)
        with pytest.raises(fe.DeviceError, match=f"{device.name} failed.*STORAGE"):
            layer(ids, good, state=state, out=replace(good, buffer=unusable))
        with pytest.raises(ValueError, match=f"from byte 4 on.*buffer of {hidden.nbytes}"):
            layer(ids, replace(good, offset=4), state=state)
        mapped = device.wgpu.create_buffer(
            size=hidden.nbytes, usage=good.buffer.usage, mapped_at_creation=True
        )
        with pytest.raises(ValueError, match="hidden: its buffer is mapped"):
            layer(ids, replace(good, buffer=mapped), state=state)
        assert saved(state) == before
        assert_accurate(layer(ids, good, state=state), model, ids, hidden)

    def test_an_array_of_another_device(self, load, model):
        ids, hidden = model.inputs(np.random.default_rng(0), (1, 5))
        with pytest.raises(ValueError, match=r"hidden: .* on webgpu:\d+, .* runs on webgpu$"):
            load("webgpu")(ids, callers_device().array(hidden))

    def test_a_lost_device(self, checkpoint):
        from wgpu.backends.wgpu_native import lib

        device = new_device()
        layer = fe.Layer.load(checkpoint, device=device.name)
        state = layer.new_state(1)
        layer.lookup([0])
        assert device.name in fe.devices()
        lib.wgpuDeviceDestroy(device.wgpu._internal)
        assert device.name not in fe.devices()
        for call in (
            lambda: layer.lookup([0]),
            lambda: state.save(0),
            lambda: layer.new_state(1),
            layer.check,
            lambda: fe.Layer.load(checkpoint, device=device.name),
        ):
            with pytest.raises(fe.DeviceError, match="lost"):
                call()

    def test_a_state_that_no_buffer_holds(self, load):
        with pytest.raises(MemoryError, match="buffers of at most 268435456 bytes"):
            load(callers_device().name).new_state(1 << 20)

    @pytest.mark.parametrize(
        ("variables", "advice"),
        [
            (("VK_DRIVER_FILES", "VK_ICD_FILENAMES"), "mesa-vulkan-drivers"),
            (("WGPU_LIB_PATH",), "flash-engram[webgpu]"),
        ],
    )
    def test_a_missing_part_is_named(self, checkpoint, tmp_path, variables, advice):
        program = (
            "import flash_engram as fe; print(fe.devices());"
            f"fe.Layer.load({str(checkpoint)!r}, device='webgpu')"
        )
        missing = dict.fromkeys(variables, str(tmp_path / "missing"))
        done = subprocess.run(
            [sys.executable, "-c", program],
            env=os.environ | missing,
            capture_output=True,
            text=True,
        )
        assert "cpu" in done.stdout and "webgpu" not in done.stdout
        assert "DeviceError" in done.stderr and advice in done.stderr


@pytest.mark.foreign
def test_opening_a_device_leaves_the_drivers_llvm_private():
    script = """if True:
        import ctypes
        import flash_engram as fe
        from flash_engram import webgpu

        assert "webgpu" in fe.devices()
        webgpu.Device()
        assert not hasattr(ctypes.CDLL(None), "LLVMContextCreate")
    """
    subprocess.run([sys.executable, "-c", script], check=True)
