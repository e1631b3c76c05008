"""The plug-in under a stand-in for ONNX Runtime's C interface.

ONNX Runtime's usual wheel has no CUDA provider, so without onnxruntime-gpu this is the only test
of the plug-in's CUDA path. The stand-in hands the plug-in what that provider would:
arrays on the GPU, and a stream.
"""

import ctypes
import shutil

import pytest
from support import Place, to_numpy, to_torch
from support.operator_cases import full_cases
from support.operators import SCHEMAS, assert_same

from flash_engram.onnxruntime import library_path

Word = ctypes.c_size_t
ONNX_TYPES = {"float32": 1, "uint8": 2, "int32": 6, "int64": 7}
# Positions in OrtCustomOp.
NAME, PROVIDER, DESTROY, CREATE, COMPUTE, FIRST_OPSET = 2, 3, 9, 17, 18, 20


def word(address, index=0):
    return Word.from_address(address + 8 * index)


def put(address, value, kind=Word):
    kind.from_address(address).value = value


def text(address):
    return ctypes.string_at(address).decode()


def call(op, position, *arguments):
    return ctypes.CFUNCTYPE(Word, *[Word] * len(arguments))(word(op, position).value)(*arguments)


class StandIn:
    """Every argument is a machine word. A value's handle is its index in `values`, plus one."""

    def __init__(self, folder, version=29):
        self.ops, self.errors, self.values, self.kept = [], [], [], []
        self.attributes, self.stream, self.inputs = {}, 0, 0
        self.table = (Word * 415)()
        for position, function in self.entries().items():
            self.table[position] = self.callback(function)
        get_api = self.callback(lambda v: ctypes.addressof(self.table) * (v % 2**32 <= version))
        self.release = ctypes.create_string_buffer(b"1.31.1")
        get_release = self.callback(lambda: ctypes.addressof(self.release))
        # A copy, since one plug-in serves one ONNX Runtime.
        plug_in = ctypes.CDLL(shutil.copy(library_path(), folder))
        plug_in.RegisterCustomOps(None, (Word * 2)(get_api, get_release))

    def callback(self, function):
        count = function.__code__.co_argcount - hasattr(function, "__self__")
        self.kept.append(ctypes.CFUNCTYPE(Word, *[Word] * count)(lambda *a: function(*a) or 0))
        return ctypes.cast(self.kept[-1], ctypes.c_void_p).value

    def entries(self):
        def handle(index):
            return 0 if self.values[index] is None else index + 1

        def number(name, out, kind):
            return (
                put(out, self.attributes[text(name)], kind) if text(name) in self.attributes else 1
            )

        return {
            0: lambda _, message: self.errors.append(text(message)) or 1,
            26: lambda _, out: put(out, 1),
            27: lambda _, op: self.ops.append(op),
            28: lambda _, __: None,
            72: lambda _, out: put(out, 0, ctypes.c_int),
            85: lambda _, name, out: number(name, out, ctypes.c_float),
            86: lambda _, name, out: number(name, out, ctypes.c_int64),
            87: self.string,
            88: lambda _, out: put(out, self.inputs),
            89: lambda _, out: put(out, len(self.values) - self.inputs),
            90: lambda _, i, out: put(out, handle(i)),
            91: lambda _, i, _shape, _rank, out: put(out, handle(self.inputs + i)),
            93: lambda _: None,
            193: lambda _, out: put(out, self.stream),
            194: lambda value, out: put(out, value),
            225: lambda value, out: put(out, self.values[value - 1].is_cuda, ctypes.c_int),
            230: lambda _, out: put(out, self.inputs),
            231: lambda _, out: put(out, len(self.values) - self.inputs),
            237: lambda _, __, out: put(out, 0, ctypes.c_int),
            249: lambda _, __, out, ___: put(out, 0, ctypes.c_int),
            297: lambda _, __: None,
            300: lambda _: None,
            378: lambda value, out: put(out, self.values[value - 1].data_ptr()),
            379: lambda _, out: put(out, 1),
            391: lambda _, out: put(out, 1),
            414: self.describe,
        }

    def string(self, _, name, out, size):
        value = self.attributes[text(name)].encode() + b"\0"
        put(size, len(value))
        if out:
            ctypes.memmove(out, value, len(value))

    def describe(self, value, dtype, shape, rank):
        tensor = self.values[value - 1]
        self.kept.append((ctypes.c_int64 * tensor.ndim)(*tensor.shape))
        put(dtype, ONNX_TYPES[str(tensor.dtype).removeprefix("torch.")], ctypes.c_int)
        put(shape, ctypes.addressof(self.kept[-1]))
        put(rank, tensor.ndim)

    def run(self, provider, case, inputs, outputs):
        self.attributes, self.values, self.inputs = case.attributes, inputs + outputs, len(inputs)
        (op,) = (
            op
            for op in self.ops
            if (text(call(op, NAME, op)), text(call(op, PROVIDER, op))) == (case.op, provider)
            and call(op, FIRST_OPSET, op) % 2**32 == 1
        )
        kernel = Word()
        assert call(op, CREATE, op, 0, 0, ctypes.addressof(kernel)) == 0, self.errors
        assert call(op, COMPUTE, kernel.value, 0) == 0, self.errors
        call(op, DESTROY, kernel.value)


@pytest.mark.devices("cpu", "cuda")
def test_each_operator_runs_where_its_arrays_are_on_the_providers_stream(device, tmp_path):
    import torch

    host = StandIn(tmp_path)
    provider = f"{device.upper()}ExecutionProvider"
    for op, case in full_cases().items():
        expected = case.run(Place(device))
        names = SCHEMAS[op][1].split()
        inputs = [None if case[name] is None else to_torch(case[name], device) for name in names]
        outputs = [to_torch(result * 0, device) for result in expected]
        if device == "cuda":
            # A graph holds only what was given to the stream that it captures.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                host.stream = torch.cuda.current_stream().cuda_stream
                host.run(provider, case, inputs, outputs)
            assert not outputs[0].any()
            graph.replay()
        else:
            host.run(provider, case, inputs, outputs)
        assert_same(tuple(map(to_numpy, outputs)), expected, case)


def test_a_release_with_an_older_interface_is_refused(tmp_path):
    assert StandIn(tmp_path, version=28).errors == ["FlashEngram needs ONNX Runtime 1.29 or later"]
