"""Bad arguments: the right exception, a message with the values, and the state as it was."""

import numpy as np
import pytest
from support import saved, step, to_numpy, write_qwen

import flash_engram as fe

SLOTS, TOKENS, CHANNELS, VOCABULARY = 4, 9, 96, 100


def floats(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def ids_with(value):
    return np.array([1, 2, 3, 4, value, 6, 7, 8, 9])


def good_call():
    return {
        "input_ids": ids_with(5),
        "hidden": floats(TOKENS, CHANNELS),
        "cu_seqlens": [0, 3, 7, 9],
        "slots": [2, 0, 1],
    }


# Every device refuses these at once.
BAD_FORMS = [
    ("input_ids", None, (ValueError, TypeError), "required"),
    ("input_ids", floats(TOKENS), TypeError, "float32.*int32 or int64"),
    ("input_ids", np.ones(TOKENS, np.int16), TypeError, "int16"),
    ("input_ids", np.ones((3, 3), int), ValueError, r"\(3, 3\).*with cu_seqlens"),
    ("input_ids", "text", TypeError, "str"),
    ("hidden", None, TypeError, "None"),
    ("hidden", floats(TOKENS, 24), ValueError, r"has 24 elements.*needs 96 \(4 streams of 24\)"),
    ("hidden", floats(TOKENS, 24, 4), ValueError, r"\(9, 24, 4\).*\(9, 4, 24\)"),
    ("hidden", floats(8, CHANNELS), ValueError, r"\(8, 96\).*\(9, 96\)"),
    ("hidden", floats(TOKENS, CHANNELS, dtype=np.float16), TypeError, "float16.*float32"),
    ("hidden", floats(TOKENS, CHANNELS, dtype=np.float64), TypeError, "float64.*float32"),
    ("out", floats(TOKENS, 4, 24), ValueError, r"\(9, 4, 24\).*\(9, 96\)"),
    ("out", floats(TOKENS, CHANNELS, dtype=np.float16), TypeError, "float16"),
    ("gates", floats(TOKENS, 3), ValueError, r"\(9, 3\).*\(9, 4\)"),
    ("cu_seqlens", [], ValueError, r"\(0\)"),
    ("cu_seqlens", [0.0, 3.0, 7.0, 9.0], TypeError, "float64"),
    ("slots", [0, 1], ValueError, r"\(2\).*\(3\)"),
    ("slots", [True, False, True], TypeError, "bool"),
    ("mask", np.ones(8, bool), ValueError, r"\(8\).*\(9\)"),
    ("has_state", [1], ValueError, r"\(1\).*\(3\)"),
    ("past_lengths", [1], ValueError, r"\(1\).*\(3\)"),
    ("past_lengths", [1.0, 1.0, 1.0], TypeError, "float64"),
    ("past_ids", np.ones((3, 3), int), ValueError, r"\(3, 3\).*\(3, 2\)"),
    ("snapshot", ([3], [1]), ValueError, r"\(1\).*\(3\)"),
    ("snapshot", ([3, -1, -1], None), ValueError, "required"),
    ("snapshot", 3, TypeError, "pair"),
    ("rows", floats(TOKENS, 4, 15), ValueError, r"\(9, 4, 15\).*\(9, 4, 16\)"),
    ("state", "state", TypeError, "str"),
]

# A GPU flags these if the values live on it. The last field lists the sequences that go on; the
# others give NaN.
BAD_VALUES = [
    ("input_ids", ids_with(VOCABULARY), "4 is 100.*of 100", [0, 2]),
    ("input_ids", ids_with(-1), "4 is -1", [0, 2]),
    ("input_ids", ids_with(2**32 + 5), "4 is 4294967301", [0, 2]),
    ("past_ids", [[1, 2], [1, 2], [VOCABULARY, 2]], "4 is 100", [0, 1]),
    ("past_lengths", [12, 2, -1], "2 is -1", [0, 1]),
    ("past_lengths", [12, 2, 2**32 + 7], "2 is 4294967303", [0, 1]),
    ("cu_seqlens", [1, 3, 7, 9], "is 1, but must be 0", []),
    ("cu_seqlens", [0, 7, 3, 9], "is 3.*the 7 before", []),
    ("cu_seqlens", [0, 3, 7, 10], "is 10.*9 tokens", []),
    ("cu_seqlens", [0, -(2**40), 7, 9], "is -1099511627776", []),
    ("slots", [2, SLOTS, 1], "1 is 4.*4 slots", [0, 2]),
    ("slots", [2, 2**32, 1], "1 is 4294967296", [0, 2]),
    ("slots", [2, 0, 2], "both 2", [1]),
    ("snapshot", ([-1, SLOTS, -1], [0, 1, 0]), "1 is 4.*4 slots", [0, 2]),
    ("snapshot", ([-1, 3, -1], [0, 5, 0]), "1 is 5.*4 tokens", [0, 2]),
    ("snapshot", ([-1, 3, -1], [0, -1, 0]), "1 is -1", [0, 2]),
    ("snapshot", ([-1, 0, -1], [0, 1, 0]), "slot 0", [0, 2]),
    ("snapshot", ([3, 3, -1], [1, 1, 0]), "slot 3", [2]),
]

BAD_EDITS = [
    ("reset", ([SLOTS],), "slots: .*is 4.*4 slots"),
    ("fork", ([SLOTS], [0]), "sources: .*is 4"),
    ("fork", ([0], [SLOTS]), "targets: .*is 4"),
    ("fork", ([0, 1], [2, 2]), "targets: .*both 2"),
    ("fork", ([0, 1], [2]), r"targets: .*\(1\).*\(2\)"),
    ("rollback", ([SLOTS], [1]), "slots: .*is 4"),
    ("rollback", ([3, 3], [1, 1]), "slots: .*both 3"),
    ("rollback", ([3], [4]), "counts: .*is 4.*0 to .*3"),
    ("rollback", ([0], [3]), "counts: .*is 3.*0 to 2"),
    ("rollback", ([3], [-1]), "counts: .*is -1"),
    ("rollback", ([0, 1], [1]), r"counts: .*\(1\).*\(2\)"),
    ("save", (SLOTS,), "slot: 4"),
    ("save", (-1,), "slot: -1"),
]


def numbered(cases):
    return [pytest.param(*case, id=f"{case[0]}-{i}") for i, case in enumerate(cases)]


@pytest.fixture
def state(layer, texts):
    """Slot 0 has seen two tokens, and the others more than can be rolled back."""
    state = layer.new_state(SLOTS, max_rollback=3)
    step(state, [(slot, texts.new(2 + 5 * slot)) for slot in range(SLOTS)])
    return state


@pytest.mark.parametrize(("name", "value", "exception", "message"), numbered(BAD_FORMS))
def test_wrong_shape_or_type(place, layer, state, name, value, exception, message):
    before = saved(state)
    with pytest.raises(exception, match=f"^{name}.*{message}"):
        place.call(layer, **{"state": state, **good_call(), name: value})
    assert saved(state) == before


@pytest.mark.parametrize("halves", [False, True], ids=["whole", "prefetched"])
@pytest.mark.parametrize(("name", "value", "message", "others"), numbered(BAD_VALUES))
def test_wrong_value(place, layer, state, name, value, message, others, halves):
    def call(hidden, **batch):
        if halves:
            return layer.apply(layer.prefetch(**batch), hidden)
        return layer(hidden=hidden, **batch)

    good, before = good_call(), saved(state)
    error = pytest.raises(ValueError, match=f"^{name}: .*{message}")
    if not place.resident:
        with error:
            place.call(call, state=state, **{**good, name: value})
        assert saved(state) == before
        return

    out = place.call(call, state=state, **{**good, name: value})
    with error:
        layer.check()
    layer.check()
    after = saved(state)
    for slot, data in enumerate(before):
        state.restore(slot, data)
    if name == "past_ids":
        good[name] = value
    good["slots"] = [slot if b in others else -1 for b, slot in enumerate(good["slots"])]
    expected = place.call(call, state=state, **good)
    expected[np.repeat(np.array(good["slots"]) < 0, np.diff(good["cu_seqlens"]))] = np.nan
    np.testing.assert_array_equal(out, expected)
    assert after == saved(state)


@pytest.mark.parametrize(
    ("past", "message"), [(13, "is 13.*only 12 tokens"), (8, "is 8.*as far as 9")]
)
def test_a_past_length_that_the_slot_cannot_reach(place, layer, state, past, message):
    """The count is in the slot, so on a GPU it is a kernel that finds this."""
    before, out = saved(state), place.put(floats(TOKENS, CHANNELS))
    with pytest.raises(ValueError, match=f"^past_lengths: entry 0 {message}"):
        place.call(layer, state=state, past_lengths=[past, 2, 7], out=out, **good_call())
        layer.check()
    on_gpu = place.device not in ("reference", "cpu")
    assert np.isnan(to_numpy(out)).any(-1).tolist() == [on_gpu] * 3 + [False] * 6
    assert [a != b for a, b in zip(saved(state), before, strict=True)] == [on_gpu] * 2 + [False] * 2


@pytest.mark.parametrize(("edit", "arguments", "message"), numbered(BAD_EDITS))
def test_wrong_edit(place, layer, state, edit, arguments, message):
    before = saved(state)
    with pytest.raises(ValueError, match=f"^{message}"):
        place.call(getattr(state, edit), *arguments)
        layer.check()
    assert saved(state) == before


@pytest.mark.devices("reference", "cpu")
def test_one_wrong_entry_stops_the_whole_edit(layer, state):
    before = saved(state)
    for edit, arguments in [
        (state.reset, ([0, SLOTS],)),
        (state.fork, ([0, 1], [3, SLOTS])),
        (state.rollback, ([3, 0], [1, 3])),
    ]:
        with pytest.raises(ValueError, match="entry 1"):
            edit(*arguments)
    assert saved(state) == before


@pytest.mark.parametrize("row", [-2, 10**6])
def test_row_outside_the_table(place, layer, row):
    with pytest.raises(ValueError, match=f"^row_ids: entry 1 is {row}"):
        place.call(layer.lookup, [0, row])
        layer.check()


def test_arguments_that_need_a_state(layer):
    given = {"slots": [0], "has_state": [1], "past_lengths": [1], "snapshot": ([0], [0])}
    for name, value in given.items():
        with pytest.raises(ValueError, match=f"^{name}.*needs a state"):
            layer([[1]], floats(1, 1, CHANNELS), **{name: value})
    with pytest.raises(ValueError, match=r"^state: it has 1 slots.*2 sequences"):
        layer([[1], [2]], floats(2, 1, CHANNELS), state=layer.new_state(1))


def test_a_convolution_cannot_go_on_from_past_ids_alone(layer):
    with pytest.raises(ValueError, match=r"^past_ids: .*9 tokens back"):
        layer([[1]], floats(1, 1, CHANNELS), past_ids=[[2, 3]])


def test_an_unknown_keyword_is_refused_by_name(layer):
    with pytest.raises(TypeError, match=r"^past_length: "):
        layer([[1]], floats(1, 1, CHANNELS), past_length=[0])


def test_state_of_another_layer(layer, load):
    with pytest.raises(ValueError, match=r"^state: .*another layer"):
        layer([[1]], floats(1, 1, CHANNELS), state=load("reference", "float16").new_state())


def test_a_shard_needs_the_rows(checkpoint, device):
    shard = fe.Layer.load(checkpoint, device=device, dtype="float32", shard=(1, 2))
    message = f"^rows: .*{shard.held_rows} of the table's {shard.table_rows}"
    with pytest.raises(ValueError, match=message):
        shard([[1]], floats(1, 1, CHANNELS))
    with pytest.raises(ValueError, match=message):
        shard.prefetch([[1]])


@pytest.mark.parametrize("hidden", [None, "text"])
def test_gates_of_what_is_no_array(load, hidden):
    with pytest.raises(TypeError, match=r"^hidden: "):
        load("reference").gates([[1]], hidden)


def test_out_that_overlaps_hidden(place, layer):
    memory = place.put(floats(1, 3, CHANNELS))
    with pytest.raises(ValueError, match=r"^out: .*overlaps hidden"):
        layer([[1, 2]], memory[:, :2], out=memory[:, 1:])


@pytest.mark.parametrize("start", [0, 4])
@pytest.mark.parametrize("name", ["hidden", "out"])
def test_gates_that_overlap_an_activation(place, layer, name, start):
    arrays = {key: place.put(floats(1, 1, CHANNELS)) for key in ("hidden", "out")}
    gates = arrays[name][:, :, start : start + layer.streams]
    with pytest.raises(ValueError, match=rf"^gates: it overlaps {name} .* {4 * start} bytes"):
        layer([[1]], arrays["hidden"], out=arrays["out"], gates=gates)


@pytest.mark.parametrize(
    ("arguments", "exception", "message"),
    [
        ({"slots": 0}, ValueError, "slots: 0"),
        ({"slots": 0, "buffer": np.zeros((2, 9999), np.uint8)}, ValueError, "slots: 0"),
        ({"slots": -1}, ValueError, "slots: -1"),
        ({"slots": 2**70}, ValueError, "slots: 1180591620717411303424"),
        ({"slots": 2.0}, TypeError, "slots: 2.0"),
        ({"max_rollback": -1}, ValueError, "max_rollback: -1"),
        ({"max_rollback": 2**31 - 1}, ValueError, "max_rollback: 2147483647"),
        ({"buffer": np.zeros((2, 16), np.uint8)}, ValueError, "buffer: a row has 16 bytes"),
        ({"buffer": np.zeros(9999, np.uint8)}, ValueError, r"buffer: .*\(9999\)"),
        ({"buffer": np.zeros((2, 9999), np.uint8)[:, ::2]}, ValueError, "buffer: the strides"),
        ({"buffer": np.zeros((2, 9999), np.uint8), "slots": 3}, ValueError, "buffer: .*2 rows"),
        ({"buffer": np.broadcast_to(np.uint8(0), (2, 9999))}, ValueError, "buffer: .*read-only"),
    ],
)
def test_wrong_new_state(load, arguments, exception, message):
    with pytest.raises(exception, match=f"^{message}"):
        load("reference").new_state(**arguments)


@pytest.mark.devices("cuda", "webgpu")
def test_host_buffer_for_a_gpu(layer):
    with pytest.raises(ValueError, match=r"^buffer: it is on the host"):
        layer.new_state(buffer=np.zeros((1, layer.state_bytes()), np.uint8))


@pytest.mark.devices("cuda")
def test_gpu_array_for_the_cpu(load):
    import torch

    with pytest.raises(ValueError, match=r"^hidden: .*cuda:0"):
        load("cpu")([[1]], torch.ones(1, 1, CHANNELS, device="cuda"))


@pytest.mark.parametrize(
    ("arguments", "exception", "message"),
    [
        ({"device": "tpu"}, ValueError, "device: 'tpu'"),
        ({"device": "cuda:x"}, ValueError, "device: 'cuda:x'"),
        ({"device": "cuda:99"}, fe.DeviceError, "cuda:99"),
        ({"device": "cpu\0x"}, ValueError, "device: .*null"),
        ({"dtype": "float8"}, ValueError, "dtype: 'float8'"),
        ({"dtype": np.float64}, ValueError, "dtype: float64"),
        ({"table": "tape"}, ValueError, "table: .tape."),
        ({"table": None}, TypeError, "table: None"),
        ({"projection": "fp4"}, ValueError, "projection: 'fp4'"),
        ({"layer": 0}, ValueError, "layer.*0.*1"),
        ({"layer": "1"}, TypeError, "layer: '1'"),
        ({"threads": -1}, ValueError, "threads: -1"),
        ({"shard": (2, 2)}, ValueError, "shard: .*2"),
        ({"shard": 1}, TypeError, "shard: 1"),
        ({"cache_bytes": -1}, ValueError, "cache_bytes: -1"),
        ({"progress": "yes"}, TypeError, "progress: 'yes'"),
    ],
)
def test_wrong_load_argument(checkpoint, arguments, exception, message):
    with pytest.raises(exception, match=message):
        fe.Layer.load(checkpoint, **{"device": "reference", **arguments})


def test_path_that_is_not_there(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        fe.Layer.load(tmp_path / "nowhere\udcff", device="reference")
    with pytest.raises(TypeError, match=r"^path: None"):
        fe.Layer.load(None)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
@pytest.mark.parametrize("damage", ["missing", "empty", "halved"])
def test_damaged_file(model, tmp_path, name, damage):
    path = write_qwen(tmp_path, model) / name
    data = path.read_bytes()
    path.unlink()
    if damage != "missing":
        path.write_bytes(data[: len(data) // 2 if damage == "halved" else 0])
    with pytest.raises(fe.CheckpointError, match=path.suffix if damage == "missing" else name):
        fe.Layer.load(tmp_path, device="reference")
