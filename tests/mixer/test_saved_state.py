"""Saved state: where it travels, and what is refused."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import (
    DTYPES,
    Place,
    Texts,
    assert_accurate,
    qwen_model,
    saved,
    write_qwen,
)

import flash_engram as fe

VERSION_1 = Path(__file__).parents[1] / "data" / "saved_state_v1"


def test_travels_between_devices_and_sizes_of_state(layer, load, texts):
    text, here = texts.new(40), layer.new_state(3, max_rollback=5)
    text[:14].feed(here, 2)
    reference = load("reference")
    there = reference.new_state(1)
    there.restore(0, here.save(2))
    text[14:20].check(reference(text.ids[None, 14:20], text.hidden[None, 14:20], state=there))
    here.restore(1, memoryview(bytearray(there.save(0))))
    text[20:].feed(here, 1)


@pytest.mark.devices("cpu")
def test_travels_to_another_process(checkpoint, model, load, rng):
    texts = Texts(Place("cpu"), load("cpu"), model, rng)
    text, state = texts.new(), texts.layer.new_state()
    program = """
import sys, numpy as np, flash_engram as fe
layer = fe.Layer.load(sys.argv[1])
state = layer.new_state()
data = sys.stdin.buffer.read()
ids, hidden = np.frombuffer(data[:80], np.int64), np.frombuffer(data[80:], np.float32)
layer(ids[None], hidden.reshape(1, 10, -1), state=state)
sys.stdout.buffer.write(state.save(0))
assert "torch" not in sys.modules
"""
    first = text.ids[:10].tobytes() + text.hidden[:10].tobytes()
    data = subprocess.check_output([sys.executable, "-c", program, checkpoint], input=first)
    state.restore(0, data)
    text[10:].feed(state)


@pytest.mark.parametrize("dtype", DTYPES)
def test_restored_slot_goes_on_bit_for_bit(load, device, model, rng, dtype):
    layer = load(device, dtype)
    ids, hidden = model.inputs(rng, (1, 40), dtype)
    state = layer.new_state(2)
    first = layer(ids[:, :13], hidden[:, :13], state=state)
    state.restore(1, state.save(0))
    rest = [layer(ids[:, 13:], hidden[:, 13:], state=state, slots=[slot]) for slot in (0, 1)]
    assert rest[0].tobytes() == rest[1].tobytes()
    assert_accurate(np.concatenate([first, rest[1]], 1), model, ids, hidden)


@pytest.mark.parametrize(("room", "allowance"), [(9, 4), (2, 2)])
def test_restore_keeps_the_allowance_that_fits(layer, texts, room, allowance):
    text, source, target = texts.new(), layer.new_state(1, 4), layer.new_state(1, room)
    text[:20].feed(source)
    target.restore(0, source.save(0))
    with pytest.raises(ValueError, match="counts"):
        target.rollback(0, allowance + 1)
        layer.check()
    target.rollback(0, allowance)
    text.branch(20 - allowance)[20 - allowance :].feed(target)


def test_version_1_is_still_read(device):
    """The folder holds a layer, a float32 sequence, and its slot saved after 12 tokens."""
    layer = fe.Layer.load(VERSION_1, device=device)
    sequence = np.load(VERSION_1 / "sequence.npz")
    state = layer.new_state(1, max_rollback=3)
    state.restore(0, (VERSION_1 / "slot.bin").read_bytes())
    state.rollback(0, 3)
    ids, hidden, term = (sequence[name][:, 9:] for name in ("ids", "hidden", "term"))
    np.testing.assert_allclose(layer(ids, hidden, state=state) - hidden, term, atol=1e-5)


def test_version_1_takes_the_first_past_length_that_it_is_given(place):
    layer = fe.Layer.load(VERSION_1, device=place.device)
    sequence = np.load(VERSION_1 / "sequence.npz")
    ids, hidden, term = (sequence[name] for name in ("ids", "hidden", "term"))
    state = layer.new_state(1, max_rollback=3)
    state.restore(0, (VERSION_1 / "slot.bin").read_bytes())
    state.restore(0, state.save(0))  # still without a count
    for first, end in [(12, 14), (13, None)]:
        given = ids[:, first:end], hidden[:, first:end]
        out = place.call(layer, *given, state=state, past_lengths=[first])
        np.testing.assert_allclose(out - given[1], term[:, first:end], atol=1e-5)
    with pytest.raises(ValueError, match=f"^past_lengths: .*seen only {ids.size} tokens"):
        place.call(layer, *given, state=state, past_lengths=[99])
        layer.check()


def test_version_2_is_still_read(device):
    """The same slot, saved with its count."""
    layer = fe.Layer.load(VERSION_1, device=device)
    sequence = np.load(VERSION_1 / "sequence.npz")
    state = layer.new_state(1, max_rollback=3)
    state.restore(0, (VERSION_1.parent / "saved_state_v2.bin").read_bytes())
    ids, hidden, term = (sequence[name][:, 9:] for name in ("ids", "hidden", "term"))
    out = layer(ids, hidden, state=state, past_lengths=[9])
    np.testing.assert_allclose(out - hidden, term, atol=1e-5)


def test_every_damage_is_refused(layer, texts):
    state = layer.new_state(2, max_rollback=1)
    texts.new().feed(state, 0)
    texts.new().feed(state, 1)
    before = saved(state)
    data = before[0]
    places = [*range(48), *range(48, len(data), 37), *range(len(data) - 8, len(data))]
    flipped = [data[:i] + bytes([data[i] ^ 1 << i % 8]) + data[i + 1 :] for i in places]
    cut = [data[:i] for i in places]
    for damaged in (*flipped, *cut, data + b"\0", data * 2, bytes(len(data))):
        with pytest.raises(ValueError, match=r"^data: "):
            state.restore(1, damaged)
    assert saved(state) == before


@pytest.mark.parametrize(
    "changed",
    ["multipliers", "key_weight", "value_weight", "key_norm", "query_norm", "conv", "conv_norm"],
)
def test_state_of_a_layer_that_differs_in_one_number_is_refused(load, tmp_path, changed):
    other = qwen_model()
    array = getattr(other, changed)
    array.flat[array.size // 2 + 1] += 2
    data = fe.Layer.load(write_qwen(tmp_path, other), device="reference").new_state().save(0)
    with pytest.raises(ValueError, match="another layer"):
        load("reference").new_state().restore(0, data)


@pytest.mark.parametrize(
    "change",
    [
        {"token_map": np.arange(100, dtype=np.int32) // 2},
        {"bias": np.ones(120, np.float32)},
        {"epsilon": 0.5},
        {"head_offsets": np.zeros(4, np.int64)},
        {"mask_cuts_own_history": False},
        {"key_norm": np.ones((2, 24), np.float32)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_all_that_shapes_the_history_is_in_the_fingerprint(model, change):
    def layer(key_norm=model.key_norm, **given):
        arrays = {
            "table": model.table,
            "key_projection": model.key_weight[: key_norm.size],
            "value_projection": model.value_weight,
            "key_norm": key_norm,
            "query_norm": key_norm,
        }
        arrays = {name: array.astype(np.float32) for name, array in arrays.items()}
        hash_ = {"multipliers": model.multipliers, "head_sizes": model.sizes, "pad_id": 0}
        defaults = {"token_map": np.arange(100, dtype=np.int32), "epsilon": 1e-6}
        return fe.Layer.from_arrays(**arrays, **hash_, **defaults | given)

    assert layer().fingerprint == layer().fingerprint != layer(**change).fingerprint
