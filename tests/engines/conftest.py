"""These tests run in the engines' environment: `make test-engines`."""

import os

import torch
from support.engine_process import PRIVATE

os.environ.update(PRIVATE)
if not torch.cuda.is_available():
    os.environ.update(
        VLLM_TARGET_DEVICE="cpu",
        VLLM_CPU_OMP_THREADS_BIND="nobind",
        TRITON_INTERPRET="1",
        CUDA_VISIBLE_DEVICES="",  # or vLLM would turn Triton off, for want of a driver
        OMP_NUM_THREADS="1",
    )
