"""Where `engram run` writes: onto nothing that it reads, and all or nothing."""

import io
import os
import resource
import shutil
import subprocess

import numpy as np
import pytest
from support import assert_accurate, qwen_config, qwen_tensors
from support.command import command_line, engram, engram_error
from support.containers import onnx_export, write_gguf, write_onnx
from support.deepseek import write_deepseek
from support.formats import write_checkpoint

import flash_engram as fe

IDS = [5, 17, 2]


def assert_is_result(data, model):
    file = io.BytesIO(data)
    hidden = np.zeros((len(IDS), model.streams * model.width), np.float32)
    assert_accurate(np.load(file), model, np.array(IDS), hidden)
    assert file.read() == b""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def other_names(file, folder):
    """Every kind of path that means `file`. The links are made in `folder`."""
    links = folder / f"links to {file.name}"
    links.mkdir()
    os.link(file, links / "hard")
    (links / "soft").symlink_to(os.path.relpath(file, links))
    (links / "chain").symlink_to("soft")
    (links / "folder").symlink_to(file.parent)
    spelled = f"{file.parent}/../{file.parent.name}//./{file.name}"
    return [file, spelled, links / "hard", links / "chain", links / "folder" / file.name]


def write_source(kind, folder, model):
    """Gives the arguments that name the layer."""
    if kind == "indexed":
        other = {"model.layers.0.mlp.weight": np.ones(3, np.float32)}
        return [write_checkpoint(folder, qwen_config(model), qwen_tensors(model), other)]
    if kind == "tokenizer":
        write_deepseek(folder)
        return [folder, "--layer", 14]
    if kind == "token map":
        return [fe.synth(folder, family="deepseek", shape="small")]
    if kind == "onnx":
        return [write_onnx(folder, onnx_export(model), divided=True)]
    folder.mkdir()
    return [write_gguf(folder / "named by its hash", model)]


@pytest.mark.parametrize("kind", ["indexed", "tokenizer", "token map", "onnx", "gguf"])
def test_no_file_of_the_checkpoint_is_replaced(tmp_path, model, kind):
    folder = tmp_path / "source"
    run = ("run", *write_source(kind, folder, model), "--ids", 1)
    before = contents(folder)
    assert before
    for file in before:
        for flag, name in zip(["-o", "--report"] * 3, other_names(file, tmp_path), strict=False):
            assert "a file of the source" in engram_error(*run, flag, name)
    assert contents(folder) == before
    for _ in range(2):
        engram(*run, "-o", folder / "out.npy")


@pytest.mark.parametrize("name", ["tokenizer.json", "a.safetensors", "a.gguf", "a.onnx"])
def test_no_output_passes_for_a_file_of_the_checkpoint(checkpoint, tmp_path, name):
    folder = shutil.copytree(checkpoint, tmp_path / "source")
    (tmp_path / "link").symlink_to(folder / name)
    for output in (folder / name, tmp_path / "link"):
        assert "taken for a part of it" in engram_error("run", folder, "--ids", 1, "-o", output)
    assert not (folder / name).exists()


def test_no_input_is_replaced(checkpoint, model, tmp_path):
    files = {flag: tmp_path / flag[2:] for flag in ("--ids", "--hidden", "--tokenizer")}
    files["--ids"].write_text("1")
    files["--tokenizer"].write_text('{"model": {"vocab": {}}}')
    with files["--hidden"].open("wb") as file:
        np.save(file, np.zeros((1, model.streams * model.width), np.float32))
    before = contents(tmp_path)
    run = ("run", checkpoint, *(word for pair in files.items() for word in pair))
    for flag, file in files.items():
        for name in other_names(file, tmp_path):
            assert f"the file of {flag}" in engram_error(*run, "--report", name)
    with files["--ids"].open() as ids:
        piped = ("run", checkpoint, "--ids", "-", "-o", files["--ids"])
        assert "the file of --ids" in engram_error(*piped, stdin=ids)
    assert before.items() <= contents(tmp_path).items()


def test_the_outputs_need_a_file_each(checkpoint, tmp_path):
    (tmp_path / "old").touch()
    (tmp_path / "ahead").symlink_to("new")
    pairs = [("old", name) for name in other_names(tmp_path / "old", tmp_path)]
    for first, second in [*pairs, ("new", "./new"), ("new", "ahead"), ("/dev/stdout", "/dev/fd/1")]:
        run = ("run", checkpoint, "--ids", 1, "-o", first, "--report", second)
        assert "need a file each" in engram_error(*run, cwd=tmp_path)


@pytest.mark.parametrize("failing", ["out.npy", "page.html"])
def test_a_failed_write_keeps_both_old_files(checkpoint, tmp_path, failing):
    run = ("run", checkpoint, "--ids", 1, "-o", "out.npy", "--report", "page.html")
    engram(*run, cwd=tmp_path)
    size = (tmp_path / "out.npy").stat().st_size - (failing == "out.npy")
    for path in tmp_path.iterdir():
        path.write_text("old")

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    message = engram_error(*run, cwd=tmp_path, preexec_fn=limit)
    assert f"{failing}: cannot be written: File too large" in message
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old", "old"]


@pytest.mark.parametrize("exists", [True, False])
def test_output_through_a_link(checkpoint, model, tmp_path, exists):
    if exists:
        (tmp_path / "target").touch(0o600)
    (tmp_path / "out.npy").symlink_to("target")
    engram("run", checkpoint, "--ids", IDS, "-o", tmp_path / "out.npy", umask=0o022)
    assert_is_result((tmp_path / "target").read_bytes(), model)
    assert (tmp_path / "out.npy").is_symlink()
    assert (tmp_path / "target").stat().st_mode & 0o777 == (0o600 if exists else 0o644)


def test_output_into_a_pipe(checkpoint, model):
    line = command_line("run", checkpoint, "--ids", IDS, "-o", "/dev/stdout")
    assert_is_result(subprocess.run(line, capture_output=True, check=True).stdout, model)


def test_the_report_into_a_pipe_is_the_page_alone(checkpoint):
    page = engram("run", checkpoint, "--ids", IDS, "--report", "/dev/stdout")
    assert page.startswith("<!doctype html>")
    assert page.endswith("</html>\n")


@pytest.mark.parametrize("name", ["/dev/stdout", "/proc/self/fd/1", "log", "/dev/fd/{}"])
def test_a_descriptor_is_appended_to(checkpoint, model, tmp_path, name):
    (tmp_path / "log").write_bytes(b"earlier")
    with (tmp_path / "log").open("ab") as log:
        line = command_line("run", checkpoint, "--ids", IDS, "-o", name.format(log.fileno()))
        stdout = subprocess.DEVNULL if "{}" in name else log
        subprocess.run(line, stdout=stdout, pass_fds=[log.fileno()], cwd=tmp_path, check=True)
    written = (tmp_path / "log").read_bytes()
    assert written.startswith(b"earlier")
    assert_is_result(written.removeprefix(b"earlier"), model)


def test_outputs_that_cannot_be(checkpoint, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "read").touch()
    with (tmp_path / "read").open() as read:
        for name, cause in [
            (".", "is a folder"),
            ("loop", "symbolic links"),
            ("x" * 300, "too long"),
            ("/dev/stdin", "not open for writing"),
            ("/dev/fd/99", "not open for writing"),
        ]:
            run = ("run", checkpoint, "--ids", 1, "-o", name)
            assert cause in engram_error(*run, cwd=tmp_path, stdin=read)
