"""Holds bindings/onnxruntime/abi.hpp to the installed release.

That release has no header and no symbols, so a function can be known only by what it does. Here the
plug-in gets tables that hold nothing but its declared positions, each leading to the real function.
It must call every one of them, in sessions whose results are known.
"""

import ctypes
import mmap
import re
from pathlib import Path

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema
from support import assert_accurate
from support.exported_graph import exported_graph, new_sequences
from support.onnx_tables import INDICES, fp8_gather, save
from support.onnxruntime_client import Client, Word
from support.operator_cases import full_cases
from support.operators import assert_same, has_onnxruntime

pytestmark = [
    pytest.mark.devices("cpu"),
    pytest.mark.foreign,
    pytest.mark.skipif(not has_onnxruntime(1, 32), reason="needs ONNX Runtime 1.32"),
]

HEADER = (Path(__file__).parents[3] / "bindings/onnxruntime/abi.hpp").read_text()
VERSION = int(re.search(r"kApiVersion = (\d+)", HEADER)[1])
DECLARED = {
    name: (table, int(position), len(types.split(",")) - 1)
    for table, position, types, name in re.findall(
        r"^constexpr (Core|ForEps)<(\d+),([^>]*)>\s+(\w+);", HEADER, re.MULTILINE
    )
}


class Recorder:
    """Stands between a client's ONNX Runtime and its plug-in."""

    def __init__(self, client):
        self.called, self.first_names, self._kept = set(), set(), []
        ep_table = client.call(DECLARED["GetEpApi"][1])
        self._real = {"Core": client.table, "ForEps": ctypes.cast(ep_table, ctypes.POINTER(Word))}
        self._ours = {table: (Word * 512)() for table in self._real}
        for name, (table, position, count) in DECLARED.items():
            self._ours[table][position] = self._callback(count, self._passing_on(name))
        # ONNX Runtime asks for a table too, but of its own version.
        get_real, ours = ctypes.CFUNCTYPE(Word, Word)(client.base[0]), self._ours["Core"]
        client.base[0] = self._callback(
            1,
            lambda version: (
                ctypes.addressof(ours) if version % 2**32 == VERSION else get_real(version)
            ),
        )
        # A provider gets ONNX Runtime's own base, which is a constant of the client's copy.
        page = ctypes.addressof(client.runtimes_base) // mmap.PAGESIZE * mmap.PAGESIZE
        writable = mmap.PROT_READ | mmap.PROT_WRITE
        assert ctypes.CDLL(None).mprotect(Word(page), Word(mmap.PAGESIZE), writable) == 0
        client.runtimes_base[0] = client.base[0]
        client.recorder = self

    def _callback(self, count, function):
        self._kept.append(ctypes.CFUNCTYPE(Word, *[Word] * count)(function))
        return ctypes.cast(self._kept[-1], ctypes.c_void_p).value

    def _note_first_name(self, kind, node):
        """The plug-in asks only for the name of an array that it lacks, and a build of the release
        may have none."""
        name, size = ctypes.create_string_buffer(64), Word(64)
        function = self._passing_on(f"KernelInfo_Get{kind}Name")
        function(node, 0, ctypes.addressof(name), ctypes.addressof(size))
        self.first_names.add((kind, name.value))

    def _passing_on(self, name):
        table, position, count = DECLARED[name]
        real = ctypes.CFUNCTYPE(Word, *[Word] * count)(self._real[table][position])

        def function(*arguments):
            self.called.add(name)
            if counted := re.fullmatch(r"KernelInfo_Get(Input|Output)Count", name):
                self._note_first_name(counted[1], arguments[0])
            return (
                ctypes.addressof(self._ours["ForEps"]) if name == "GetEpApi" else real(*arguments)
            )

        return function


def run_the_layer(client, add, model):
    ids, hidden = model.inputs(np.random.default_rng(0), (2, 5))
    feeds, graph = new_sequences(model, ids, hidden), exported_graph(model)
    (conv,) = (node for node in graph.graph.node if node.op_type == "CausalConvWithState")
    conv.output.append("")
    with client.session(graph, add) as session:
        output = client.run(session, feeds, "output", feeds["hidden"])
    assert_accurate(output.reshape(hidden.shape), model, ids, hidden)


def run_a_table(client, folder):
    def add(options):
        client.configure(options, "ep.flashengramexecutionprovider.table", "disk")
        client.add_custom_ops(options)

    model, expected = fp8_gather(folder)
    with client.session(save(model, folder), add) as session:
        assert_same((client.run(session, {"indices": INDICES}, "y", expected),), (expected,))


def meet_what_is_unknown(client, capfd):
    hash_case, conv_case = (
        full_cases()[op] for op in ("NGramHashMapping", "VarlenCausalConvWithState")
    )
    client.start(hash_case.but(reset_on_eos=2).model(), client.add_provider)
    assert "left to ONNX Runtime: its attribute reset_on_eos" in capfd.readouterr().err
    with pytest.raises(RuntimeError, match="reset_on_eos: it is 2, but must be 0 or 1"):
        client.start(hash_case.but(reset_on_eos=2).model(), client.add_custom_ops)
    model = conv_case.model()
    (schema,) = (s for s in get_all_operator_schema() if s.name == conv_case.op)
    model.graph.node[0].input.extend([""] * (len(schema.inputs) - len(model.graph.node[0].input)))
    client.start(model, client.add_custom_ops)


def test_every_declared_function_is_called_and_does_its_work(model, tmp_path, capfd):
    assert len(DECLARED) == len(re.findall(r"^constexpr (?:Core|ForEps)<", HEADER, re.MULTILINE))
    for name in "surveyed", "later":
        (tmp_path / name).mkdir()
    client, later = Client(tmp_path / "surveyed", "1.32.0"), Client(tmp_path / "later", "1.99.0")
    recorders = Recorder(client), Recorder(later)
    with client, later:
        run_a_table(client, tmp_path)
        run_the_layer(client, client.add_provider, model)
        run_the_layer(client, client.add_custom_ops, model)
        run_the_layer(later, later.add_custom_ops, model)
        meet_what_is_unknown(client, capfd)

        # No input makes ONNX Runtime fail a call of the plug-in, so this one is called from here.
        status = client.call(DECLARED["CreateStatus"][1], 1, b"a message")
        assert ctypes.string_at(client.call(DECLARED["GetErrorMessage"][1], status)) == b"a message"
    assert {("Input", b"key"), ("Output", b"gated")} <= recorders[0].first_names
    called = set.union({"GetErrorMessage"}, *(recorder.called for recorder in recorders))
    assert called == set(DECLARED)


def test_a_release_with_an_older_interface_is_refused(tmp_path):
    client, signature = Client(tmp_path), ctypes.CFUNCTYPE(Word, ctypes.c_uint32)
    get_real = signature(client.base[0])
    get_older = signature(lambda version: get_real(version) if version < VERSION else 0)
    client.base[0] = ctypes.cast(get_older, ctypes.c_void_p).value
    with pytest.raises(RuntimeError, match="^FlashEngram needs ONNX Runtime 1.29 or later$"):
        client.add_custom_ops(0)
