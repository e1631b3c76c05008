"""The operators beside ONNX Runtime's own CUDA kernels, where onnxruntime-gpu is installed."""

import ml_dtypes
import numpy as np
import pytest
from support import DTYPES, Place, relative_error
from support.operator_cases import CODES, conv_case, gate_case, gather_case, later_conv_cases
from support.operators import (
    assert_same,
    has_onnxruntime_oracle,
    need_cuda_provider,
    onnx_model,
    stock_session,
)

pytestmark = pytest.mark.devices("cuda")
TYPES = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(autouse=True)
def oracle_on_cuda():
    need_cuda_provider()
    if not has_onnxruntime_oracle():
        pytest.skip("the oracle is ONNX Runtime 1.32 or later")


def their_results(case):
    """In float32, since ONNX Runtime cannot give NumPy a bfloat16 array."""
    from onnx import TensorProto
    from onnx.helper import make_node

    names = list(filter(None, case.outputs))
    casts = [make_node("Cast", [name], [f"wide {name}"], to=TensorProto.FLOAT) for name in names]
    model = onnx_model([case.node(), *casts], {}, [cast.output[0] for cast in casts], case.inputs)
    return case.run_in(stock_session(model, "CUDAExecutionProvider"))


def assert_agrees(case, computed=1):
    """The first `computed` results may differ by a rounding. The others are copies of inputs."""
    theirs = their_results(case)
    for place in Place("cuda", resident=True), Place("cpu"):
        found = case.run(place)
        bound = max(1e-5, float(ml_dtypes.finfo(found[0].dtype).eps))
        for ours, expected in zip(found[:computed], theirs, strict=False):
            assert ours.shape == expected.shape and relative_error(ours, expected) <= bound, case
        copies = [None if ours is None else ours.astype(np.float32) for ours in found[computed:]]
        assert_same(copies, theirs[computed:], case)


@TYPES
@pytest.mark.parametrize("first", range(0, 24, 8))
def test_windows_and_extended_attributes(dtype, first):
    for case in later_conv_cases(range(first, first + 8), dtype):
        assert_agrees(case)


@TYPES
@pytest.mark.parametrize("layout", ["first", "last", "packed"])
def test_plain_convolutions(layout, dtype):
    for seed in range(4):
        assert_agrees(conv_case([seed, DTYPES.index(dtype)], dtype, layout=layout))


def test_the_gate_in_bfloat16():
    for seed in range(6):
        assert_agrees(gate_case(seed, "bfloat16", everything=True), computed=2)


@pytest.mark.parametrize("codes", CODES)
def test_the_gather_to_bfloat16(codes):
    sizes = {"shape": (9, 160), "gather_axis": 0, "quantize_axis": 1, "block_size": 32}
    case = gather_case(CODES.index(codes), codes, "bfloat16", **sizes)
    case = case.but(indices=np.array([[8, 0, -2], [3, 3, 5]]))
    # A code times a scale is exact in float32, so there is only one way to round it.
    assert_agrees(case, computed=0)
