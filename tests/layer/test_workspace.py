"""Scratch in the caller's memory, and outputs that lie in other arguments."""

import numpy as np
import pytest
from support import assert_accurate, saved, to_numpy

import flash_engram as fe


@pytest.fixture
def own(place, checkpoint):
    """A layer that no other test uses, in a place that can lend it memory."""
    if place.device not in ("cpu", "reference") and not place.resident:
        pytest.skip("a GPU needs a buffer of its own")
    return lambda **options: fe.Layer.load(checkpoint, device=place.device, **options)


@pytest.mark.parametrize("table", ["device", "disk"])
def test_calls_that_fit_use_the_buffer_whatever_it_holds(place, own, model, rng, table):
    layer = own(table=table)
    buffer = place.put(np.full(layer.workspace_bytes(200, 4), 0xFF, np.uint8))
    layer.reserve(200, 4, buffer=buffer)
    for shape in [(1, 1), (4, 50), (3, 7), (4, 900)]:  # the last does not fit
        ids, hidden = model.inputs(rng, shape)
        assert_accurate(place.call(layer, ids, hidden), model, ids, hidden)
        first, second = (layer.prefetch(place.put(each)) for each in (ids, ids[::-1].copy()))
        assert_accurate(place.call(layer.apply, second, hidden), model, ids[::-1], hidden)
        assert_accurate(place.call(layer.apply, first, hidden), model, ids, hidden)
        assert (to_numpy(buffer) != 0xFF).any()


def test_a_buffer_that_is_too_small_is_refused_with_both_sizes(place, own):
    layer = own()
    needed = layer.workspace_bytes(200, 4)
    with pytest.raises(ValueError, match=f"^buffer: .*{needed // 2}.*{needed}"):
        layer.reserve(200, 4, buffer=place.put(np.zeros(needed // 2, np.uint8)))


@pytest.mark.devices("cpu")
def test_an_array_in_the_workspace_is_refused(place, own):
    layer = own()
    buffer = np.zeros(layer.workspace_bytes(200, 4), np.uint8)
    layer.reserve(200, 4, buffer=buffer)
    inside, outside = buffer[:384].view(np.float32)[None, None], np.ones((1, 1, 96), np.float32)
    for name, arrays in [("hidden", (inside, outside)), ("out", (outside, inside))]:
        with pytest.raises(ValueError, match=f"^{name}: .*given to reserve"):
            layer([[1]], arrays[0], out=arrays[1])


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("output", ["out", "gates"])
@pytest.mark.parametrize("name", ["input_ids", "cu_seqlens", "mask", "slots", "rows", "state"])
def test_an_output_over_an_input_is_refused(layer, output, name):
    memory = np.zeros(4096, np.int32)
    given = {
        "input_ids": np.zeros(2, np.int32),
        "cu_seqlens": np.zeros(2, np.int32),
        "mask": np.zeros(2, np.int32),
        "slots": np.zeros(1, np.int32),
        "rows": np.zeros((2, 64), np.float32),
        "state": layer.new_state(),
    }
    if name == "state":
        given[name] = layer.new_state(buffer=memory.view(np.uint8)[None])
    else:
        given[name] = np.ndarray(given[name].shape, given[name].dtype, memory)
    written = np.ndarray((2, 96 if output == "out" else 4), np.float32, memory)
    before = saved(given["state"])
    with pytest.raises(ValueError, match=f"^{output}: it overlaps"):
        layer(hidden=np.ones((2, 96), np.float32), **given, **{output: written})
    assert saved(given["state"]) == before
    assert not memory.any()


@pytest.mark.devices("cpu")
def test_interleaved_columns_of_one_array_do_not_overlap(layer, model, rng):
    ids, hidden = model.inputs(rng, (1, 9))
    both = np.concatenate([hidden, np.zeros((1, 9, 4), np.float32)], -1)
    layer(ids, both[..., :96], out=both[..., :96], gates=both[..., 96:])
    assert_accurate(both[..., :96], model, ids, hidden)
    np.testing.assert_allclose(both[..., 96:], model.gates(ids, hidden), atol=1e-5)
