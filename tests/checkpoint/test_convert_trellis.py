"""Encoding trellis codes. No code of normal values has an error below 2^-bits."""

import dataclasses
import os
import signal
import subprocess
import time

import numpy as np
import pytest
from support import qwen_model, relative_error, write_qwen, write_safetensors
from support.command import command_line, engram
from support.deepseek import write_deepseek
from support.opening import assert_opens
from support.tables import rows_of
from support.trellis import EXL3_FILE, read_by_exllamav3, write_exl3_model

import flash_engram as fe

encoders = pytest.mark.devices("cpu", "cuda")


@pytest.fixture
def encode(tmp_path):
    """Gives a matrix's values after the round trip, and the report."""

    def run(matrix, bits, **options):
        write_safetensors(tmp_path / "matrix", {"m": np.float32(matrix)})
        report = fe.convert(
            tmp_path / "matrix",
            tmp_path / "codes",
            f"trellis{bits}",
            tensor="m",
            overwrite=True,
            **options,
        )
        return rows_of(tmp_path / "codes"), report

    return run


def centred(matrix):
    """With each row's negative, so that the bias is zero and takes none of the error away."""
    return np.concatenate([matrix, -matrix])


@encoders
@pytest.mark.parametrize("bits", range(2, 9))
def test_normal_rows(device, encode, rng, bits):
    matrix = centred(rng.standard_normal((25, 160), np.float32)) * np.float32(0.02)
    found, report = encode(matrix, bits, device=device)
    assert 1 < relative_error(found, matrix) * 2**bits < (1.12 if bits <= 5 else 1.2)
    assert report.relative_error == pytest.approx(relative_error(found, matrix), rel=1e-5)
    assert report.max_error == np.abs(found - matrix).max()
    assert report.target_table_bytes == 50 * (2 + 20 * bits)


