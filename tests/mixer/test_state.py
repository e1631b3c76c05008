"""Sequences that go on over several calls: chunks, drafts, forks and snapshots."""

import numpy as np
import pytest
from support import Texts, assert_accurate, qwen_model, saved, step, to_numpy, write_qwen

import flash_engram as fe


@pytest.mark.parametrize("eos_at", [7, 8, 9])
def test_eos_in_the_history_of_an_earlier_chunk(layer, texts, eos_at):
    text, state = texts.new(eos_at=[eos_at]), layer.new_state()
    text[:10].feed(state)
    text[10:].feed(state)


@pytest.mark.parametrize("max_rollback", [0, 3])
@pytest.mark.parametrize("size", [1, 2, 8, 9, 10, 13])
def test_chunks_shorter_and_longer_than_the_history(layer, texts, size, max_rollback):
    text, state = texts.new(40), layer.new_state(1, max_rollback)
    for first in range(0, 40, size):
        text[first : first + size].feed(state)


def test_slots_as_a_strided_column(place, layer, texts):
    a, b, state = texts.new(), texts.new(), layer.new_state(6)
    block_table = place.put(np.array([[0, 4, 1], [3, 2, 5]], np.int32))
    step(state, [(4, a[:5]), (2, b[:12])], slots=block_table[:, 1])
    state.fork(block_table[:, 1], block_table[:, 2])
    step(state, [(1, a[5:]), (5, b[12:]), (4, a[5:]), (2, b[12:])])


def test_draft_of_four_with_three_rejected(place, layer, texts):
    text, state = texts.new(), layer.new_state(2, max_rollback=4)
    text[:12].feed(state, 1)
    text.branch(13)[12:16].feed(state, 1)
    place.call(state.rollback, [1], [3])
    text[13:].feed(state, 1)


def test_rollbacks_add_up_and_reach_the_start(place, layer, texts):
    state = layer.new_state(1, max_rollback=8)
    texts.new()[:5].feed(state)
    for count in (2, 0, 3):
        place.call(state.rollback, [0], [count])
    assert state.save(0) == layer.new_state().save(0)
    texts.new().feed(state)


def test_longest_rollback_after_a_long_chunk(place, layer, texts):
    text, state = texts.new(120), layer.new_state(1, max_rollback=20)
    text.branch(80)[:100].feed(state)
    place.call(state.rollback, [0], [20])
    text[80:].feed(state)


def test_fork_carries_both_histories_and_the_allowance(place, layer, texts):
    text, state = texts.new(), layer.new_state(3, max_rollback=2)
    text[:11].feed(state)
    place.call(state.fork, [0, 0], [1, 2])
    place.call(state.rollback, [2], [2])
    step(state, [(0, text[11:]), (1, text.branch(11)[11:]), (2, text.branch(9)[9:])])


def test_fork_reads_all_before_it_writes(place, layer, texts):
    each, state = [texts.new() for _ in range(5)], layer.new_state(5)
    step(state, [(slot, text[: 3 + slot]) for slot, text in enumerate(each)])
    sources = [1, 2, 0, 3, 0]
    place.call(state.fork, sources, [0, 1, 2, 3, 4])
    step(state, [(slot, each[old][3 + old :]) for slot, old in enumerate(sources)])


def test_reset_leaves_nothing_of_the_last_request(place, layer, texts):
    kept, state = texts.new(), layer.new_state(2, max_rollback=4)
    step(state, [(0, texts.new()), (1, kept[:9])])
    place.call(state.reset, [0, 0])
    assert state.save(0) == layer.new_state().save(0)
    step(state, [(0, texts.new()), (1, kept[9:])])


@pytest.mark.parametrize("start", ["reset", "has_state"])
def test_nan_of_one_request_reaches_no_other(place, layer, texts, start):
    poisoned, neighbour, state = texts.new(), texts.new(), layer.new_state(2)
    ids = np.stack([poisoned.ids, neighbour.ids])
    hidden = np.stack([np.full_like(poisoned.hidden, np.nan), neighbour.hidden])
    neighbour.check(place.call(layer, ids, hidden, state=state)[1])
    text = texts.new()
    if start == "reset":
        state.reset(0)
    text[:2].feed(state, has_state=[start == "reset"])
    text[2:].feed(state)


