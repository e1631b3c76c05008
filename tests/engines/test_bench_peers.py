"""The benchmark's peers give our answer, with their kernels in Triton's interpreter."""

import ml_dtypes
import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.interpreter import InterpreterBuilder

import flash_engram as fe
from bench import expect_close
from bench.layers import Case
from bench.suites import layer_cuda


@triton.jit
def copysign(magnitude, sign):
    return tl.where(sign < 0, -magnitude, magnitude)


@pytest.fixture(autouse=True)
def complete_interpreter(monkeypatch):
    """It lacks copysign, and would do arithmetic on the bits of bfloat16 as on integers."""
    plain = InterpreterBuilder.binary_op

    def binary_op(self, left, right, op):
        def on_values(*bits):
            result = op(*(array.view(ml_dtypes.bfloat16) for array in bits))
            return result if result.dtype == bool else result.view(np.uint16)

        return plain(self, left, right, on_values if left.dtype.scalar == tl.bfloat16 else op)

    monkeypatch.setattr(InterpreterBuilder, "binary_op", binary_op)
    monkeypatch.setattr(libdevice, "copysign", copysign)


@pytest.mark.parametrize("lengths", [(1, 1, 1), (5,), (4, 2, 1)], ids=str)
@pytest.mark.parametrize("family", layer_cuda.PEERS, ids=lambda family: family.name)
def test_each_peer_adds_our_memory_term(family, lengths, tmp_path, monkeypatch):
    case, folder = Case("", lengths), fe.synth(tmp_path, family=family.name, shape="small")
    layer = fe.Layer.load(folder, dtype="bfloat16")
    torch.manual_seed(0)
    ids = torch.randint(family.vocab_size, (case.tokens,))
    hidden = (torch.randn(case.tokens, layer.streams * layer.width) / 8).bfloat16()
    term = layer(ids, hidden, cu_seqlens=case.cu_seqlens).float() - hidden

    peers = layer_cuda.PEERS[family](folder, "cpu", 2)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)  # SGLang asserts it
    for name, make in peers.layers().items():
        theirs = make(case, 1)(ids, hidden).view_as(hidden).float() - hidden
        expect_close(name, term, theirs, layer_cuda.BOUNDS.get(name, layer_cuda.BFLOAT16_BOUND))
    for make in peers.projections().values():
        assert make(case, 1)(ids, hidden).shape == (case.tokens, (layer.streams + 1) * layer.width)
