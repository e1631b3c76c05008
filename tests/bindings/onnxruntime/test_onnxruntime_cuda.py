"""The plug-in on ONNX Runtime's CUDA stream. It needs onnxruntime-gpu."""

import numpy as np
import pytest

onnx = pytest.importorskip("onnx")

from support import Place, to_numpy, to_torch
from support.onnx_tables import INDICES, fp8_gather, save
from support.operator_cases import full_cases
from support.operators import assert_same, need_cuda_provider, onnx_model, session_options

from flash_engram.onnxruntime import session

pytestmark = pytest.mark.devices("cuda")
CUDA = "CUDAExecutionProvider"


@pytest.fixture(autouse=True)
def cuda_provider():
    need_cuda_provider()


def bound(case, **options):
    """A session of the case, its binding, and on the GPU its first input and its outputs."""
    (name, first), *constants = case.inputs.items()
    model = onnx_model([case.node()], {name: first}, case.outputs, dict(constants))
    ours = session(
        model.SerializeToString(), sess_options=session_options(), providers=[(CUDA, options)]
    )
    arrays = [first, *map(np.zeros_like, case.run(Place("cpu")))]
    tensors, binding = [to_torch(array, "cuda") for array in arrays], ours.io_binding()
    for each, array, tensor in zip([name, *case.outputs], arrays, tensors, strict=True):
        bind = binding.bind_input if each == name else binding.bind_output
        bind(each, "cuda", 0, array.dtype, array.shape, tensor.data_ptr())
    return ours, binding, tensors


@pytest.mark.parametrize("op", ["NGramHashMapping", "VarlenNGramHashMapping"])
def test_the_hash_does_not_wait_for_the_stream(op):
    import onnxruntime
    import torch

    case, stream = full_cases()[op], torch.cuda.Stream()
    ours, binding, (_, *outputs) = bound(case, user_compute_stream=str(stream.cuda_stream))
    torch.cuda.synchronize()
    ours.run_with_iobinding(binding)
    no_wait = onnxruntime.RunOptions()
    no_wait.add_run_config_entry("disable_synchronize_execution_providers", "1")
    with torch.cuda.stream(stream):
        outputs[0].zero_()
        torch.cuda._sleep(2_000_000_000)  # cycles
        slept = stream.record_event()
    ours.run_with_iobinding(binding, no_wait)
    assert not slept.query()
    stream.synchronize()
    assert_same(tuple(map(to_numpy, outputs)), case.run(Place("cpu")))


@pytest.mark.parametrize("op", ["NGramHashMapping", "EngramGate", "CausalConvWithState"])
def test_onnxruntimes_own_graph_capture(op):
    import torch

    case = full_cases()[op]
    ours, binding, (first, *outputs) = bound(case, enable_cuda_graph="1")
    for shift in range(4):
        name, array = next(iter(case.inputs.items()))
        fresh = np.roll(array, shift)
        first.copy_(to_torch(fresh))
        torch.cuda.synchronize()
        ours.run_with_iobinding(binding)
        assert_same(tuple(map(to_numpy, outputs)), case.but(**{name: fresh}).run(Place("cuda")))


def test_only_a_table_on_the_device_takes_its_memory(tmp_path):
    model, expected = fp8_gather(tmp_path)
    path, providers = save(model, tmp_path), [(CUDA, {"gpu_mem_limit": 128 << 20})]
    for table in "host", "disk":
        ours = session(path, table=table, providers=providers)
        assert_same(ours.run(None, {"indices": INDICES}), (expected,))
    with pytest.raises(Exception, match="Available memory"):
        session(path, table="device", providers=providers)
    ours = session(path, table="device", providers=[CUDA])
    assert_same(ours.run(None, {"indices": INDICES}), (expected,))
