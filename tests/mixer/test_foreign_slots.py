"""Bytes in a caller's buffer that this layer did not write."""

import numpy as np
import pytest
from support import qwen_model, to_numpy, write_qwen

import flash_engram as fe

ROOM = 4096


def written_by(layer, model, max_rollback):
    memory = np.zeros((1, ROOM), np.uint8)
    state = layer.new_state(max_rollback=max_rollback, buffer=memory)
    layer(*model.inputs(np.random.default_rng(0), (1, 7), layer.dtype), state=state)
    return memory[0]


@pytest.fixture(params=["garbage", "ones", "max_rollback", "dtype", "weights"])
def foreign(request, load, model, rng, tmp_path):
    if request.param == "garbage":
        return rng.integers(0, 256, ROOM, np.uint8)
    if request.param == "ones":
        return np.full(ROOM, 0xFF, np.uint8)
    layer = load("reference", "float16" if request.param == "dtype" else None)
    if request.param == "weights":
        layer = fe.Layer.load(write_qwen(tmp_path, qwen_model(5)), device="reference")
    return written_by(layer, model, 3 if request.param == "max_rollback" else 2)


@pytest.fixture
def on_foreign(place, texts, layer, foreign):
    """A state of one foreign slot, its memory, and a text."""
    if place.device not in ("cpu", "reference") and not place.resident:
        pytest.skip("a GPU needs a buffer of its own")
    memory = place.put(foreign[None].copy())
    state = layer.new_state(max_rollback=2, buffer=memory)
    return state, memory, texts.new()


def test_nothing_goes_on_from_it(layer, on_foreign, foreign):
    state, memory, text = on_foreign
    for use in (
        lambda: layer(text.ids[None], text.hidden[None], state=state),
        lambda: layer.apply(layer.prefetch(text.ids[None], state=state), text.hidden[None]),
        lambda: layer.row_ids(text.ids[None], state=state),
        lambda: state.rollback(0, 1),
        lambda: state.save(0),
    ):
        with pytest.raises(ValueError, match="neither zeros nor a sequence of this layer"):
            use()
            layer.check()
    np.testing.assert_array_equal(to_numpy(memory)[0], foreign)


@pytest.mark.parametrize("how", ["has_state", "past_lengths", "reset"])
def test_a_sequence_may_start_anew_in_it(on_foreign, how):
    state, _, text = on_foreign
    if how == "reset":
        state.reset(0)
    text[:3].feed(state, **({} if how == "reset" else {how: [0]}))
    text[3:].feed(state)
