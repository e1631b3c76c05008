"""What the tests of single modules of vLLM's models share."""

from types import SimpleNamespace

import pytest
import torch
from vllm import distributed
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture
from vllm.config import EngramConfig, VllmConfig, set_current_vllm_config

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    config = VllmConfig()
    config.engram_config = EngramConfig(cpu_offload=False)
    store = tmp_path_factory.mktemp("rank") / "store"
    with set_current_vllm_config(config), pytest.MonkeyPatch.context() as patch:
        if DEVICE == "cpu":  # vLLM's table asks for the size of its grid
            one = SimpleNamespace(multi_processor_count=1)
            patch.setattr(torch.cuda, "get_device_properties", lambda index: one)
            patch.setattr(torch.accelerator, "current_device_index", lambda: 0)
        distributed.init_distributed_environment(1, 0, f"file://{store}", 0, "gloo")
        distributed.initialize_model_parallel()
        yield
    distributed.cleanup_dist_env_and_memory()


def assert_replays(kind, ours, own, arguments, draw):
    """`ours`, captured on `arguments` in a "full" or a "piecewise" graph, gives what `own` does."""
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        ours(*draw())
        pool = torch.cuda.graph_pool_handle()  # the pieces share their memory
        graph = torch.cuda.CUDAGraph() if kind == "full" else BreakableCUDAGraphCapture(pool)
        with torch.cuda.graph(graph) if kind == "full" else graph:
            found = ours(*arguments)
        for _ in range(3):
            for argument, fresh in zip(arguments, draw(), strict=True):
                argument.copy_(fresh)
            graph.replay()
            assert torch.equal(found, own(*arguments))
