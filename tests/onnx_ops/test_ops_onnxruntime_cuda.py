"""The operators beside ONNX Runtime's own CUDA kernels, where onnxruntime-gpu is installed."""

import numpy as np
import pytest
from support import Place, relative_error
from support.operator_cases import conv_case, later_conv_cases
from support.operators import assert_same, has_onnxruntime_oracle, need_cuda_provider, stock_session

pytestmark = pytest.mark.devices("cuda")


@pytest.fixture(autouse=True)
def oracle_on_cuda():
    need_cuda_provider()
    if not has_onnxruntime_oracle():
        pytest.skip("the oracle is ONNX Runtime 1.32 or later")


def assert_agrees(case):
    """Two right outputs differ by at most a rounding."""
    output, *states = case.run_in(stock_session(case.model(), "CUDAExecutionProvider"))
    bound = max(1e-5, np.finfo(output.dtype).eps)
    for place in Place("cuda", resident=True), Place("cpu"):
        found = case.run(place)
        assert found[0].shape == output.shape and relative_error(found[0], output) <= bound, case
        assert_same(found[1:], states, case)


@pytest.mark.parametrize("first", range(0, 24, 4))
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_windows_and_extended_attributes(dtype, first):
    for case in later_conv_cases(range(first, first + 4), dtype):
        assert_agrees(case)


@pytest.mark.parametrize("layout", ["first", "last", "packed"])
def test_plain_convolutions(layout):
    for seed in range(6):
        assert_agrees(conv_case(seed, ("float32", "float16")[seed % 2], layout=layout))
