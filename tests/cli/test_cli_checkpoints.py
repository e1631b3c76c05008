"""`engram inspect`, `synth`, `convert` and `bench`."""

import dataclasses
import json
import os
import pty
import re
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import assert_accurate, qwen_tensors, relative_error, write_qwen, write_safetensors
from support.command import command_line, engram, engram_error
from support.tables import SparseTable

import flash_engram as fe


def inspect(path):
    (layer,) = json.loads(engram("inspect", path, "--json"))["layers"]
    return layer


def test_inspect(checkpoint, model):
    rows, row_width = model.table.shape
    layer = inspect(checkpoint)
    assert (layer["streams"], layer["width"]) == (model.streams, model.width)
    assert (layer["table_rows"], layer["table_bytes"]) == (rows, rows * row_width * 4)
    text = engram("inspect", checkpoint)
    assert f"{model.streams} streams of {model.width}, float32" in text
    assert f"{rows:,} rows of {row_width}" in text


def test_a_bad_checkpoint_is_named(checkpoint, tmp_path):
    assert str(tmp_path / "absent") in engram_error("inspect", tmp_path / "absent")
    assert "77" in engram_error("inspect", checkpoint, "--layer", 77)


def test_version():
    assert engram("--version").strip() == fe.__version__


@pytest.mark.parametrize("family", ["qwen", "qwen4-35b", "deepseek", "hy4"])
def test_synth_follows_its_options(tmp_path, family):
    def synth(name, seed):
        options = ("--family", family, "--shape", "small", "--table-size", "3MB", "--seed", seed)
        engram("synth", tmp_path / name, *options)
        return {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}

    assert synth("first", 1) == synth("again", 1) != synth("other", 2)
    layer = inspect(tmp_path / "first")
    assert layer["table_bytes"] == pytest.approx(3e6, rel=0.2)
    assert (layer["conv_kernel"] == 0) == (family in ("deepseek", "hy4"))


def test_inspect_tells_which_formats_fit(tmp_path):
    SparseTable(tmp_path, head_size=2_000_000_000)
    layer = inspect(tmp_path)
    sizes = layer["converted_bytes"]
    assert (sizes["trellis2"], sizes["nvfp4"]) == (
        42 * layer["table_rows"],
        90 * layer["table_rows"],
    )
    assert re.search(r"\n +trellis2 +1\.34 TB +disk only\n +trellis3 ", engram("inspect", tmp_path))
    engram("synth", tmp_path / "small", "--shape", "small")
    assert re.search(r"\n +bf16 +2\S* MB +fits the .*RAM\n", engram("inspect", tmp_path / "small"))


def test_convert_reports_the_true_error(tmp_path):
    source, target = tmp_path / "source", tmp_path / "layer.safetensors"
    engram("synth", source, "--shape", "small", "--table-type", "bf16")
    printed = engram("convert", source, target, "--table-type", "nvfp4")
    rows = np.arange(inspect(source)["table_rows"])
    before, after = (fe.Layer.load(path, dtype="float32").lookup(rows) for path in (source, target))
    (error,) = re.findall(r"error introduced: (\S+)", printed)
    assert float(error) == pytest.approx(relative_error(after, before), rel=0.01)

    assert str(target) in engram_error("convert", source, target, "--table-type", "fp8")
    assert inspect(target)["table_format"] == "nvfp4"
    engram("convert", source, target, "--table-type", "fp8", "--overwrite")
    assert inspect(target)["table_format"] == "fp8"


def test_convert_merges_an_overlay_into_a_named_matrix(tmp_path):
    source, rows, target = (tmp_path / f"{name}.safetensors" for name in "abc")
    write_safetensors(source, {"embed.weight": np.ones((4, 8), np.float32)})
    fe.Overlay([2], np.full((1, 8), 0.5 + 2**-10)).save(rows)
    options = "--tensor", "embed", "--overlay", rows, "--table-type", "bf16"
    printed = engram("convert", source, target, *options)
    assert fe.Table.load(target).lookup(np.arange(4))[:, 0].tolist() == [1, 1, 1.5, 1]
    assert f"merged rows: {2**-10 / (0.5 + 2**-10):.3g} of their change" in printed


