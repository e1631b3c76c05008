"""The rows' norm, the value's norm, the streams' offsets and skipped ids, as Hy4-flash has them."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest
from support import DTYPES, assert_accurate, relative_error, to_numpy
from support.deepseek import fp8_blocks
from support.graphs import Graph, idle_batch
from support.hy4 import PAD, hy4_config, hy4_model, write_hy4

import flash_engram as fe

OPTIONAL = ("row_norm", "value_norm", "stream_offsets")
ODD_SHAPES = {
    "smallest": {"width": 3, "streams": 1, "order": 2, "heads_per_order": 1, "row_width": 1},
    "no-vector-fits": {"width": 67, "streams": 3, "heads_per_order": 3, "row_width": 7},
    "long-rows": {"width": 16, "streams": 5, "order": 4, "heads_per_order": 1, "row_width": 300},
    "wide": {"width": 1032, "streams": 2, "row_width": 40},
    "whole-tiles": {"width": 256, "heads_per_order": 8, "row_width": 96},
}


@pytest.fixture(scope="module")
def hy4(tmp_path_factory):
    """`hy4(device, dtype, layer, ...)` is a layer and its model."""
    folder = tmp_path_factory.mktemp("hy4")
    models = write_hy4(folder, width=64)

    @functools.cache
    def load(device, dtype="float32", layer=1, **options):
        return fe.Layer.load(folder, layer, device=device, dtype=dtype, **options), models[layer]

    return load


def from_arrays(model, **options):
    given = {name: getattr(model, name) for name in (*OPTIONAL, "key_norm", "query_norm")}
    stacked = np.concatenate([model.key_weight, model.value_weight]).astype(np.float32)
    given |= {"table": model.table, "key_projection": stacked}
    given |= {"skipped_ids": np.array(model.skipped_ids, np.int64), "dtype": "float32"}
    return fe.Layer.from_arrays(
        multipliers=model.multipliers,
        head_sizes=model.sizes,
        token_map=model.token_map,
        pad_id=PAD,
        bias=np.concatenate([model.key_bias, model.value_bias]),
        epsilon=model.epsilon,
        **given | options,
    )


def in_chunks(place, layer, ids, hidden, ends):
    state = layer.new_state(len(ids))
    cuts = [slice(*pair) for pair in itertools.pairwise([0, *ends])]
    return np.concatenate(
        [place.call(layer, ids[:, c], hidden[:, c], state=state) for c in cuts], 1
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("placement", ["device", "host", "disk"])
@pytest.mark.parametrize("number", [1, 11], ids=["bf16", "fp8"])
def test_prompts_and_steps(place, hy4, rng, number, placement, dtype):
    layer, model = hy4(place.device, dtype, number, table=placement)
    ids, hidden = model.inputs(rng, (3, 37), dtype)
    np.testing.assert_array_equal(place.call(layer.row_ids, ids), model.row_ids(ids))
    assert_accurate(place.call(layer, ids, hidden), model, ids, hidden)
    assert_accurate(in_chunks(place, layer, ids, hidden, [33, 34, 35, 36, 37]), model, ids, hidden)
    layer.advise(place.put(ids))
    pending = layer.prefetch(place.put(ids))
    assert_accurate(layer.apply(pending, place.put(hidden)), model, ids, hidden)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", ODD_SHAPES)
def test_odd_shapes_whole_and_in_chunks(place, rng, tmp_path, shape, dtype):
    model = write_hy4(tmp_path, **ODD_SHAPES[shape])[11]
    layer = fe.Layer.load(tmp_path, 11, device=place.device, dtype=dtype)
    ids, hidden = model.inputs(rng, (3, 45), dtype)
    assert_accurate(place.call(layer, ids, hidden), model, ids, hidden)
    assert_accurate(in_chunks(place, layer, ids, hidden, [1, 3, 44, 45]), model, ids, hidden)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("shape", [(1, 1), (17, 1), (300, 1), (1, 1700), (70, 5)])
def test_sizes_of_a_call_in_place(place, hy4, rng, shape, dtype):
    layer, model = hy4(place.device, dtype)
    ids, hidden = model.inputs(rng, shape, dtype)
    ids[0, 0] = 3
    both = place.put(hidden.copy())
    assert layer(place.put(ids), both, out=both, state=layer.new_state(len(ids))) is both
    assert_accurate(both, model, ids, hidden)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "absent", [c for n in (1, 2, 3) for c in itertools.combinations(OPTIONAL, n)], ids="-".join
)
def test_each_is_optional(place, rng, absent, dtype):
    model = dataclasses.replace(hy4_model(hy4_config(), 2), **dict.fromkeys(absent))
    layer = from_arrays(model, device=place.device, dtype=dtype)
    ids, hidden = model.inputs(rng, (4, 20), dtype)
    assert_accurate(in_chunks(place, layer, ids, hidden, [19, 20]), model, ids, hidden)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("lengths", [[0, 1, 13, 2, 34], [1] * 50], ids=["prompts", "step"])
def test_masked_skipped_and_unowned_tokens_pass_through(place, hy4, rng, lengths, dtype):
    layer, model = hy4(place.device, dtype)
    ids, hidden = model.inputs(rng, 55, dtype, eos_share=0.2)
    batch = {"mask": rng.random(55) < 0.8, "cu_seqlens": np.cumsum([0, *lengths])}
    ids[~batch["mask"]] = rng.choice([-100, 2**40, PAD, 2**32 + PAD], (~batch["mask"]).sum())
    gates = place.put(np.ones((55, model.streams), np.float32))
    out = place.call(layer, ids, hidden, gates=gates, **batch)
    assert_accurate(out, model, ids, hidden, **batch)
    idle = ~batch["mask"] | np.isin(ids, model.skipped_ids) | (np.arange(55) >= 50)
    np.testing.assert_array_equal(out[idle], hidden[idle])
    np.testing.assert_array_equal(to_numpy(gates).any(1), ~idle)


def test_gates_lack_the_offsets(place, hy4, rng):
    layer, model = hy4(place.device)
    ids, hidden = model.inputs(rng, (2, 19))
    assert relative_error(place.call(layer.gates, ids, hidden), model.gates(ids, hidden)) < 1e-4


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_callers_rows_are_normalized_and_left_alone(place, hy4, rng, dtype):
    layer, model = hy4(place.device, dtype)
    ids, hidden = model.inputs(rng, (2, 21), dtype)
    row_ids = model.row_ids(ids)
    rows = place.call(layer.lookup, row_ids)
    np.testing.assert_array_equal(rows[row_ids >= 0], model.table[row_ids[row_ids >= 0]])
    other = dataclasses.replace(model, table=model.table[::-1])
    rows = np.where(row_ids[..., None] < 0, np.nan, other.table[row_ids]).astype(dtype)
    given = place.put(rows.copy())
    assert_accurate(place.call(layer, ids, hidden, rows=given), other, ids, hidden)
    pending = layer.prefetch(place.put(ids), rows=given)
    assert_accurate(layer.apply(pending, place.put(hidden)), other, ids, hidden)
    assert to_numpy(given).tobytes() == rows.tobytes()


def test_overlaid_rows_and_rows_of_zeros_are_normalized(place, tmp_path, rng):
    model = write_hy4(tmp_path)[11]
    added = rng.standard_normal((40, 96), np.float32)
    overlays = [
        fe.Overlay(np.arange(40), added),
        fe.Overlay(np.arange(40, 80), np.zeros_like(added), "replace"),
    ]
    layer = fe.Layer.load(tmp_path, 11, device=place.device, dtype="float32", overlay=overlays)
    model.table[:40] += added
    model.table[40:80] = 0
    ids, hidden = model.inputs(rng, (2, 40))
    assert_accurate(in_chunks(place, layer, ids, hidden, [39, 40]), model, ids, hidden)


@pytest.mark.devices("cpu", "cuda", "webgpu")
@pytest.mark.parametrize("tokens", [40, 600])
def test_fp8_codes_of_the_table_and_the_weights_do_not_bypass_the_norm(device, rng, tokens):
    model = hy4_model(hy4_config(width=128, row_width=64), 2)
    *table, model.table = fp8_blocks(model.table.shape, (1, 32), rng, -9)
    *weights, values = fp8_blocks((5 * 128, 4 * 64), (32, 32), rng, -9)
    model.key_weight, model.value_weight = np.split(values.astype(np.float64), [model.channels])
    stored = {"table": fe.Quantized(*table), "key_projection": fe.Quantized(*weights)}
    layer = from_arrays(model, device=device, dtype="bfloat16", **stored)
    ids, hidden = model.inputs(rng, (1, tokens), "bfloat16")
    assert_accurate(layer(ids, hidden), model, ids, hidden)

    model.table = table[0].astype(np.float32) / 512
    stored["table"] = fe.Quantized(table[0], scale=1 / 512)
    layer = from_arrays(model, device=device, dtype="bfloat16", projection="fp8", **stored)
    term = layer(ids, hidden).astype(np.float64) - hidden
    assert relative_error(term, model.term(ids, hidden)) < 2**-4  # of one e4m3 value


@pytest.mark.resident
@pytest.mark.parametrize("length", [1, 9])
def test_a_sequence_at_fault_is_nan_also_where_it_is_skipped(place, hy4, rng, length):
    layer, model = hy4(place.device)
    ids, hidden = model.inputs(rng, (3, length))
    ids[1] = PAD
    ids[1, -1] = model.vocab_size
    out = place.call(layer, ids, hidden, state=layer.new_state(3))
    with pytest.raises(ValueError, match=r"^input_ids: token \d+ is 50"):
        layer.check()
    assert np.isnan(out[1]).all()
    assert_accurate(out[::2], model, ids[::2], hidden[::2])


@pytest.mark.devices("cuda")
def test_a_graph_finds_the_skipped_tokens_of_each_replay(hy4, rng):
    layer, model = hy4("cuda")
    graph = Graph(functools.partial(layer, state=layer.new_state(4)), **idle_batch(layer, 4, 4))
    ids, hidden = model.inputs(rng, (4, 6), eos_share=0.3)
    batch = {"cu_seqlens": np.arange(5), "slots": np.arange(4)}
    outs = [graph(input_ids=ids[:, t], hidden=hidden[:, t], **batch) for t in range(6)]
    assert_accurate(np.stack(outs, 1), model, ids, hidden)


def test_past_ids_take_the_place_of_a_state(place, hy4, rng):
    layer, model = hy4(place.device)
    ids, hidden = model.inputs(rng, (9, 8), eos_share=0.3)
    first = place.call(layer, ids[:, :5], hidden[:, :5])
    rest = place.call(layer, ids[:, 5:], hidden[:, 5:], past_ids=ids[:, 3:5])
    assert_accurate(np.concatenate([first, rest], 1), model, ids, hidden)


@pytest.mark.parametrize("name", [*OPTIONAL, "skipped_ids"])
def test_a_saved_state_knows_its_layer(name):
    model = hy4_model(hy4_config(), 2)
    state = from_arrays(model).new_state(1)
    other = from_arrays(model, **{name: None}).new_state(1)
    with pytest.raises(ValueError, match="layer"):
        other.restore(0, state.save(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"row_norm": np.ones(96)}, "row_norm"),
        ({"value_norm": np.ones(25)}, "value_norm"),
        ({"stream_offsets": np.ones((24, 4))}, "stream_offsets"),
        ({"skipped_ids": np.array([50])}, "a skipped id is 50, but must be from 0 to 49"),
        ({"skipped_ids": np.arange(5)}, "skipped ids is 5, but must be from 0 to 4"),
        *(
            (
                dict.fromkeys(set(OPTIONAL) - {name})
                | {"conv": np.ones((96, 4)), "conv_norm": np.ones((4, 24))},
                f"{name}: a layer with a convolution",
            )
            for name in OPTIONAL
        ),
    ],
)
def test_refused(change, message):
    with pytest.raises(ValueError, match=message):
        from_arrays(hy4_model(hy4_config(), 2), **change)
