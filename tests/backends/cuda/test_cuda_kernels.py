"""The CUDA kernels that only large or aligned shapes reach, and checks that span several blocks."""

import dataclasses
import functools

import ml_dtypes
import numpy as np
import pytest
from support import (
    DTYPES,
    QWEN_PREFIX,
    Place,
    assert_accurate,
    qwen_model,
    qwen_tensors,
    relative_error,
    saved,
    to_numpy,
    to_torch,
    write_qwen,
    write_safetensors,
)

import flash_engram as fe

pytestmark = pytest.mark.devices("cuda")

GPU = Place("cuda", resident=True)
FP8 = "float8_e4m3fn"
TOKEN_COUNTS = (1, 7, 8, 9, 16, 17, 32, 33, 64, 65, 128, 130, 256, 257, 800, 1024)


def load(folder, model, dtype, **options):
    return fe.Layer.load(write_qwen(folder, model, dtype, FP8), device="cuda", **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "tokens", "misalign", "empty"),
    [
        pytest.param({"width": 40}, 14_000, 0, 0, id="narrow"),
        pytest.param({"width": 40, "order": 2, "streams": 3}, 14_000, 3, 0, id="unaligned-slots"),
        pytest.param({"width": 2560}, 700, 0, 0, id="real-width"),
        # These calls nearly fill their last tile, so that Hopper sums the gates in its GEMM.
        pytest.param({"width": 2560}, 1180, 0, 0, id="summed"),
        pytest.param({"width": 2048, "streams": 2}, 1950, 0, 0, id="summed-narrower"),
        pytest.param({"width": 264, "conv_kernel": 3}, 1180, 3, 0, id="summed-without-a-sweep"),
        # With as many sequences as tokens, the call is launched as one that decodes.
        pytest.param({"width": 40}, 14_000, 0, 14_100, id="narrow-padded"),
        pytest.param({"width": 8, "order": 5, "conv_kernel": 3}, 90, 0, 200, id="short-padded"),
        pytest.param({"width": 2560, "streams": 3}, 150, 0, 250, id="real-width-padded"),
    ],
)
def test_long_mixed_batch_in_place_and_what_follows_it(
    tmp_path, rng, shape, tokens, misalign, empty, dtype
):
    import torch

    model = qwen_model(**shape)
    layer = load(tmp_path, model, dtype)
    memory = torch.zeros((12, layer.state_bytes(2) + misalign), dtype=torch.uint8, device="cuda")
    state = layer.new_state(max_rollback=2, buffer=memory[:, misalign:])

    # Each sequence comes in three calls: a start, this long one, and a few tokens more.
    starts, ends = np.array([20, 5, 0, 11, 9]), np.full(5, 12)
    middles = np.array([tokens * 2 // 3, 1, 4, tokens // 3, 10])
    offsets = np.cumsum([0, *(starts + middles + ends)])
    ids, hidden = model.inputs(rng, offsets[-1], dtype)
    mask = rng.random(offsets[-1]) > 0.05
    out, slots = np.zeros_like(hidden), np.array([4, 0, 2, 1, 3])

    def pad(array, value):
        return np.pad(array, (0, empty), constant_values=value)

    def feed(firsts, lengths, slots, filler=0, **keywords):
        at = np.concatenate([np.arange(n) + a for a, n in zip(firsts, lengths, strict=True)])
        padded = np.concatenate([at, np.zeros(filler, int)])
        given = {"cu_seqlens": np.cumsum([0, *pad(lengths, 0)]), "slots": pad(slots, -1)}
        given["mask"] = mask[padded]
        x = GPU.put(hidden[padded])
        layer(GPU.put(ids[padded]), x, out=x, state=state, **GPU.put(given | keywords))
        out[at], passed = np.split(to_numpy(x), [len(at)])
        np.testing.assert_array_equal(passed, hidden[padded[len(at) :]])

    cuts, targets = np.array([middles[0] // 2, 0, 3, 2, 10]), np.array([5, 6, 7, 8, 9])
    feed(offsets[:-1], starts, slots)
    feed(
        offsets[:-1] + starts, middles, slots, filler=70, snapshot=(pad(targets, -1), pad(cuts, 0))
    )
    feed(offsets[:-1] + starts + middles, ends, slots)
    assert_accurate(out, model, ids, hidden, mask=mask, cu_seqlens=offsets)
    whole = out.astype(np.float64)
    feed(offsets[:-1] + starts + cuts, ends, targets)
    # Only these 60 tokens changed, by no more than a rounding of each.
    again = np.abs(out.astype(np.float64) - whole).max() / np.abs(whole).max()
    assert again < (1e-5 if dtype == "float32" else 2e-2)
    layer.check()


@pytest.mark.parametrize("prefetched", [False, True], ids=["whole", "prefetched"])
@pytest.mark.parametrize(
    ("shape", "count", "dtype"),
    [
        ({"width": 2560}, 5, "float32"),
        ({"width": 2560}, 70, "bfloat16"),
        ({"width": 264, "streams": 5, "order": 2, "conv_kernel": 2}, 300, "float16"),
        ({"width": 8, "streams": 1, "conv_kernel": 1}, 33, "float32"),
    ],
)
def test_decoding_in_place_round_the_ring(tmp_path, rng, shape, count, dtype, prefetched):
    """Each token replaces the oldest entry that its own convolution reads."""
    model, steps = qwen_model(**shape), 12
    layer = load(tmp_path, model, dtype)
    ids, hidden = model.inputs(rng, (count, steps), dtype)
    state, slots = layer.new_state(count), GPU.put(rng.permutation(count))
    arrays = [(GPU.put(ids[:, [t]]), GPU.put(hidden[:, [t]])) for t in range(steps)]
    for tokens, x in arrays:
        if prefetched:
            layer.apply(layer.prefetch(tokens, state=state, slots=slots), x, out=x)
        else:
            layer(tokens, x, out=x, state=state, slots=slots)
    layer.check()
    assert_accurate(np.concatenate([to_numpy(x) for _, x in arrays], 1), model, ids, hidden)


@pytest.mark.parametrize("tokens", [1000, 1024])
def test_the_gates_of_a_prompt(tmp_path, rng, tokens):
    """Hopper sums those of 1024 tokens in its GEMM."""
    model = qwen_model(width=520)
    ids, hidden = model.inputs(rng, (1, tokens), "float16")
    mask = rng.random(ids.shape) > 0.1
    layer = load(tmp_path, model, "float16")
    gates = GPU.put(np.full((1, tokens, model.streams), np.nan, np.float32))
    out = GPU.call(layer, ids, hidden, mask=mask, gates=gates)
    assert_accurate(out, model, ids, hidden, mask=mask)
    assert relative_error(gates, model.gates(ids, hidden, mask=mask)) < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_bad_token_stops_only_its_own_long_sequence(tmp_path, model, rng, dtype):
    layer = load(tmp_path, model, dtype)
    ids, hidden = model.inputs(rng, (3, 9000), dtype)
    ids[1, 7777] = -5
    state = layer.new_state(3)
    before = saved(state)
    out = GPU.call(layer, ids, hidden, state=state)
    with pytest.raises(ValueError, match=r"^input_ids: token 16777 is -5"):
        layer.check()
    assert np.isnan(out[1].astype(float)).all()
    assert_accurate(out[::2], model, ids[::2], hidden[::2])
    assert [a == b for a, b in zip(saved(state), before, strict=True)] == [False, True, False]
    assert (GPU.call(layer.row_ids, ids)[1] == -2).all()
    with pytest.raises(ValueError, match=r"^input_ids"):
        layer.check()


def test_a_slot_named_by_two_far_sequences(layer, model, rng):
    count, pair = 1500, [3, 1400]
    ids, hidden = model.inputs(rng, (count, 2))
    slots, state = rng.permutation(count), layer.new_state(count, 2)
    slots[1400] = slots[3]
    repeated = rf"entries 3 and 1400 are both {slots[3]}"
    new = state.save(slots[3])
    out = GPU.call(layer, ids, hidden, state=state, slots=slots)
    with pytest.raises(ValueError, match=repeated):
        layer.check()
    assert np.isnan(out[pair]).all()
    others = np.delete(np.arange(count), pair)
    assert_accurate(out[others], model, ids[others], hidden[others])

    source = state.save(slots[0])
    GPU.call(state.fork, np.full(count, slots[0]), slots)
    with pytest.raises(ValueError, match=repeated):
        layer.check()
    assert (state.save(slots[3]), state.save(slots[-1])) == (new, source)
    GPU.call(state.rollback, slots, np.ones(count, int))
    with pytest.raises(ValueError, match=repeated):
        layer.check()
    assert state.save(slots[-1]) == state.save(slots[0]) != source


@functools.cache
def with_fp8_weights(block, width):
    """A model whose weights are FP8 codes times a power of two for each block, and those two."""
    model, rng = qwen_model(width=width, row_width=192), np.random.default_rng(2)
    weights, stored = {}, {}
    for name in ("key", "value"):
        shape = getattr(model, f"{name}_weight").shape
        codes = rng.standard_normal(shape).astype(ml_dtypes.float8_e4m3fn)
        scales = 2.0 ** rng.integers(-6, -4, (shape[0] // block, shape[1] // block))
        weights[f"{name}_weight"] = codes.astype(float) * np.kron(scales, np.ones((block, block)))
        stored[f"{QWEN_PREFIX}{name}_proj.weight"] = codes
        stored[f"{QWEN_PREFIX}{name}_proj.weight_scale_inv"] = scales.astype(np.float32)
    return dataclasses.replace(model, **weights), stored


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width", [96, 256])
@pytest.mark.parametrize("kind", ["plain", "stored-fp8", "chosen-fp8"])
def test_every_way_of_projecting(tmp_path, rng, kind, width, dtype):
    """The weights are exact in FP8, so that choosing it must lose nothing either."""
    model, stored = with_fp8_weights(32, width)
    folder = write_qwen(tmp_path, model, dtype, FP8)
    if kind == "stored-fp8":
        write_safetensors(folder / "model.safetensors", qwen_tensors(model, dtype, FP8) | stored)
    options = {"projection": "fp8"} if kind == "chosen-fp8" else {}
    layer = fe.Layer.load(folder, device="cuda", dtype=dtype, **options)
    for tokens in TOKEN_COUNTS:
        ids, hidden = model.inputs(rng, (1, tokens), dtype)
        out = GPU.call(layer, ids, hidden)
        if kind == "chosen-fp8" and dtype == "float16":
            # FP8 tensor cores add with about 13 bits, which float16 can see.
            assert relative_error(out.astype(float) - hidden, model.term(ids, hidden)) < 5e-3
        else:
            assert_accurate(out, model, ids, hidden)


@pytest.mark.parametrize("tokens", [4, 100, 700])
def test_error_of_the_fp8_projection(tmp_path, rng, tokens):
    """Rounding a weight to three bits of mantissa moves it by 2.7% on average."""
    model = qwen_model(width=128, row_width=64)
    layer = load(tmp_path, model, "bfloat16", projection="fp8")
    ids, hidden = model.inputs(rng, (1, tokens), "bfloat16")
    found = GPU.call(layer, ids, hidden).astype(float) - hidden.astype(float)
    assert 0.015 < relative_error(found, model.term(ids, hidden)) < 0.05


def test_rows_at_any_address(layer, model, rng):
    import torch

    ids, hidden = model.inputs(rng, (2, 40))
    rows = to_torch(model.table[model.row_ids(ids)].astype(np.float32), "cuda")
    shifted = torch.empty(rows.numel() + 1, device="cuda")[1:].view(rows.shape).copy_(rows)
    assert_accurate(GPU.call(layer, ids, hidden, rows=shifted), model, ids, hidden)
