"""Where the plug-in keeps a large gathered initializer."""

import copy
import dataclasses
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from onnx.helper import make_node
from support import assert_accurate, qwen_model
from support.checkpoints import primes_from
from support.exported_graph import TABLE_SCALE, exported_graph, new_sequences
from support.onnx_tables import (
    INDICES,
    ROWS,
    TABLE_BYTES,
    WIDTH,
    SparseInitializer,
    fp8_gather,
    gather,
    save,
)
from support.onnxruntime_client import Client
from support.operators import (
    assert_same,
    has_onnxruntime,
    need_cuda_provider,
    session_options,
)

from flash_engram.onnxruntime import PROVIDER, library_path, session

pytestmark = [
    pytest.mark.devices("cpu"),
    pytest.mark.skipif(not has_onnxruntime(1, 31), reason="needs ONNX Runtime 1.31"),
    pytest.mark.filterwarnings("ignore:Specified provider"),
]
CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
ENTRY = "ep.flashengramexecutionprovider.table"


@pytest.fixture(params=["cpu", "custom", pytest.param("cuda", marks=pytest.mark.devices("cuda"))])
def providers(request):
    """Asking for CUDA where there is none gives its arrangement with the CPU's kernels."""
    if request.param == "cuda":
        need_cuda_provider()
    elif request.param == "custom" and CUDA in onnxruntime.get_available_providers():
        pytest.skip("the case of CUDA itself covers it")
    return [CPU] if request.param == "cpu" else [CUDA, CPU]


def start(path, providers=None, options=None, **more):
    options = options or session_options()
    options.log_severity_level = 2
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    return session(path, sess_options=options, providers=providers, **more)


def rows_of(session, indices=INDICES):
    return session.run(None, {"indices": indices})


def ours_in(session):
    parts = session.get_provider_graph_assignment_info()
    return {n.op_type for part in parts if part.ep_name == PROVIDER for n in part.get_nodes()}


def is_mapped(folder):
    """Whether ONNX Runtime holds the table."""
    with open("/proc/self/maps") as maps:
        return str(folder / "data.data") in maps.read()


@pytest.mark.parametrize(
    ("codes", "scales", "dtype", "block"),
    [
        ("float32", None, None, None),
        ("float16", None, None, None),
        ("bfloat16", None, None, None),
        ("float8_e4m3fn", (1, 1), "float16", 0),
        ("float8_e4m3fn", (ROWS, 1), "bfloat16", 0),
        ("float8_e4m3fn", (ROWS, 2), "float32", 128),
        ("float4_e2m1fn", (ROWS, 10), "float16", 16),
        ("float4_e2m1fn", (ROWS, 3), "float32", 64),
    ],
)
def test_onnxruntime_never_loads_a_table(tmp_path, providers, codes, scales, dtype, block):
    model, expected = gather(tmp_path, codes, scales, dtype, block_size=block)
    ours = start(save(model, tmp_path), providers, table="disk")
    assert_same(rows_of(ours), (expected,))
    assert ours_in(ours) == {model.graph.node[0].op_type} and not is_mapped(tmp_path)
    assert rows_of(ours, INDICES[:0])[0].shape == (0, 3, WIDTH)


@pytest.mark.parametrize(("table", "reads_the_file"), [("host", False), ("disk", True)])
def test_only_a_table_on_disk_needs_its_file(tmp_path, providers, table, reads_the_file):
    model, expected = gather(tmp_path, "float4_e2m1fn", (ROWS, 1), block_size=0)
    ours = start(save(model, tmp_path), providers, table=table)
    (tmp_path / "data.data").write_bytes(b"")
    if reads_the_file:
        with pytest.raises(Exception, match="data.data"):
            rows_of(ours)
    else:
        assert_same(rows_of(ours), (expected,))