def test_edits_skip_negative_slots_and_take_none(place, layer, texts):
    state = layer.new_state(2, max_rollback=2)
    step(state, [(0, texts.new()), (1, texts.new())])
    before = saved(state)
    for slots in ([-1, -7, -1], []):
        place.call(state.reset, slots)
        place.call(state.rollback, slots, [99] * len(slots))
        place.call(state.fork, slots, [0] * len(slots))
        place.call(state.fork, [0] * len(slots), slots)
    layer.check()
    assert saved(state) == before


def test_prefill_decoding_drafts_empty_sequences_and_filler_in_one_call(layer, texts):
    prompt, decoding, draft, idle = (texts.new(70) for _ in range(4))
    state = layer.new_state(4, max_rollback=4)
    step(state, [(3, decoding[:20]), (0, draft[:6]), (2, idle[:5])])
    filler, nothing = texts.new(3).filler(), idle[:0]
    filler.ids[:] = [-9, 10**9, 5]
    mixed = [(-1, filler), (3, decoding[20:21]), (2, nothing), (1, prompt), (-1, filler)]
    step(state, [*mixed, (3, nothing), (99, nothing), (0, draft[6:10])])
    layer.check()
    step(state, [(3, decoding[21:]), (0, draft[10:]), (2, idle[5:])])


@pytest.mark.parametrize("short", [200, 200_000])
def test_one_long_prompt_beside_many_single_tokens(device, rng, tmp_path, short):
    """Padded to the longest, the larger batch would take 288 GB."""
    model = qwen_model(width=4, streams=2, heads_per_order=1, row_width=4)
    layer = fe.Layer.load(write_qwen(tmp_path, model), device=device)
    ids, hidden = model.inputs(rng, 30_000 + short)
    offsets = np.append(0, np.arange(30_000, len(ids) + 1))
    out = layer(ids, hidden, cu_seqlens=offsets, state=layer.new_state(1 + short))
    assert_accurate(out[:30_000], model, ids[:30_000], hidden[:30_000])
    assert_accurate(out[-200:], model, ids[-200:], hidden[-200:], cu_seqlens=range(201))


def test_null_slot_acts_as_a_negative_one(place, layer, texts):
    text, state = texts.new(), layer.new_state(2, max_rollback=1, null_slot=0)
    step(state, [(0, text.filler()), (1, text[:8]), (0, text.filler())])
    place.call(state.fork, [0], [1])
    place.call(state.rollback, [0, 0], [1, 1])
    layer.check()
    text[8:].feed(state, 1)


def test_left_padding_over_several_calls(place, layer, model, rng):
    ids, hidden = model.inputs(rng, (4, 24))
    mask = np.arange(24) >= np.array([[0], [3], [8], [13]])
    state = layer.new_state(4)
    outs = [
        place.call(layer, ids[:, cut], hidden[:, cut], mask=mask[:, cut], state=state)
        for cut in (slice(0, 8), slice(8, 9), slice(9, 16), slice(16, 24))
    ]
    out = np.concatenate(outs, 1)
    assert_accurate(out, model, ids, hidden, mask=mask)
    assert_accurate(out[3:, 13:], model, ids[3:, 13:], hidden[3:, 13:])


def test_has_state_of_zero_starts_anew(layer, texts):
    old, new, state = texts.new(), texts.new(), layer.new_state(2)
    step(state, [(0, old[:15]), (1, texts.new())])
    step(state, [(0, old[15:16]), (1, new[:1])], has_state=[True, False])
    step(state, [(0, old[16:]), (1, new[1:])])


def test_row_ids_leave_the_state_alone(place, layer, model, texts):
    text, state = texts.new(), layer.new_state(2)
    text[:7].feed(state, 1)
    before = saved(state)
    found = place.call(layer.row_ids, np.stack([text.ids[7:]] * 2), state=state, slots=[1, -1])
    np.testing.assert_array_equal(found[0], model.row_ids(text.ids)[7:])
    assert (found[1] == -1).all()
    assert saved(state) == before


def test_past_ids_give_the_row_ids_of_the_whole(place, layer, model, rng):
    ids = model.inputs(rng, (40, 6), eos_share=0.25)[0]
    mask = np.ones_like(ids)
    mask[:, :2] = rng.random((40, 2)) < 0.7
    found = place.call(layer.row_ids, ids[:, 2:], past_ids=np.where(mask, ids, -3)[:, :2])
    np.testing.assert_array_equal(found, model.row_ids(ids, mask=mask)[:, 2:])