@encoders
@pytest.mark.parametrize(("bits", "width"), [(2, 64), (4, 256), (4, 260), (3, 1008), (6, 504)])
def test_rings_of_any_width_close(device, encode, rng, bits, width):
    matrix = centred(rng.standard_normal((max(3, 400 // width), width), np.float32))
    found, _ = encode(matrix, bits, device=device)
    assert relative_error(found, matrix) < 1.5 * 2**-bits
    # A seam, of the ring or between two sweeps, would leave values that have nothing to do with it.
    assert np.abs(found - matrix).max() < 7 * 2**-bits


@encoders
@pytest.mark.parametrize(("bits", "width"), [(2, 8), (4, 4), (8, 2), (3, 16)])
def test_the_smallest_rings(device, encode, rng, bits, width):
    """They are far from the bound, since nearly all of such a ring is seam. The report says so."""
    matrix = centred(rng.standard_normal((50, width), np.float32))
    found, report = encode(matrix, bits, device=device)
    assert report.relative_error == pytest.approx(relative_error(found, matrix), rel=1e-5)
    assert report.relative_error < 0.9


@pytest.mark.devices("cuda")
@pytest.mark.parametrize("bits", [2, 3, 5, 8])
def test_many_batches_on_a_gpu(device, encode, rng, bits):
    matrix = rng.standard_normal((30_001, 160), np.float32)
    found, _ = encode(matrix, bits, device=device)
    errors = np.sqrt(np.mean((found - matrix) ** 2, 1) / np.mean(matrix**2, 1)) * 2**bits
    assert errors.mean() < (1.12 if bits <= 5 else 1.2)
    assert errors.max() < 2


@encoders
@pytest.mark.parametrize("bits", [2, 4])
def test_zeros_and_a_huge_value(device, encode, rng, bits):
    matrix = centred(rng.standard_normal((12, 160), np.float32))
    matrix[[3, 15]] = 0
    huge = rng.standard_normal((1, 160), np.float32)
    huge[0, 77] = 1e4
    found, _ = encode(np.concatenate([matrix, huge]), bits, device=device)
    assert not found[[3, 15]].any()
    assert relative_error(found[:-1], matrix) < 1.12 * 2**-bits  # no bias took up the huge value
    assert np.argmax(np.abs(found[-1])) == 77
    assert relative_error(found[-1], huge[0]) < 3.5 * 2**-bits


@pytest.mark.parametrize("size", [0, 1e-30, 1e-5, 3e4, 1e30])
def test_values_of_any_size(encode, rng, size):
    matrix = centred(rng.standard_normal((8, 64), np.float32)) * np.float32(size)
    found, _ = encode(matrix, 4)
    assert np.linalg.norm(np.float64(found - matrix)) <= 0.075 * np.linalg.norm(np.float64(matrix))


def test_a_row_may_be_twice_the_largest_value_from_its_bias(encode):
    matrix = np.full((40, 64), 32000.0)
    matrix[7] *= -1
    found, _ = encode(matrix, 8)
    assert relative_error(found[7], matrix[7]) < 4 * 2**-8


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_what_is_not_finite_is_refused_before_the_search(encode, tmp_path, bad):
    matrix = np.ones((200_000, 16))
    matrix[-2, 3] = bad
    with pytest.raises(
        fe.CheckpointError, match="row 199998 of the table has a NaN or an infinity"
    ):
        encode(matrix, 2)
    assert os.listdir(tmp_path) == ["matrix"]


def test_what_cannot_be_asked(encode):
    with pytest.raises(
        ValueError, match="trellis3 needs rows of a multiple of 16 elements, but these have 24"
    ):
        encode(np.ones((2, 24)), 3)
    with pytest.raises(ValueError, match="'trellis1' is unknown"):
        encode(np.ones((2, 32)), 1)
    with pytest.raises(ValueError, match="'reference' has no encoder"):
        encode(np.ones((2, 32)), 2, device="reference")


def with_head_means(rng):
    model = qwen_model(row_width=32, head_size=23)
    heads = np.searchsorted(model.offsets, np.arange(len(model.table)), "right") - 1
    means = 10 * rng.standard_normal((4, 32), np.float32)
    return dataclasses.replace(
        model, table=rng.standard_normal(model.table.shape, np.float32) + means[heads]
    ), heads


@encoders
@pytest.mark.foreign
@pytest.mark.parametrize("bits", [2, 5])
def test_exllamav3_reads_its_file(device, tmp_path, rng, bits):
    from safetensors.numpy import load_file

    model, heads = with_head_means(rng)
    write_qwen(tmp_path / "source", model, shards=3)
    path = write_exl3_model(tmp_path / "exl3", model) / EXL3_FILE
    engram(
        "convert", tmp_path / "source", path, "--table-type", f"trellis{bits}", "--device", device
    )
    theirs = read_by_exllamav3(path)
    assert_opens(tmp_path / "exl3", dataclasses.replace(model, table=theirs))
    assert np.std(theirs - model.table) < 1.2 * 2**-bits  # of the rows without their heads' means
    bias = load_file(path)[
        "model.language_model.layers.1.ple.ple_embedding.ngram_embedding.head_bias"
    ]
    means = [model.table[heads == head].mean(0) for head in range(4)]
    np.testing.assert_allclose(bias, means, rtol=2**-11, atol=1e-4)

    fe.convert(tmp_path / "exl3", tmp_path / EXL3_FILE)
    assert (tmp_path / EXL3_FILE).read_bytes() == path.read_bytes()


@pytest.mark.parametrize("table_type", [None, "fp8"])
def test_no_other_type_replaces_exllamav3s_file(tmp_path, model, table_type):
    write_qwen(tmp_path / "source", model)
    path = write_exl3_model(tmp_path / "exl3", model) / EXL3_FILE
    path.write_text("mine")
    with pytest.raises(ValueError, match="name a table_type from trellis2 to trellis8"):
        fe.convert(tmp_path / "source", path, table_type, overwrite=True)
    assert path.read_text() == "mine"


def test_exllamav3s_file_does_not_hide_its_source(model, checkpoint, tmp_path):
    fe.convert(checkpoint, tmp_path / "layer.safetensors")
    fe.convert(tmp_path, tmp_path / EXL3_FILE, "trellis2")
    assert_opens(tmp_path, model)
    (tmp_path / "layer.safetensors").unlink()
    assert fe.Table.load(tmp_path / EXL3_FILE).format == "trellis2"


def test_another_family(tmp_path):
    model = write_deepseek(tmp_path / "source")[1]
    with pytest.raises(ValueError, match="this name is for exllamav3's file"):
        fe.convert(tmp_path / "source", tmp_path / EXL3_FILE, "trellis6", layer=1)
    fe.convert(tmp_path / "source", tmp_path / "layer", "trellis6", layer=1)
    found = rows_of(tmp_path / "layer")
    assert relative_error(found, model.table) < 1.3 * 2**-6
    assert_opens(tmp_path / "layer", dataclasses.replace(model, table=found))


class Stop(Exception):
    pass


@pytest.fixture
def one_thread():
    """So that a small matrix takes several rounds."""
    fe.set_num_threads(1)
    yield
    fe.set_num_threads(0)


@pytest.mark.foreign
def test_a_stopped_conversion_goes_on(encode, tmp_path, rng, one_thread):
    matrix = rng.standard_normal((530, 128), np.float32)
    partial, totals = tmp_path / "codes.partial", []

    def stop(done, total):
        totals.append(total)
        if done > total / 2:
            with pytest.raises(ValueError, match="another conversion is writing it"):
                encode(matrix, 5)
            raise Stop

    write_safetensors(tmp_path / "copy", {"m": matrix})
    with pytest.raises(Stop):
        fe.convert(tmp_path / "copy", tmp_path / "codes", "trellis5", tensor="m", progress=stop)
    assert not (tmp_path / "codes").exists()
    with pytest.raises(fe.CheckpointError):
        fe.Table.load(partial)

    left = partial.read_bytes()
    for other, bits in [(matrix, 4), (np.roll(matrix, 1, 0), 5)]:
        with pytest.raises(
            ValueError, match=r"codes\.partial: this is left from a conversion of other"
        ):
            encode(other, bits)
    assert partial.read_bytes() == left

    fe.set_num_threads(2)
    found, report = encode(matrix, 5, progress=lambda done, total: totals.append(total))
    assert totals[-1] < totals[0] / 2
    assert not partial.exists()
    assert np.std(found - matrix, 1).max() < 1.5 * 2**-5
    assert report.relative_error == pytest.approx(relative_error(found, matrix), rel=1e-5)


@pytest.mark.foreign
def test_a_killed_command_goes_on(tmp_path, rng):
    matrix = rng.standard_normal((700, 128), np.float32)
    write_safetensors(tmp_path / "matrix", {"m": matrix})
    arguments = (
        "convert",
        tmp_path / "matrix",
        tmp_path / "codes",
        "--tensor=m",
        "--table-type=trellis5",
    )
    partial = tmp_path / "codes.partial"

    def rows_done():
        record = partial.read_bytes()[-56:] if partial.exists() else b""
        return int.from_bytes(record[8:16], "little")

    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    with subprocess.Popen([*one_core, *command_line(*arguments)]) as process:
        while process.poll() is None and rows_done() == 0:
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not (tmp_path / "codes").exists()
    assert "error introduced: 0.03" in engram(*arguments)
    assert np.std(rows_of(tmp_path / "codes") - matrix, 1).max() < 1.5 * 2**-5


def test_a_name_that_is_taken_at_the_end_loses_no_work(encode, tmp_path, rng):
    matrix = rng.standard_normal((20, 32), np.float32)
    target, partial, work = tmp_path / "codes", tmp_path / "codes.partial", []
    with pytest.raises(ValueError, match="this is a folder"):
        encode(matrix, 5, progress=lambda done, total: target.mkdir(exist_ok=True))
    with pytest.raises(fe.CheckpointError):
        fe.Table.load(partial)
    target.rmdir()
    found, report = encode(matrix, 5, progress=lambda done, total: work.append(done))
    assert max(work) < matrix.nbytes / 10
    assert report.relative_error == pytest.approx(relative_error(found, matrix), rel=1e-5)

    target.rename(partial)  # as a kill just before the renaming leaves it
    with pytest.raises(ValueError, match="a finished conversion that lacks only its name"):
        encode(matrix, 5)


def test_another_file_under_that_name_is_left_alone(encode, tmp_path):
    (tmp_path / "notes").write_text("mine")
    (tmp_path / "codes.partial").hardlink_to(tmp_path / "notes")
    with pytest.raises(ValueError, match="delete the file"):
        encode(np.ones((2, 32)), 2)
    assert (tmp_path / "codes.partial").read_text() == "mine"