@pytest.mark.parametrize(
    ("table", "rows", "is_ours"),
    [
        ("auto", ROWS, False),
        ("auto", (8 << 30) // WIDTH + 1, True),
        ("device", ROWS, False),
        ("disk", TABLE_BYTES // WIDTH, False),
    ],
)
def test_which_initializers_are_tables(tmp_path, table, rows, is_ours):
    model, _ = fp8_gather(tmp_path, rows)
    ours = start(save(model, tmp_path), table=table)
    assert is_mapped(tmp_path) != is_ours, ours


@pytest.mark.parametrize("index_type", ["int32", "int64"])
def test_an_index_out_of_range_is_treated_as_its_operator_says(tmp_path, index_type):
    def started(model):
        kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(index_type))
        model.graph.input[0].type.tensor_type.elem_type = kind
        return start(save(model, tmp_path), table="disk")

    indices = np.array([[77, ROWS, -ROWS - 1]], index_type)
    model, expected = fp8_gather(tmp_path)
    (found,) = rows_of(started(model), indices)
    assert_same((found[0, 0],), (expected[0, 0],))
    assert not found[0, 1:].any()
    with pytest.raises(Exception, match=f"entry 1 is {ROWS}, but must be from -{ROWS} to"):
        rows_of(started(gather(tmp_path, "float16")[0]), indices)


@pytest.mark.parametrize(
    ("codes", "scales", "block"),
    [("int4", (ROWS, 5), 32), ("float8_e5m2", (1, 1), 0), ("float8_e4m3fn", (1, 5), 32)],
)
def test_other_formats_are_gathered_on_the_host_too(tmp_path, providers, codes, scales, block):
    model, expected = gather(tmp_path, codes, scales, block_size=block)
    ours = start(save(model, tmp_path), providers, table="host")
    assert_same(rows_of(ours), (expected,))
    assert ours_in(ours) == {"GatherBlockQuantized"} and is_mapped(tmp_path)


def test_two_gathers_of_one_table_keep_their_own_scales(tmp_path, providers):
    model, expected = fp8_gather(tmp_path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros((1, 1), "f4"), "zero"))
    other = model.graph.node.add()
    other.CopyFrom(model.graph.node[0])
    other.input[2], other.output[0] = "zero", "nothing"
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("nothing"))
    found, nothing = rows_of(start(save(model, tmp_path), providers, table="disk"))
    assert_same((found,), (expected,))
    assert not np.nan_to_num(nothing).any()


def test_an_initializer_that_has_another_use_or_can_be_fed_is_no_table(tmp_path):
    model, expected = fp8_gather(tmp_path)
    fed = onnx.ModelProto.FromString(model.SerializeToString())
    fed.graph.input.append(onnx.helper.make_tensor_value_info("data", 17, (ROWS, WIDTH)))
    model.graph.node.append(make_node("Shape", ["data"], ["shape"]))
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("shape"))
    for each in model, fed:
        ours = start(save(each, tmp_path), table="disk")
        assert_same(rows_of(ours)[:1], (expected,))
        assert is_mapped(tmp_path)
        del ours


@pytest.mark.parametrize("suffix", [".weight", ".shard_0.weight", ".scales"])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_names_of_other_initializers_mean_nothing(tmp_path, suffix, is_scaled):
    model, expected = fp8_gather(tmp_path) if is_scaled else gather(tmp_path, "float16")
    codes = "float8_e4m3fn" if is_scaled else "float16"
    SparseInitializer(tmp_path, "data" + suffix, codes, (ROWS, WIDTH)).add_to(model)
    first, *rest = map(copy.deepcopy, model.graph.node)
    other = copy.deepcopy(first)
    other.input[0], other.output[0] = "data" + suffix, "zeros"
    del model.graph.node[:]
    model.graph.node.extend([other, first, *rest])
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info("zeros"))
    found, zeros = rows_of(start(save(model, tmp_path), table="disk"))
    assert_same((found,), (expected,))
    assert not zeros.any() and not is_mapped(tmp_path)


