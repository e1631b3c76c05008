"""GatherBlockQuantized and fe.Packed."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from support import DTYPES, to_numpy
from support.operator_cases import CODES, FLOAT_CODES, gather_case
from support.operators import Case, assert_same, oracle

import flash_engram as fe

pytestmark = pytest.mark.filterwarnings("ignore:(overflow|invalid value) encountered")


def unpack(array, bits):
    if array.dtype != np.uint8:
        return array.astype(np.float32)
    codes = array[..., None] >> np.arange(0, 8, bits) & (1 << bits) - 1
    return codes.reshape(*array.shape[:-1], -1).astype(np.float32)


def by_numpy(case):
    """Dequantizes the whole table with ml_dtypes, and then gathers."""
    bits, scales, axis = case["bits"], case["scales"], case["quantize_axis"]
    codes = unpack(case["data"], bits)
    zeros = np.full(scales.shape, 1 << bits - 1 if case["data"].dtype == np.uint8 else 0, "f4")
    if case["zero_points"] is not None:
        zeros = unpack(case["zero_points"], bits)[..., : scales.shape[-1]]
    blocks = np.arange(codes.shape[axis]) // (case["block_size"] or 2**40)
    zeros, factors = (x.take(blocks, axis, mode="clip") for x in (zeros, scales.astype("f4")))
    table = ((codes - zeros) * factors).astype(scales.dtype)
    axis, indices = case["gather_axis"], case["indices"]
    rows = table.shape[axis]
    table = np.concatenate([table, np.zeros_like(table.take([0], axis))], axis)
    inside = (indices >= -rows) & (indices < rows)
    return (np.asarray(table.take(np.where(inside, indices % rows, rows), axis)),)


def assert_right(case, place):
    assert_same(case.run(place), by_numpy(case), case)


def every_row(case):
    rows = case["data"].shape[case["gather_axis"]]
    return case.but(indices=np.arange(rows)[::-1].copy())


@pytest.mark.parametrize("codes", CODES)
def test_random_cases_agree_with_onnxruntime(place, codes):
    for seed in range(30):
        case = gather_case([seed, CODES.index(codes)], codes, DTYPES[seed % 3])
        if case["scales"].dtype == "bfloat16":  # which ONNX Runtime's CPU kernel lacks
            expected = (oracle(case.cast("float32"), place)[0].astype("bfloat16"),)
        else:
            expected = oracle(case, place)
        assert_same(case.run(place), expected, f"seed {seed}: {case}")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("codes", FLOAT_CODES)
def test_every_code_decodes_exactly(place, codes, dtype):
    every = np.arange(16 if codes.startswith("float4") else 256, dtype=np.uint8).view(codes)
    # One scale for all takes the path for whole rows, and one for each column the general one.
    for scale, axis in itertools.product([1, -0.3, 2**-12, 300], [1, 0]):
        case = gather_case(0, codes, dtype, shape=(2, every.size), block_size=0).but(
            data=np.stack([every, every[::-1]]),
            scales=np.full((1, 1 if axis else every.size), scale, dtype),
            gather_axis=0,
            quantize_axis=axis,
        )
        assert_right(every_row(case), place)


def rows_case(codes, shape, dtype="float32", **more):
    attributes = {"gather_axis": 0, "quantize_axis": -1, "block_size": 16, "broadcast": []} | more
    return every_row(gather_case(len(codes), codes, dtype, shape=shape, **attributes))


@pytest.mark.parametrize("codes", ["float4_e2m1fn", "int4", "uint4"])
def test_odd_rows_of_four_bits_start_mid_byte(place, codes):
    for width, dtype in zip((1, 3, 15, 17, 33, 129), DTYPES * 2, strict=True):
        case = rows_case(codes, (5, width), dtype)
        assert_right(case, place)
        assert_right(case.but(indices=np.array([3, 9, 1])), place)


@pytest.mark.parametrize("codes", CODES)
def test_a_short_last_block_over_several_rows(place, codes):
    for shape in [(4, 17), (4, 40), (3, 2, 47), (3, 2, 48)]:
        assert_right(rows_case(codes, shape), place)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_uint8_zero_points_are_packed_anew_in_every_row(place, bits):
    for shape in [(5, 6 * bits), (3, 2, 6 * bits), (3, 2, 8 * bits)]:
        case = rows_case("uint8", shape, bits=bits)
        zeros = (*shape[:-1], -(-case["scales"].shape[-1] * bits // 8))
        zeros = np.random.default_rng(bits).integers(256, size=zeros, dtype=np.uint8)
        assert_right(case.but(zero_points=zeros), place)
        assert_right(case.but(zero_points=None), place)


@pytest.mark.parametrize("broadcast", [[1], [0], [0, 1], [2], [1, 2], [0, 2], [0, 1, 2]])
def test_scales_broadcast_on_any_axis(place, broadcast):
    for width in (32, 37):
        case = rows_case("float8_e4m3fn", (4, 3, 2, width), broadcast=broadcast)
        assert_right(case, place)
        assert_right(every_row(case.but(gather_axis=1)), place)


def test_scales_of_all_ones_are_one_for_the_tensor(place):
    assert_right(rows_case("float8_e5m2", (4, 3, 70), broadcast=[0, 1, 2]), place)


@pytest.mark.parametrize("codes", ["float8_e4m3fn", "int4"])
def test_every_pair_of_axes(place, codes):
    for gather, quantize in itertools.product(range(-3, 0), range(3)):
        case = rows_case(codes, (17, 19, 18), gather_axis=gather, quantize_axis=quantize)
        assert_right(case.but(indices=np.array([[16, 0], [-2, 40]])), place)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_uint8_quantized_along_another_axis(place, bits):
    for axis in (0, 1):
        assert_right(rows_case("uint8", (18, 20, 3), bits=bits, quantize_axis=axis), place)


@pytest.mark.parametrize("codes", ["float8_e5m2fnuz", "float4_e2m1fn", "uint4"])
def test_ranks_one_and_eight(place, codes):
    assert_right(rows_case(codes, (37,)), place)
    broadcast = [] if codes == "uint4" else [1, 6]
    for gather, quantize in [(0, 3), (5, 3), (3, 3), (7, 3), (0, 7)]:
        axes = {"gather_axis": gather, "quantize_axis": quantize, "broadcast": broadcast}
        assert_right(rows_case(codes, (2, 3, 1, 18, 2, 3, 2, 3), **axes), place)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("codes", "width", "block_size", "broadcast"),
    [
        ("float8_e4m3fn", 160, 0, [0]),
        ("float8_e4m3fn", 256, 32, []),
        ("float4_e2m1fn", 160, 16, []),
        ("int4", 2048, 128, []),
    ],
)
def test_many_rows_of_real_tables(place, dtype, codes, width, block_size, broadcast):
    case = rows_case(codes, (50, width), dtype, block_size=block_size, broadcast=broadcast)
    indices = np.random.default_rng(0).integers(-52, 52, (200_000 // width // 16, 16))
    assert_right(case.but(indices=indices), place)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_negative_and_out_of_range_indices(place, dtype):
    limits = np.iinfo(dtype)
    outside = [4, -5, limits.max, limits.min, *([2**32, 2**32 + 1, -(2**32)] * (dtype == "int64"))]
    data = np.arange(1, 5).repeat(16).reshape(4, 16).astype(ml_dtypes.float8_e4m3fn)
    arguments = {"data": data, "scales": np.float32([[np.inf], [2], [2], [2]]), "block_size": 0}
    case = Case("GatherBlockQuantized", arguments)
    (rows,) = case.but(indices=np.array([-1, -3, 2, *outside], dtype)).run(place)
    assert (rows == np.array([8, 4, 6, *[0] * len(outside)])[:, None]).all()
    case.but(indices=np.array([-4, 3], dtype)).run(place, out_of_range="error")
    for index in outside:
        out = place.put(np.ones((2, 16), np.float32))
        with pytest.raises(ValueError, match=f"indices: entry 1 is {index}, .* from -4 to 3"):
            case.but(indices=np.array([1, index], dtype)).run(place, out_of_range="error", out=out)
        assert (to_numpy(out) == 1).all()


def test_empty_tensors(place):
    case = rows_case("float8_e4m3fn", (4, 16))
    assert case.but(indices=np.zeros((2, 0), np.int64)).run(place)[0].shape == (2, 0, 16)
    narrow = case.but(data=case["data"][:, :0], scales=case["scales"][:, :0])
    assert narrow.run(place)[0].shape == (4, 0)
    no_rows = case.but(data=case["data"][:0], scales=case["scales"][:0])
    assert not no_rows.run(place, out=np.ones((4, 16), np.float32))[0].any()


@pytest.mark.parametrize("step", [1, 2])
def test_a_host_table_larger_than_the_device_is_not_copied(device, tmp_path, step):
    rows, places = 2**30, [0, 13_421_772, 26_843_545, 2**30 - 1]  # 160 GiB, nearly all a hole
    table = np.memmap(tmp_path / "table", np.uint8, "w+", shape=(rows, 160))
    planted = np.random.default_rng(0).integers(0x7F, size=(4, 160), dtype=np.uint8)
    table[places] = planted
    data = table.view(ml_dtypes.float8_e4m3fn)[:, ::step]
    found = fe.ops.gather_block_quantized(
        data, places, np.float32([[0.5]]), block_size=0, device=device
    )
    (tmp_path / "table").unlink()
    np.testing.assert_array_equal(found, planted.view(data.dtype)[:, ::step].astype("f4") / 2)


@pytest.mark.parametrize(
    "wrap", [bytes, bytearray, np.uint8, lambda raw: np.uint8(raw).repeat(2)[::2]]
)
def test_packed_holds_the_low_nibble_first(wrap):
    data = fe.Packed(wrap([0x21, 0xF3, 0x08]), "int4", (1, 5))
    rows = fe.ops.gather_block_quantized(data, [0], np.float32([[1]]), device="reference")
    assert rows.tolist() == [[1, 2, 3, -1, -8]]


def test_unpacked_four_bit_arrays_are_packed():
    data = np.array([[1, -2, 3], [-8, 7, 0]], ml_dtypes.int4)
    assert fe.Packed.from_array(data).data.tolist() == [0xE1, 0x83, 0x07]
    rows = fe.ops.gather_block_quantized(data.T, [1], np.ones((3, 1), "f4"), device="reference")
    assert rows.tolist() == [[-2, 7]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((bytes(3), "int4", (2, 4)), ValueError, r"data: it has 3 bytes, .* \(2, 4\) needs 4"),
        ((bytes(5), "int4", (2, 4)), ValueError, "data: it has 5 bytes"),
        ((bytes(4), "int8", (2, 4)), ValueError, "dtype: it is 'int8'"),
        ((bytes(4), "int4", (-2, -4)), ValueError, "shape: .* negative"),
        ((bytes(4), "int4", 8), TypeError, "shape: 8"),
        ((np.zeros(4, np.float32), "int4", (8,)), TypeError, "data: the type is float32"),
    ],
)
def test_packed_refuses_what_does_not_fit(arguments, error, message):
    with pytest.raises(error, match=message):
        fe.Packed(*arguments)
