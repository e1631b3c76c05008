"""Thousands of random steps of an engine. Each output is that of the whole history, run afresh."""

import functools
from collections import Counter

import numpy as np
import pytest
from support import Place, assert_close, qwen_model
from support.graphs import Graph, idle_batch
from support.script import MAX_ROLLBACK, MAX_SEQUENCES, MAX_TOKENS, SLOTS, write_script

import flash_engram as fe

STEPS = {"float32": 3000, "bfloat16": 300}


@pytest.fixture(scope="module")
def scripts(model):
    @functools.cache
    def script(dtype, by_lengths=False):
        return write_script(model, STEPS[dtype], 5, dtype, by_lengths)

    return script


def actions_of(layer, state):
    def call(hidden, targets, offsets, **batch):
        return layer(hidden=hidden, state=state, snapshot=(targets, offsets), **batch)

    def prefetched(hidden, targets, offsets, **batch):
        pending = layer.prefetch(state=state, snapshot=(targets, offsets), **batch)
        return layer.apply(pending, hidden)

    edits = {"reset": state.reset, "fork": state.fork, "rollback": state.rollback}
    return {"call": call, "prefetched": prefetched, **edits}


def captured(layer, actions, by_lengths):
    """The same actions as replays. Calls have a small graph and a large one, as in an engine."""
    none = np.full(MAX_SEQUENCES, -1, np.int32)

    def of_two_sizes(action):
        def graph(tokens):
            extras = {"targets": none, "offsets": none}
            extras |= {"past_lengths": none + 1} if by_lengths else {"has_state": none != 0}
            batch = idle_batch(layer, tokens, MAX_SEQUENCES)
            return Graph(action, mask=np.ones(tokens, bool), **batch, **extras)

        small, large = graph(8), graph(MAX_TOKENS)

        def replay(**arrays):
            tokens = len(arrays["input_ids"])
            out = (small if tokens <= 8 else large)(**arrays)
            # Bad offsets spoil the whole call.
            filler = 1 if arrays["cu_seqlens"][-1] <= tokens else np.nan
            np.testing.assert_array_equal(out[tokens:].astype(np.float32), filler)
            return out[:tokens]

        return replay

    return {
        "call": of_two_sizes(actions["call"]),
        "prefetched": of_two_sizes(actions["prefetched"]),
        "reset": Graph(actions["reset"], slots=none),
        "fork": Graph(actions["fork"], sources=none, targets=none),
        "rollback": Graph(actions["rollback"], slots=none, counts=none),
    }


def play(script, layer, state, actions):
    blobs, results = [], []
    actions["save"] = lambda slot: blobs.append(state.save(slot))
    actions["restore"] = lambda slot, index: state.restore(slot, blobs[index])
    for number, step in enumerate(script):
        if step.error:
            with pytest.raises(ValueError, match=f"^{step.error}: "):
                actions[step.action](**step.arguments)
                layer.check()
            continue
        out = actions[step.action](**step.arguments)
        if step.term is not None:
            results.append((out, step.arguments["hidden"], step.term, step.peer))
            if layer.dtype == "float32":
                try:
                    assert_close(*results[-1])
                except AssertionError as error:
                    raise AssertionError(f"step {number}: {step.arguments}") from error
    layer.check()
    # The bound of a 16-bit type compares two errors, and so needs more tokens than a step has.
    assert_close(*map(np.concatenate, zip(*results, strict=True)))


def placed(place, actions):
    return {name: functools.partial(place.call, action) for name, action in actions.items()}


def play_in(place, script, layer):
    state = layer.new_state(SLOTS, MAX_ROLLBACK)
    play(script, layer, state, placed(place, actions_of(layer, state)))


def test_the_script_has_every_kind_of_step(scripts):
    kinds = Counter(step.error or step.action for step in scripts("float32"))
    assert len(kinds) == 11
    assert min(kinds.values()) > 30


@pytest.mark.parametrize("dtype", STEPS)
def test_random_steps(place, load, scripts, dtype):
    play_in(place, scripts(dtype), load(place.device, dtype))


def test_the_script_by_lengths_never_tells_the_state_a_verdict(scripts):
    script = scripts("float32", True)
    kinds = Counter(step.error or step.action for step in script)
    assert not kinds.keys() & {"rollback", "reset"}
    assert kinds["past_lengths"] > 30
    assert sum(step.late_verdicts for step in script if not step.error) > 30


def test_random_steps_by_past_lengths_alone(place, layer, scripts):
    play_in(place, scripts("float32", True), layer)


@pytest.mark.devices("cpu", "cuda")
def test_random_steps_with_the_engines_own_copies_of_slots(layer, scripts):
    place = Place(layer.device, resident=layer.device != "cpu")
    memory = place.put(np.zeros((SLOTS, layer.state_bytes(MAX_ROLLBACK)), np.uint8))
    state = layer.new_state(max_rollback=MAX_ROLLBACK, buffer=memory)

    def copy_blocks(sources, targets):
        memory[targets[sources >= 0]] = memory[sources[sources >= 0]]

    actions = placed(place, actions_of(layer, state) | {"fork": copy_blocks})
    play(scripts("float32", True), layer, state, actions)


@pytest.mark.parametrize("conv", [False, True], ids=["v4.1", "demo"])
def test_random_steps_of_deepseeks_layers(place, rng, conv):
    """Ids are mapped and a mask cuts the n-gram. V4.1 has no convolution; the demo has a bias."""
    model = qwen_model(3, order=4)
    model.token_map = rng.integers(0, 40, model.vocab_size, np.int32)
    model.eos, model.fill = None, int(model.token_map[2])
    weights = {"key_projection": model.key_weight, "value_projection": model.value_weight}
    weights |= {"key_norm": model.key_norm, "query_norm": model.query_norm}
    if conv:
        bias = rng.standard_normal(model.channels + model.width, np.float32)
        model.key_bias, model.value_bias = np.split(bias, [model.channels])
        weights |= {"bias": bias, "conv": model.conv, "conv_norm": model.conv_norm}
    else:
        model.conv = None
    layer = fe.Layer.from_arrays(
        table=model.table,
        multipliers=model.multipliers,
        head_sizes=model.sizes,
        token_map=model.token_map,
        pad_id=2,
        epsilon=model.epsilon,
        device=place.device,
        **{name: weight.astype(np.float32) for name, weight in weights.items()},
    )
    play_in(place, write_script(model, 300, 6), layer)


@pytest.mark.devices("cuda")
@pytest.mark.parametrize(
    ("dtype", "table"), [("float32", "device"), ("bfloat16", "device"), ("bfloat16", "host")]
)
@pytest.mark.parametrize("by_lengths", [False, True], ids=["rollback", "past_lengths"])
def test_random_steps_through_graphs(load, scripts, dtype, table, by_lengths):
    layer = load("cuda", dtype, table=table)
    state = layer.new_state(SLOTS, MAX_ROLLBACK)
    actions = captured(layer, actions_of(layer, state), by_lengths)
    play(scripts(dtype, by_lengths), layer, state, actions)