def move_gather_into_a_function(model):
    node, opsets = model.graph.node[0], list(model.opset_import)
    function = onnx.helper.make_function("local", "Rows", node.input, node.output, [node], opsets)
    model.functions.append(function)
    model.opset_import.add(domain="local", version=1)
    node.CopyFrom(make_node("Rows", list(node.input), list(node.output), domain="local"))


@pytest.mark.parametrize("suffix", [".weight", ".shard_0.weight", ".scales"])
def test_names_mean_nothing_to_a_gather_in_a_function(tmp_path, suffix):
    model, expected = gather(tmp_path, "float16")
    move_gather_into_a_function(model)
    SparseInitializer(tmp_path, "data" + suffix, "float16", (ROWS, WIDTH)).add_to(model)
    ours = start(save(model, tmp_path), table="disk")
    assert_same(rows_of(ours), (expected,))
    assert not is_mapped(tmp_path)


def test_the_scales_of_a_gather_in_a_function_are_not_guessed_from_names(tmp_path):
    model, _ = gather(tmp_path, "float8_e4m3fn", (ROWS, 1), block_size=0)
    move_gather_into_a_function(model)
    SparseInitializer(tmp_path, "data.weight_scale", "float32", (ROWS, 1)).add_to(model)
    with pytest.raises(Exception, match="data holds codes, but no gather of the main graph reads"):
        start(save(model, tmp_path), table="disk")


@pytest.mark.parametrize("rows", [1, ROWS])
def test_scales_that_the_program_replaces(tmp_path, rows):
    path = save(gather(tmp_path, "float8_e4m3fn", (rows, 1), block_size=0)[0], tmp_path)
    zeros = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((rows, 1), np.float32))
    options = session_options()
    options.add_external_initializers(["scales"], [zeros])
    if rows == 1:
        with pytest.raises(Exception, match="the file has another scale for it than the session"):
            start(path, options=options, table="disk")
    else:
        assert not np.nan_to_num(rows_of(start(path, options=options, table="disk"))[0]).any()


@pytest.mark.parametrize("name", ["data", "scales"])
def test_an_initializer_that_the_program_adds_comes_first(tmp_path, name):
    """On CUDA, ONNX Runtime itself passes over one that is on the host."""
    model, _ = fp8_gather(tmp_path) if name == "scales" else gather(tmp_path, "float16")
    zeros = np.zeros((1, 1), np.float32) if name == "scales" else np.zeros((ROWS, WIDTH), "f2")
    options, value = session_options(), onnxruntime.OrtValue.ortvalue_from_numpy(zeros)
    options.add_initializer(name, value)
    (found,) = rows_of(start(save(model, tmp_path), options=options, table="disk"))
    assert not np.nan_to_num(found).any()


def test_a_plain_gather_that_cannot_be_taken_is_named(tmp_path, capfd):
    model, expected = gather(tmp_path, "int8")
    assert_same(rows_of(start(save(model, tmp_path), table="disk")), (expected,))
    assert "The table 'data' is left to ONNX Runtime: it is not float32" in capfd.readouterr().err


def test_a_table_that_is_cut_short(tmp_path):
    path = save(fp8_gather(tmp_path)[0], tmp_path)
    (tmp_path / "data.data").write_bytes(bytes(100))
    with pytest.raises(Exception, match="the table 'data' cannot be opened: .*data.data"):
        start(path, table="disk")


def test_an_unknown_placement(tmp_path):
    path = save(fp8_gather(tmp_path)[0], tmp_path)
    with pytest.raises(ValueError, match="table: 'tape' is not one of 'auto', "):
        session(path, table="tape")
    with pytest.raises(Exception, match='table: "tape" is not one of "auto", '):
        start(path, [(PROVIDER, {"table": "tape"})])


def test_the_option_as_a_configuration_entry(tmp_path, providers):
    model, expected = fp8_gather(tmp_path)
    options = session_options()
    options.add_session_config_entry(ENTRY, "disk")
    ours = start(save(model, tmp_path), providers, options)
    assert_same(rows_of(ours), (expected,))
    assert ours_in(ours) == {"GatherBlockQuantized"} and not is_mapped(tmp_path)


