"""What a GPU finds after its call has returned: it gives NaN, and a later call raises it."""

import os

import numpy as np
import pytest
from support import Place, Texts, saved, to_numpy, write_qwen

import flash_engram as fe

LATER_CALLS = {
    "call": lambda layer, state, put: layer(put([[1]]), put(np.ones((1, 1, 96), np.float32))),
    "prefetch": lambda layer, state, put: layer.prefetch(put([[1]])),
    "row_ids": lambda layer, state, put: layer.row_ids(put([[1]])),
    "lookup": lambda layer, state, put: layer.lookup(put([1])),
    "hasher": lambda layer, state, put: layer.hasher(put([[1]])),
    "reset": lambda layer, state, put: state.reset(put([0])),
    "save": lambda layer, state, put: state.save(0),
    "check": lambda layer, state, put: layer.check(wait=False),
}


@pytest.mark.resident
@pytest.mark.parametrize("later", LATER_CALLS)
def test_any_later_call_raises_it_once(place, layer, texts, later):
    state = layer.new_state()
    texts.new().feed(state)
    before = saved(state)
    out = place.call(layer, [[1, 100]], np.ones((1, 2, 96), np.float32), state=state)
    assert np.isnan(out).all()
    with pytest.raises(ValueError, match=r"^input_ids: token 1 is 100"):
        LATER_CALLS[later](layer, state, place.put)
    assert saved(state) == before
    layer.check()


@pytest.mark.resident
def test_the_gates_and_row_ids_of_a_bad_sequence_show_it_too(place, layer, model):
    ids, hidden = np.array([[1, 2], [3, 100]]), np.ones((2, 2, 96), np.float32)
    gates = place.put(np.zeros((2, 2, 4), np.float32))
    place.call(layer, ids, hidden, gates=gates)
    with pytest.raises(ValueError, match="token 3 is 100"):
        layer.check()
    assert np.isnan(to_numpy(gates)[1]).all()
    np.testing.assert_allclose(to_numpy(gates)[0], model.gates(ids[0], hidden[0]), atol=1e-5)

    row_ids = place.call(layer.row_ids, ids)
    with pytest.raises(ValueError, match="token 3 is 100"):
        layer.check()
    rows = place.call(layer.lookup, row_ids)
    with pytest.raises(ValueError, match=r"^row_ids: "):
        layer.check()
    assert np.isnan(rows[1, 1]).all()
    np.testing.assert_array_equal(rows[0], model.table[model.row_ids(ids[0])])


@pytest.mark.resident
def test_one_layers_fault_is_not_anothers(place, layer, checkpoint):
    other = fe.Layer.load(checkpoint, device=place.device, table=layer.embedding)
    place.call(other.lookup, [-5])
    layer.check()
    with pytest.raises(ValueError, match="entry 0 is -5"):
        other.check()


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("halves", [False, True], ids=["whole", "prefetched"])
def test_a_failed_read_spoils_only_the_sequences_that_need_it(model, rng, tmp_path, halves):
    layer = fe.Layer.load(write_qwen(tmp_path, model), device="cuda", table="disk")
    place = Place("cuda", resident=True)
    texts, state = Texts(place, layer, model, rng), layer.new_state(2)
    cached, lost = texts.new(5), texts.new(5)
    cached.feed(None)
    before = saved(state)
    os.truncate(tmp_path / "model.safetensors", 100)

    def call(ids, hidden):
        if halves:
            return layer.apply(layer.prefetch(ids, state=state), hidden)
        return layer(ids, hidden, state=state)

    given = place.put((np.stack([lost.ids, cached.ids]), np.stack([lost.hidden, cached.hidden])))
    out = to_numpy(call(*given))
    with pytest.raises(fe.CheckpointError, match="cut short"):
        layer.check(wait=False)
    assert np.isnan(out[0]).all()
    cached.check(out[1])
    assert state.save(0) == before[0]
    assert state.save(1) != before[1]


def test_the_nan_of_a_masked_row_goes_nowhere(place, layer, model, rng):
    ids, hidden = model.inputs(rng, (2, 30))
    mask = rng.random(ids.shape) < 0.7
    rows = model.table[model.row_ids(ids, mask=mask)].astype(np.float32)
    outs = []
    for filler in (0, np.nan, np.inf):
        rows[~mask], state = filler, layer.new_state(2)
        outs.append(
            (place.call(layer, ids, hidden, mask=mask, rows=rows, state=state), saved(state))
        )
    for out, slots in outs[1:]:
        np.testing.assert_array_equal(out, outs[0][0])
        assert slots == outs[0][1]
    assert np.isfinite(outs[0][0]).all()
