"""Arrays of each library and in each layout."""

import sys
import weakref

import numpy as np
import pytest
from support import DTYPES, assert_accurate, to_numpy, to_torch


@pytest.fixture
def plain(load):
    return load("reference")


def unaligned(array):
    memory = np.empty(array.nbytes + 1, np.uint8)
    copy = memory[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def field_of_a_record(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("tag", "u1")])
    records["value"] = array
    return records["value"]


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


class Subclass(np.ndarray):
    pass


LAYOUTS = {
    "column-major": np.asfortranarray,
    "every-other": lambda array: np.repeat(array, 2, -1)[..., ::2],
    "backwards": lambda array: np.flip(np.flip(array).copy()),
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
    "unaligned": unaligned,
    "field": field_of_a_record,
    "read-only": read_only,
    "subclass": lambda array: array.view(Subclass),
}


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class Standard(OnlyDLPack):
    """An array of the Python array API standard, and its own namespace."""

    float32, int64 = np.float32, np.int64

    def __array_namespace__(self):
        return Standard

    @staticmethod
    def empty(shape, dtype):
        return Standard(np.empty(shape, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_numpy_layouts(layer, model, rng, layout):
    ids, hidden = model.inputs(rng, (3, 7))
    mask = (rng.random(ids.shape) < 0.8).astype(np.int32)
    lay = LAYOUTS[layout]
    assert_accurate(layer(lay(ids), lay(hidden), mask=lay(mask)), model, ids, hidden, mask=mask)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_strided_arrays_in_place(place, load, model, rng, dtype):
    ids, hidden = model.inputs(rng, (3, 7), dtype)
    wide = place.put(np.concatenate([hidden, hidden], -1))
    inside = wide[..., : model.channels]
    transposed = place.put(ids.T.copy()).T
    load(place.device, dtype)(transposed, inside, out=inside)
    assert_accurate(inside, model, ids, hidden)
    assert to_numpy(wide)[..., model.channels :].tobytes() == hidden.tobytes()


def test_a_view_at_an_odd_element(place, load, model, rng):
    ids, hidden = model.inputs(rng, (2, 9), "bfloat16")
    shifted = place.put(np.concatenate([hidden.ravel()[:1], hidden.ravel()]))[1:]
    both = shifted.reshape(hidden.shape)
    load(place.device, "bfloat16")(place.put(ids), both, out=both)
    assert_accurate(both, model, ids, hidden)


def test_broadcast_input(layer, model, rng):
    ids, hidden = model.inputs(rng, (3, 7))
    same = np.broadcast_to(hidden[:1, :1], hidden.shape)
    assert_accurate(layer(ids, same), model, ids, same)


@pytest.mark.parametrize("layout", ["big-endian", "unaligned", "field", "read-only"])
def test_out_is_never_a_silent_copy(plain, model, rng, layout):
    ids, hidden = model.inputs(rng, (1, 2))
    with pytest.raises(ValueError, match=r"^out: "):
        plain(ids, hidden, out=LAYOUTS[layout](hidden))
    with pytest.raises(TypeError, match=r"^out: list"):
        plain(ids, hidden, out=hidden.tolist())


def test_lists_ranges_and_numbers(plain, model, rng):
    ids, hidden = model.inputs(rng, 6)
    state = plain.new_state(np.int64(2), max_rollback=1)
    out = plain(ids.tolist(), hidden, cu_seqlens=(0, 2, 6), state=state, slots=range(2))
    assert_accurate(out, model, ids, hidden, cu_seqlens=[0, 2, 6])
    state.fork(np.int32(0), 1)
    assert state.save(0) == state.save(np.int64(1))
    np.testing.assert_array_equal(plain.lookup(5), model.table[5])
    with pytest.raises(ValueError, match=r"^input_ids: "):
        plain.row_ids([[1, 2], [3]])
    with pytest.raises(TypeError, match=r"^input_ids: .*object"):
        plain.row_ids([[2**70]])
    with pytest.raises(ValueError, match=r"^row_ids: 17 axes"):
        plain.lookup(np.zeros((1,) * 17, int))


@pytest.mark.parametrize("kind", [OnlyDLPack, Standard])
def test_any_dlpack(plain, model, rng, kind):
    ids, hidden = model.inputs(rng, (2, 5))
    out = plain(kind(ids), kind(np.asfortranarray(hidden)))
    rows = plain.row_ids(kind(ids))
    assert type(out) is type(rows) is (Standard if kind is Standard else np.ndarray)
    assert_accurate(np.from_dlpack(out), model, ids, hidden)
    np.testing.assert_array_equal(np.from_dlpack(rows), model.row_ids(ids))


def test_dlpack_before_version_1_is_refused_by_name(plain):
    """It cannot say that an array is read-only, or a copy."""
    with pytest.raises(TypeError, match=r"^input_ids: .*OldDLPack.*DLPack 1"):
        plain.row_ids(OldDLPack(np.ones((1, 1), np.int64)))


def test_read_only_dlpack_is_not_written(plain, model, rng):
    ids, hidden = model.inputs(rng, (1, 2))
    with pytest.raises(ValueError, match=r"^out: .*read-only"):
        plain(ids, hidden, out=OnlyDLPack(read_only(hidden)))


def test_no_array_is_kept(plain, model, rng):
    ids, hidden = model.inputs(rng, (1, 2))
    counts = sys.getrefcount(ids), sys.getrefcount(hidden)
    result = weakref.ref(plain.apply(plain.prefetch(ids), OnlyDLPack(hidden)))
    with pytest.raises(TypeError):
        plain(ids, hidden, out=ids)
    assert result() is None
    assert counts == (sys.getrefcount(ids), sys.getrefcount(hidden))


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_on_the_host(load, device, model, rng, dtype):
    import torch

    layer = load(torch.device(device) if device == "cpu" else device, getattr(torch, dtype))
    ids, hidden = model.inputs(rng, (3, 7), dtype)
    transposed = to_torch(hidden.swapaxes(0, 1)).transpose(0, 1)
    out, rows = layer(ids, transposed), layer.row_ids(to_torch(ids))
    looked_up = layer.lookup(rows)
    assert all(result.is_cpu and result.is_contiguous() for result in (out, rows, looked_up))
    assert_accurate(out, model, ids, hidden)
    np.testing.assert_array_equal(looked_up.float(), model.table[model.row_ids(ids)])


def test_torch_tensors_that_cannot_be_used(plain, model, rng):
    import torch

    ids, hidden = model.inputs(rng, (1, 3))
    tracked = to_torch(hidden).requires_grad_()
    with pytest.raises(ValueError, match=r"^hidden: .*gradient"):
        plain(ids, tracked)
    with torch.no_grad():
        assert_accurate(plain(ids, tracked), model, ids, hidden)
    with pytest.raises(ValueError, match=r"^hidden: .*meta"):
        plain(ids, torch.empty(hidden.shape, device="meta"))


@pytest.mark.devices("cuda")
def test_results_stay_where_their_input_is(layer, model, rng):
    ids, hidden = model.inputs(rng, (2, 9))
    out = layer(ids, to_torch(hidden, "cuda"))
    assert out.is_cuda
    assert_accurate(out, model, ids, hidden)
    assert_accurate(layer(to_torch(ids, "cuda"), to_torch(hidden).pin_memory()), model, ids, hidden)
    foreign = OnlyDLPack(to_torch(hidden, "cuda"))
    with pytest.raises(TypeError, match=r"^out: .*required"):
        layer(ids, foreign)
    layer(ids, foreign, out=foreign)
    assert_accurate(foreign.array, model, ids, hidden)