def test_the_entry_makes_the_custom_operators_add_the_provider(tmp_path):
    model, expected = fp8_gather(tmp_path)
    options = session_options()
    options.add_session_config_entry(ENTRY, "disk")
    options.register_custom_ops_library(library_path())
    ours = onnxruntime.InferenceSession(save(model, tmp_path), options, enable_fallback=False)
    assert_same(rows_of(ours), (expected,))
    assert not is_mapped(tmp_path)


@pytest.mark.foreign
@pytest.mark.parametrize("way", ["add_provider", "add_custom_ops"])
def test_the_option_in_c(tmp_path, way):
    path = save(fp8_gather(tmp_path)[0], tmp_path)
    with Client(tmp_path) as client:
        for table in "device", "disk":

            def add(options, table=table):
                client.configure(options, ENTRY, table)
                getattr(client, way)(options)

            with client.session(path, add):
                assert is_mapped(tmp_path) == (table == "device")


class PlantedRows:
    """A model's table, of which each row is made up and planted when it is first read."""

    def __init__(self, initializer):
        self.initializer = initializer

    def __getitem__(self, ids):
        rows = [np.random.default_rng(row).standard_normal(WIDTH) * 32 for row in np.ravel(ids)]
        codes = self.initializer.plant(np.ravel(ids), np.array(rows, ml_dtypes.float8_e4m3fn))
        return codes.astype(np.float32).reshape(*np.shape(ids), WIDTH) * TABLE_SCALE


MEASURE = """
import json, sys
import numpy as np, onnxruntime
from flash_engram.onnxruntime import session

folder, providers = sys.argv[1], sys.argv[2:]
if providers[0] == "CUDAExecutionProvider" in onnxruntime.get_available_providers():
    onnxruntime.preload_dlls()
    # No more of the GPU than this, and float32 products.
    providers[0] = (providers[0], {"gpu_mem_limit": 1 << 29, "use_tf32": 0})
options = onnxruntime.SessionOptions()
options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
ours = session(f"{folder}/model.onnx", providers=providers, sess_options=options)
np.save(f"{folder}/output", ours.run(None, dict(np.load(f"{folder}/feeds.npz")))[0])
parts = ours.get_provider_graph_assignment_info()
(peak,) = [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")]
print(json.dumps({
    "host": int(peak) * 1024,
    "providers": {node.op_type: part.ep_name for part in parts for node in part.get_nodes()},
}))
"""


@pytest.mark.foreign
def test_the_layer_with_a_table_of_the_real_size(tmp_path, providers):
    sizes = primes_from(20_000_000, 16)
    small = qwen_model(heads_per_order=8, row_width=WIDTH)
    small = dataclasses.replace(small, sizes=sizes, offsets=np.cumsum(sizes) - sizes)
    graph = exported_graph(small)
    table = SparseInitializer(tmp_path, "table", "float8_e4m3fn", (320_001_536, WIDTH))
    table.add_to(graph)
    save(graph, tmp_path)
    model = dataclasses.replace(small, table=PlantedRows(table))
    ids, hidden = model.inputs(np.random.default_rng(0), (2, 9))
    np.savez(tmp_path / "feeds", **new_sequences(model, ids, hidden))
    for sequence, states in zip(ids, hidden, strict=True):
        model.term(sequence, states)  # plants its rows

    command = [sys.executable, "-c", MEASURE, tmp_path, *providers]
    report = json.loads(
        subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1]
    )
    assert_accurate(np.load(tmp_path / "output.npy").reshape(hidden.shape), model, ids, hidden)
    assert report["host"] < 2 << 30
    ran = report["providers"]
    assert ran["NGramHashMapping"] == ran["GatherBlockQuantized"] == PROVIDER
    rest = next(name for name in providers if name in onnxruntime.get_available_providers())
    assert ran["MatMul"] == rest and ran["EngramGate"] == (rest if CUDA in providers else PROVIDER)