def test_past_ids_replace_the_tokens_of_the_slot(place, layer, model, texts):
    text, state = texts.new(), layer.new_state()
    texts.new().feed(state)
    ids, hidden = text.ids[None], text.hidden[None]
    place.call(layer, ids[:, 5:6], hidden[:, 5:6], state=state, past_ids=ids[:, 3:5])
    found = place.call(layer.row_ids, ids[:, 6:], state=state)
    np.testing.assert_array_equal(found, model.row_ids(ids)[:, 6:])


def test_past_ids_keep_the_convolution_of_the_slot(layer, texts):
    text, state = texts.new(), layer.new_state()
    text[:10].feed(state, past_ids=[[-1, -1]])
    text[10:11].feed(state, past_ids=text.ids[None, 8:10])
    text[11:].feed(state)


def test_past_ids_are_all_the_state_of_a_layer_with_one_tap(place, rng, tmp_path):
    model = qwen_model(conv_kernel=1)
    layer = fe.Layer.load(write_qwen(tmp_path, model), device=place.device)
    text = Texts(place, layer, model, rng).new()
    step(None, [(0, text[9:]), (1, text[1:4])], past_ids=[text.ids[7:9], [-1, text.ids[0]]])


@pytest.mark.parametrize("offset", [0, 1, 5, 9, 10, 24, 25])
def test_snapshot_in_mid_chunk(place, layer, texts, offset):
    text, other, state = texts.new(45), texts.new(), layer.new_state(4, max_rollback=3)
    step(state, [(2, text[:6]), (3, texts.new())])
    step(state, [(0, other[:4]), (2, text[6:31])], snapshot=([-1, 3], [99, offset]))
    place.call(state.fork, [3], [1])
    place.call(state.rollback, [1], [3])
    at = 6 + offset
    resumed = [(3, text.branch(at)[at:]), (1, text.branch(at - 3)[at - 3 :])]
    step(state, [(0, other[4:]), (2, text[31:]), *resumed])


def test_snapshot_of_a_sequence_that_starts_anew(layer, texts):
    text, state = texts.new(), layer.new_state(2)
    step(state, [(0, texts.new()), (1, texts.new())])
    text[:20].feed(state, has_state=[0], snapshot=([1], [1]))
    step(state, [(0, text[20:]), (1, text[1:])])


class TestCallersBuffer:
    @pytest.fixture(autouse=True)
    def _memory_that_python_can_hold(self, place):
        if place.device in ("cuda", "webgpu") and not place.resident:
            pytest.skip("a host buffer cannot hold the state of a GPU")

    @pytest.mark.parametrize(("lead", "gap"), [(0, 0), (0, 64), (1, 2), (3, 8), (4, 0)])
    def test_any_stride_and_no_byte_outside_a_slot(self, place, layer, texts, lead, gap):
        size = layer.state_bytes(2)
        pool = place.put(np.full((4, lead + size + gap), 0xA5, np.uint8))
        pool[:3, lead : lead + size] = 0
        state = layer.new_state(max_rollback=2, buffer=pool[:3, lead:])
        assert state.slots == 3
        a, b = texts.new(), texts.new()
        step(state, [(0, a[:12]), (2, b[:3])], snapshot=([1, -1], [4, 0]))
        state.rollback(0, 2)
        state.fork([0, 2], [2, 0])
        step(state, [(2, a[10:]), (0, b[3:]), (1, a[4:])])
        state.reset([1])
        pool[:3, lead : lead + size] = 0xA5
        assert (to_numpy(pool) == 0xA5).all()

    def test_a_copy_is_a_fork_and_zeros_are_new(self, place, layer, texts):
        pool = place.put(np.zeros((3, layer.state_bytes()), np.uint8))
        text = texts.new()
        text[:13].feed(layer.new_state(buffer=pool))
        pool[2] = pool[0]
        pool[0] = 0
        step(layer.new_state(buffer=pool), [(2, text[13:]), (0, texts.new())])

    def test_the_state_keeps_its_buffer_alive(self, place, layer, texts):
        text, size = texts.new(), layer.state_bytes()
        state = layer.new_state(buffer=place.put(np.zeros((1, size), np.uint8)))
        text[:9].feed(state)
        reuse = [place.put(np.full((1, size), 0xFF, np.uint8)) for _ in range(8)]
        text[9:].feed(state)
        assert all((to_numpy(block) == 0xFF).all() for block in reuse)
