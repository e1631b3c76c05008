"""What surrounds a load: paths, progress, Ctrl-C, and the released model's constants."""

import copy
import io
import json
import pickle
import signal
from types import SimpleNamespace

import numpy as np
import pytest
from support import (
    QWEN_PREFIX,
    Hole,
    qwen_config,
    qwen_model,
    qwen_tensors,
    write_safetensors,
)

import flash_engram as fe
from flash_engram import _progress

RELEASED_TOKENS = [1000, 99999, 42, 248044, 7]
RELEASED_HEADS = [0, 7, 8, 15]
RELEASED_ROWS = [
    [1876085, 142751402, 178377549, 304819575],
    [4504090, 141591318, 172823072, 317510549],
    [5787553, 144507991, 169574801, 316674223],
    [17357680, 141775789, 164126361, 304040715],
    [2927653, 151352333, 167888935, 304994522],
]


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The released hash and 51 GB table, sparse, and with no stored constants or seed.

    Only the hidden state is narrow. Each row of RELEASED_ROWS is filled with its token's position.
    """
    folder, shard_rows = tmp_path_factory.mktemp("released"), 2_500_012
    model = qwen_model(width=2, heads_per_order=8, row_width=160, head_size=2)
    config = qwen_config(model, shards=128) | {
        "vocab_size": 248320,
        "eos_token_id": [248044, 248046],
        "ngram_vocab_size_base": 20_000_000,
        "make_ngram_vocab_size_divisible_by": 128,
    }
    (folder / "config.json").write_text(json.dumps(config))
    stem = QWEN_PREFIX + "ple_embedding.ngram_embedding."
    tensors = {name: t for name, t in qwen_tensors(model).items() if "ple_embedding" not in name}
    tensors[stem + "weight_scale"] = np.array([0.5], np.float32)
    for k in range(128):
        tensors[f"{stem}shard_{k}.weight"] = Hole((shard_rows, 160), "float8_e4m3fn")
    starts = write_safetensors(folder / "model.safetensors", tensors)
    with open(folder / "model.safetensors", "r+b") as file:
        for (position, _), row in np.ndenumerate(RELEASED_ROWS):
            file.seek(starts[f"{stem}shard_{row // shard_rows}.weight"] + row % shard_rows * 160)
            file.write(np.full(160, 2 * (position + 1), "float8_e4m3fn").tobytes())
    return folder


def test_rows_of_the_released_model(place, released):
    layer = fe.Layer.load(released, device=place.device, table="disk")
    assert layer.table_rows == 320_001_536
    rows = place.call(layer.row_ids, [RELEASED_TOKENS])[0][:, RELEASED_HEADS]
    assert rows.tolist() == RELEASED_ROWS
    expected = np.broadcast_to(np.arange(1, 6)[:, None, None], (5, 4, 160))
    np.testing.assert_array_equal(place.call(layer.lookup, rows), expected)


def test_paths(checkpoint, monkeypatch):
    monkeypatch.setenv("HOME", str(checkpoint.parent))
    for path in (str(checkpoint), checkpoint / "model.safetensors", f"~/{checkpoint.name}/"):
        assert fe.Layer.load(path, device="reference").layer == 1


def test_progress_reaches_the_size_of_the_table(checkpoint):
    seen = []
    layer = fe.Layer.load(
        checkpoint, device="reference", table="host", progress=lambda *at: seen.append(at)
    )
    assert seen == sorted(seen)
    assert seen[-1] == (layer.table_bytes, layer.table_bytes)


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_gets_a_line(checkpoint, monkeypatch, terminal):
    class Stream(io.StringIO):
        def isatty(self):
            return terminal

    monkeypatch.setattr(_progress, "_SECONDS_BETWEEN_LINES", 0)
    monkeypatch.setattr("sys.stderr", stream := Stream())
    fe.Layer.load(checkpoint, device="reference", table="host")
    assert stream.getvalue().endswith("100% of 0.0 GB\n") if terminal else not stream.getvalue()


def test_the_line_tells_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "time", SimpleNamespace(monotonic=iter([0, 60, 240]).__next__))
    with _progress.reporter(True, "Converting") as report:
        report(10**9, 4 * 10**9)
        report(4 * 10**9, 4 * 10**9)
    _, first, last = capsys.readouterr().err.removesuffix("\n").split("\r")
    assert first == "Converting:  25% of 4.0 GB, 0:03:00 left"
    assert last == "Converting: 100% of 4.0 GB".ljust(len(first))


def test_ctrl_c_and_errors_in_progress_stop_a_load(checkpoint):
    for exception, progress in [
        (KeyboardInterrupt, lambda done, total: signal.raise_signal(signal.SIGINT)),
        (ZeroDivisionError, lambda done, total: done / 0),
    ]:
        with pytest.raises(exception):
            fe.Layer.load(checkpoint, device="reference", table="host", progress=progress)


def test_copies_and_pickles(load):
    layer = load("reference")
    assert copy.deepcopy([layer])[0] is layer
    assert "device='reference'" in repr(layer)
    with pytest.raises(TypeError, match="load it again"):
        pickle.dumps(layer)
    with pytest.raises(TypeError, match="save and restore"):
        copy.copy(layer.new_state())
    assert type(pickle.loads(pickle.dumps(fe.DeviceError("x")))) is fe.DeviceError


def test_every_listed_device_loads(checkpoint):
    assert {"cpu", "reference"} <= set(fe.devices())
    # Other tests add WebGPU devices whose limits are too low on purpose.
    for name in (name for name in fe.devices() if not name.startswith("webgpu:")):
        assert fe.Layer.load(checkpoint, device=name).device.startswith(name)