@pytest.mark.parametrize(("answer", "added"), [("yes", 1), ("no", 0)])
def test_zero_centered_norms(tmp_path, model, answer, added):
    """A convolution of two axes is no writer's mark, and a mean of 0.4 tells nothing."""
    names = ("key_norm", "query_norm", "conv_norm")
    stored = {name: getattr(model, name) - 0.6 for name in names}
    model = dataclasses.replace(model, **{name: stored[name] + added for name in names})
    tensors = qwen_tensors(dataclasses.replace(model, **{name: stored[name] + 1 for name in names}))
    (conv,) = (name for name in tensors if name.endswith("conv1d.weight"))
    source = write_qwen(tmp_path / "source", model)
    write_safetensors(source / "model.safetensors", tensors | {conv: model.conv})
    ids, hidden = model.inputs(np.random.default_rng(0), (9,))
    np.save(tmp_path / "h.npy", hidden)

    flag = ("--zero-centered-norms", answer)
    run = ("--ids", ids.tolist(), "--hidden", "h.npy", "-o", "out.npy", "--compare")
    assert flag[0] in engram_error("run", source, *run, cwd=tmp_path)
    engram("convert", source, tmp_path / "layer", *flag)
    for layer in ((source, *flag), ("layer",)):
        engram("run", *layer, *run, cwd=tmp_path)
        assert_accurate(np.load(tmp_path / "out.npy"), model, ids, hidden)
    engram("bench", source, *flag, "--decode", 1, "--prefill", 1, "--seconds", 0)
    assert "maybe" in engram_error("bench", source, flag[0], "maybe", status=2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("arguments", ["bench", "synth new --shape small --table-size 2GB"])
def test_a_signal_stops_long_work_and_leaves_no_file(tmp_path, arguments, number):
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        command_line(*arguments.split()),
        stderr=terminal,
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        os.close(terminal)
        shown = os.read(screen, 1000)
        process.send_signal(number)
    os.close(screen)
    assert re.search(rb"writing.* \[[# ]+\] +\d+%", shown)
    assert process.returncode == -number
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "call",
    [
        "fe.synth('.', family='deepseek', shape='small', progress=die)",
        "fe.convert('.', 'layer', 'nvfp4', overwrite=True, progress=die)",
    ],
)
def test_a_killed_writer_leaves_the_files_as_they_were(tmp_path, call):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no O_TMPFILE")
    engram("synth", tmp_path, "--shape", "small")
    (tmp_path / "layer").write_text("older")
    before = contents(tmp_path)
    die = "die = lambda done, total: done == total and os.kill(os.getpid(), 9)"
    line = [sys.executable, "-c", f"import os, flash_engram as fe; {die}; {call}"]
    assert subprocess.run(line, cwd=tmp_path).returncode == -signal.SIGKILL
    assert contents(tmp_path) == before


@pytest.mark.foreign
def test_bench_leaves_no_table_when_it_is_killed_in_the_load(tmp_path):
    screen, terminal = pty.openpty()
    line, environment = command_line("bench", "--table", "host"), {"TMPDIR": str(tmp_path)}
    with subprocess.Popen(line, stderr=terminal, env=os.environ | environment) as process:
        os.close(terminal)
        shown = b""
        while b"loading" not in shown:
            shown += os.read(screen, 1000)
        process.kill()
    os.close(screen)
    assert process.returncode == -signal.SIGKILL
    assert sum(path.lstat().st_size for path in tmp_path.rglob("*")) < 100_000


@pytest.mark.parametrize("limit", [100, 700_000])
def test_a_failed_synth_leaves_the_older_checkpoint(tmp_path, limit):
    """The second limit lets the config and the weights through, but not the token map."""
    engram("synth", tmp_path, "--shape", "small")
    before = contents(tmp_path)
    message = engram_error(
        *("synth", tmp_path, "--shape", "small", "--family", "deepseek", "--table-size", "100KB"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    assert "File too large" in message
    assert contents(tmp_path) == before


def test_convert_does_not_replace_a_link_to_a_stream(checkpoint, tmp_path):
    (tmp_path / "stdout").symlink_to("/proc/self/fd/1")
    line = command_line("convert", checkpoint, tmp_path / "stdout", "--overwrite")
    with (tmp_path / "log").open("w") as log:
        done = subprocess.run(line, stdout=log, stderr=subprocess.PIPE, text=True)
    assert "a stream, but must name a file" in done.stderr
    assert (tmp_path / "stdout").is_symlink()


def test_a_signal_is_not_lost_in_a_load_without_progress(tmp_path):
    engram("synth", tmp_path, "--shape", "small")
    with (tmp_path / "config.json").open("a") as config:
        config.write(" " * 30_000_000)  # so that the load takes long enough to be met

    def is_deferring(pid):
        (caught,) = re.findall(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
        return int(caught, 16) >> (signal.SIGTERM - 1) & 1

    line = command_line("bench", tmp_path, "--table", "disk", "--seconds", 3600)
    with subprocess.Popen(line, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + 5
            while not is_deferring(process.pid) and time.monotonic() < deadline:
                time.sleep(0.001)
            process.terminate()
            assert process.wait(timeout=60) == -signal.SIGTERM
        finally:
            process.kill()


def test_bench(checkpoint, device):
    options = ("--device", device, "--decode", "1,3", "--prefill", 20, "--seconds", 0, checkpoint)
    report = json.loads(engram("bench", "--json", *options))
    assert report["device"].startswith(device)
    cases = [(case["kind"], case["sequences"], case["tokens"]) for case in report["results"]]
    assert cases == [("decode", 1, 1), ("decode", 3, 3), ("prefill", 1, 20)]
    assert all(0 < c["p10_us"] <= c["median_us"] <= c["p90_us"] for c in report["results"])
    assert re.search(r"prefill +20 ", engram("bench", *options))
