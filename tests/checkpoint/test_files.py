"""Files that change, vanish, are too many to hold open, or lie on a mount that cannot map them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import qwen_config, qwen_model, qwen_tensors, write_qwen
from support.containers import onnx_export, write_gguf, write_onnx
from support.formats import TABLE, dense_tensors, write_checkpoint
from support.opening import assert_opens
from support.tables import SparseTable

import flash_engram as fe


def write_inline_onnx(folder, proto):
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return folder / "model.onnx"


WRITERS = {
    "safetensors": lambda folder, model: write_qwen(folder, model) / "model.safetensors",
    "gguf": lambda folder, model: write_gguf(folder / "model.gguf", model),
    "onnx": lambda folder, model: write_onnx(folder, onnx_export(model)) / "engram.onnx.data",
    "inline": lambda folder, model: write_inline_onnx(folder, onnx_export(model)),
}


@pytest.fixture(params=WRITERS)
def weights(request, tmp_path, model):
    """The file with the table, in each container. It was written long ago."""
    if request.param in ("onnx", "inline"):
        pytest.importorskip("onnx")
    (tmp_path / "m").mkdir()
    path = WRITERS[request.param](tmp_path / "m", model)
    os.utime(path, (1e9, 1e9))
    return path


CHANGES = pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda path: os.truncate(path, path.stat().st_size - 1), "cut short"),
        (lambda path: path.write_bytes(bytes(path.stat().st_size)), "changed while in use"),
    ],
    ids=["truncated", "overwritten"],
)


@CHANGES
@pytest.mark.parametrize("job", ["load", "convert"])
def test_a_change_during_a_job_is_an_error(weights, tmp_path, change, message, job):
    once = [weights]
    options = {"progress": lambda done, total: once and change(once.pop()) and None}
    with pytest.raises(fe.CheckpointError, match=f"{weights.name}: .*{message}"):
        if job == "load":
            fe.Layer.load(weights.parent, table="host", **options)
        else:
            fe.convert(weights.parent, tmp_path / "layer.safetensors", "fp8", **options)
    assert [*tmp_path.iterdir()] == [weights.parent]


@CHANGES
def test_a_change_while_serving_spares_only_rows_in_memory(weights, model, change, message):
    on_disk, on_host = (fe.Layer.load(weights.parent, table=table) for table in ("disk", "host"))
    on_disk.lookup([1])
    change(weights)
    with pytest.raises(fe.CheckpointError, match=f"{weights.name}: .*{message}"):
        on_disk.lookup([2])
    np.testing.assert_array_equal(on_disk.lookup([1]), model.table[[1]])
    np.testing.assert_array_equal(on_host.lookup([2]), model.table[[2]])


def test_an_open_file_needs_no_name_and_is_not_mapped(weights, tmp_path, model):
    layer = fe.Layer.load(weights.parent, table="disk", cache_bytes=0)
    assert str(weights) not in Path("/proc/self/maps").read_text()
    (tmp_path / "new").write_bytes(b"the next release")
    for step in (
        lambda: weights.chmod(0o400),
        lambda: os.link(weights, tmp_path / "link"),
        lambda: (tmp_path / "new").replace(weights),
        (tmp_path / "link").unlink,
    ):
        step()
        np.testing.assert_array_equal(layer.lookup([5]), model.table[[5]])


def open_files(folder):
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    return {Path(link).name for link in links if link.startswith(str(folder))}


def test_only_the_tables_files_stay_open(tmp_path, model):
    table = {name: t for name, t in qwen_tensors(model).items() if name.startswith(TABLE)}
    write_checkpoint(tmp_path, qwen_config(model), dense_tensors(model), table)
    layer = fe.Layer.load(tmp_path, table="disk")
    assert open_files(tmp_path) == {"model-00002-of-00002.safetensors"}
    del layer
    assert not open_files(tmp_path)


def run_python(program, *arguments):
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("index", [True, False])
def test_more_files_than_descriptors(tmp_path, model, index):
    tensors = qwen_tensors(model, shards=100)
    shards = [{name: tensor} for name, tensor in tensors.items() if name.startswith(TABLE)]
    folder = tmp_path / "m"
    write_checkpoint(folder, qwen_config(model, shards=100), dense_tensors(model), *shards)
    if not index:
        (folder / "model.safetensors.index.json").unlink()
    (tmp_path / "current").symlink_to(folder)
    np.save(tmp_path / "table.npy", model.table)
    program = """
import os, resource, sys, numpy as np, flash_engram as fe
os.chdir(sys.argv[1])
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
table = np.load("table.npy")
fe.convert("current", "layer.safetensors")
layers = [fe.Layer.load("current", table=t, cache_bytes=0) for t in ("disk", "host", "device")]
layers.append(fe.Layer.load("layer.safetensors"))
os.remove("current")
os.chdir("/")
own = [open(os.devnull) for _ in range(32)]
for layer in layers:
    assert np.array_equal(layer.lookup(np.arange(len(table))), table)
"""
    run_python(program, tmp_path)


@pytest.mark.foreign  # a sanitizer reserves terabytes of addresses
def test_a_table_larger_than_the_address_space(tmp_path):
    table = SparseTable(tmp_path)
    table.plant([320_000_000])
    np.save(tmp_path / "row.npy", table[[320_000_000]])
    program = """
import resource, sys, numpy as np, flash_engram as fe
resource.setrlimit(resource.RLIMIT_AS, (16 << 30, 16 << 30))
layer = fe.Layer.load(sys.argv[1], threads=2)
assert layer.table == "disk"
assert np.array_equal(layer.lookup([320_000_000]), np.load(sys.argv[1] + "/row.npy"))
"""
    run_python(program, tmp_path)


def bytes_read_by(job):
    def so_far():
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    before = so_far()
    job()
    return so_far() - before


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel does not count reads")
def test_what_the_layer_does_not_need_is_not_read(tmp_path, model):
    onnx, large = pytest.importorskip("onnx"), np.zeros(8 << 20, np.uint8)
    proto = onnx_export(model)
    weight = onnx.numpy_helper.from_array(large, "lm_head")
    proto.graph.initializer.insert(0, weight)
    proto.graph.node.append(onnx.helper.make_node("Constant", [], ["c"], value=weight))
    proto.graph.node.append(onnx.helper.make_node("EPContext", [], ["e"], blob=large.tobytes()))
    path = write_inline_onnx(tmp_path, proto)
    assert_opens(path, model)
    assert bytes_read_by(lambda: fe.Layer.load(path)) < 2 << 20

    write_qwen(tmp_path / "wide", qwen_model(width=4096))  # 5 MB of projections
    assert bytes_read_by(lambda: fe.inspect(tmp_path / "wide")) < 1 << 20


@pytest.mark.skipif(not shutil.which("bindfs"), reason="needs bindfs")
def test_a_fuse_mount_with_direct_io(weights, tmp_path, model):
    mount = tmp_path / "mount"
    mount.mkdir()
    if subprocess.run(["bindfs", "-o", "direct_io", weights.parent, mount]).returncode != 0:
        pytest.skip("FUSE cannot be mounted here")
    try:
        for table in ("host", "disk"):
            assert_opens(mount, model, table=table)
        layer = fe.Layer.load(mount, table="disk")
        os.truncate(mount / weights.name, weights.stat().st_size - 1)
        with pytest.raises(fe.CheckpointError, match="cut short"):
            layer.lookup([0])
    finally:
        subprocess.run(["fusermount", "-uz", mount], check=True)
