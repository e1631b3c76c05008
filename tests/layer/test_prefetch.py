"""A call in two halves."""

import gc

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from support import DTYPES, assert_accurate, saved, step

import flash_engram as fe


def prefetch(text, state=None, slot=None, **keywords):
    place, layer = text.texts.place, text.texts.layer
    slots = None if slot is None else [slot]
    keywords = place.put({"slots": slots, **keywords})
    return layer.prefetch(place.put(text.ids[None]), state=state, **keywords)


def apply(pending, text):
    text.check(text.texts.place.call(text.texts.layer.apply, pending, text.hidden[None]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [0, 1, 90])
def test_equals_the_whole_call(place, load, model, rng, dtype, length):
    layer = load(place.device, dtype)
    ids, hidden = model.inputs(rng, (12, length), dtype)
    mask = rng.random(ids.shape) < 0.9
    pending = layer.prefetch(place.put(ids), mask=place.put(mask))
    both = place.put(hidden.copy())
    assert layer.apply(pending, both, out=both) is both
    assert_accurate(both, model, ids, hidden, mask=mask)


def test_several_pending_calls_finish_in_any_order(layer, texts):
    each, state = [texts.new() for _ in range(5)], layer.new_state(6)
    step(state, [(slot, text[:10]) for slot, text in enumerate(each)])
    before = saved(state)
    pending = [prefetch(text[10 : 11 + slot], state, slot) for slot, text in enumerate(each)]
    assert saved(state) == before
    texts.new().feed(state, 5)
    for slot in (3, 0, 4, 2, 1):
        apply(pending[slot], each[slot][10 : 11 + slot])
    step(state, [(slot, text[11 + slot :]) for slot, text in enumerate(each)])


def test_a_dropped_call_leaves_no_trace(layer, texts):
    text, state = texts.new(), layer.new_state()
    text[:9].feed(state)
    wrong = texts.new(300)
    for _ in range(20):
        prefetch(wrong, state, 0)
    text[9:].feed(state)


def test_takes_what_an_engine_passes(layer, texts):
    text, state = texts.new(), layer.new_state(2)
    texts.new().feed(state)
    engine = {"has_state": [0], "past_ids": [[-1, -1]], "snapshot": ([1], [4])}
    apply(prefetch(text[:12], state, 0, **engine), text[:12])
    step(state, [(0, text[12:]), (1, text[4:])])


@pytest.mark.devices("reference", "cpu", "cuda")
@pytest.mark.parametrize("table", ["device", "disk"])
def test_its_arrays_may_change_at_once(place, load, model, rng, table):
    layer = load(place.device, table=table)
    ids, hidden = model.inputs(rng, 300)
    state, offsets, mask = layer.new_state(3), np.array([0, 100, 300]), rng.random(300) < 0.9
    batch = {"input_ids": ids, "cu_seqlens": offsets, "mask": mask, "slots": np.array([2, 1])}
    given = place.put({name: array.copy() for name, array in batch.items()})
    pending = layer.prefetch(state=state, **given)
    for array in given.values():
        array[:] = 0
    out = place.call(layer.apply, pending, hidden)
    assert_accurate(out, model, ids, hidden, mask=mask, cu_seqlens=offsets)
    assert state.save(0) == layer.new_state().save(0)


WRITES = {
    "call": lambda state, text: text[10:11].feed(state, 0),
    "reset": lambda state, text: state.reset(0),
    "fork": lambda state, text: state.fork(1, 0),
    "rollback": lambda state, text: state.rollback(0, 1),
    "restore": lambda state, text: state.restore(0, state.save(1)),
    "snapshot": lambda state, text: text[4:].feed(state, 1, snapshot=([0], [2])),
}


@pytest.mark.parametrize("write", WRITES)
def test_apply_after_its_slot_was_written_is_an_error(layer, texts, write):
    text, state = texts.new(), layer.new_state(2, max_rollback=2)
    step(state, [(0, text[:10]), (1, text[:4])])
    pending = prefetch(text[10:], state, 0)
    WRITES[write](state, text)
    before = saved(state)
    with pytest.raises(ValueError, match=r"^pending: .*slot"):
        texts.place.call(layer.apply, pending, text.hidden[None, 10:])
        layer.check()
    assert saved(state) == before


def test_apply_works_once_and_a_refused_one_does_not_count(layer, texts):
    text, state = texts.new(), layer.new_state()
    pending = prefetch(text[:10], state, 0)
    with pytest.raises(ValueError, match=r"^hidden: "):
        apply(pending, text[:9])
    apply(pending, text[:10])
    with pytest.raises(ValueError, match="applied already"):
        apply(pending, text[:10])
    text[10:].feed(state)


def test_the_out_of_a_refused_apply_is_never_written(layer, model, rng):
    ids, hidden = model.inputs(rng, (2, 5))
    pending = layer.prefetch(ids)
    out = np.full((2, 10, hidden.shape[-1]), 7, np.float32)[:, ::2]
    gates = np.zeros((2, 5, layer.streams), np.float32)
    with pytest.raises(ValueError, match=r"^gates: .*stride of 0"):
        layer.apply(pending, hidden, out=out, gates=as_strided(gates, strides=(0, 0, 4)))
    assert_accurate(layer.apply(pending, hidden), model, ids, hidden)
    assert (out == 7).all()


def test_pending_of_another_layer_is_refused(layer, load, texts):
    text = texts.new()
    with pytest.raises(ValueError, match="another layer"):
        apply(load("reference", "float16").prefetch(text.ids[None]), text)
    with pytest.raises(TypeError, match=r"^pending: "):
        apply(None, text)


def test_pending_keeps_its_arguments_alive(checkpoint, device, model, rng):
    layer = fe.Layer.load(checkpoint, device=device)
    ids, hidden = model.inputs(rng, (2, 400))
    pending = layer.prefetch(ids.tolist(), state=layer.new_state(2), slots=[1, 0])
    dropped = layer.prefetch(ids.copy(), state=layer.new_state(2))
    reuse = [np.full_like(ids, -1) for _ in range(8)]
    assert_accurate(layer.apply(pending, hidden), model, ids, hidden)
    del layer, pending, reuse
    gc.collect(0)
    del dropped
