"""DeepSeek's Engram module in vLLM with our table, against the same module with vLLM's own.

vLLM's CPU platform refuses the rest of that model. On a GPU the module also runs in both kinds of
CUDA graph.
"""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.engine_models import write_deepseek_layers
from vllm import distributed
from vllm.compilation.breakable_cudagraph import BreakableCUDAGraphCapture
from vllm.config import EngramConfig, VllmConfig, set_current_vllm_config
from vllm.models.deepseek_v41.common.engram import EngramBatch, EngramLayout
from vllm.models.deepseek_v41.nvidia import model as vllm_model
from vllm.utils.torch_utils import set_default_torch_dtype

import flash_engram as fe
from flash_engram.strip import strip
from flash_engram_engines.settings import Settings
from flash_engram_engines.tables import ServedTables
from flash_engram_engines.vllm import deepseek

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOKENS = 5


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


class Layers:
    """Both of the model's modules, made and called as the model does that."""

    def __init__(self, config):
        layout = EngramLayout(config)
        torch.manual_seed(0)
        with torch.device(DEVICE), set_default_torch_dtype(torch.bfloat16):
            self.modules = torch.nn.ModuleList(
                vllm_model.Engram(config, None, layout, index, False, f"layers.{layer}.engram")
                for index, layer in enumerate(layout.layer_ids)
            ).requires_grad_(False)
        for module in self.modules:
            for weight in (module.wkv.weight, module.q_weight, module.k_weight):
                weight.normal_(std=0.1)
            module.wkv.quant_method.process_weights_after_loading(module.wkv)
        assert EngramBatch.create(list(self.modules), TOKENS) is None

    def __call__(self, hidden, row_ids):
        for index, module in enumerate(self.modules):
            module.prepare_embeddings(row_ids[:, index])
        for index, module in enumerate(self.modules):
            hidden = module(hidden, row_ids[:, index])
        return hidden


def layers_of(folder, place):
    """Ours, vLLM's own, and a function that draws their arguments."""
    config, models = write_deepseek_layers(folder / "model")
    own = Layers(config)
    for layer, module in zip(models, own.modules, strict=True):
        stored = load_file(folder / "model" / f"layer{layer}.safetensors")
        table = module.embed_tokens
        for parameter, name in ((table.weight, "weight"), (table.weight_scale_inv, "scale")):
            parameter.weight_loader(parameter, stored[f"layers.{layer}.engram.embed.{name}"])

    asked, source = {"table": place}, folder / "model"
    if place == "converted":
        paths = {layer: folder / f"table{layer}.safetensors" for layer in models}
        for layer, path in paths.items():
            fe.convert(source, path, layer=layer)
        strip(source, folder / "stripped")
        asked, source = {"path": paths}, folder / "stripped"
    tables = ServedTables(Settings.parse(asked), list(models), logging.getLogger())
    with deepseek.serving(tables):
        ours = Layers(config)
    tables.open(source, DEVICE)
    assert deepseek.complete(ours.modules) == len(tables) == 2
    for module in ours.modules:
        assert not list(module.embed_tokens.parameters())
        module.embed_tokens.reserve(TOKENS, DEVICE)
    rng = np.random.default_rng(0)

    def draw():
        tokens = rng.integers(0, config.vocab_size, (1, TOKENS))
        row_ids = np.stack([model.row_ids(tokens)[0] for model in models.values()], 1)
        row_ids[2] = -1  # as in vLLM's runs without a request
        hidden = torch.randn(TOKENS, config.hc_mult, config.hidden_size, device=DEVICE)
        return hidden.bfloat16(), torch.tensor(row_ids, dtype=torch.int32, device=DEVICE)

    return ours, own, draw


@pytest.mark.parametrize("place", ["device", "disk", "converted"])
@torch.inference_mode()
def test_the_same_results(tmp_path, place):
    ours, own, draw = layers_of(tmp_path, place)
    hidden, row_ids = draw()
    found = ours(hidden, row_ids)
    assert torch.equal(found, own(hidden, row_ids))
    assert (found != hidden).flatten(1).any(1).tolist() == [True, True, False, True, True]


@pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")
@pytest.mark.parametrize("place", ["host", "disk"])
@pytest.mark.parametrize("kind", ["full", "piecewise"])
@torch.inference_mode()
def test_in_a_graph(tmp_path, place, kind):
    ours, own, draw = layers_of(tmp_path, place)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        hidden, row_ids = draw()
        ours(hidden, row_ids)
        # A model computes the ids in its graph, so they are garbage during the capture.
        by_layer = row_ids.new_full(row_ids.transpose(0, 1).shape, 1 << 30)
        arguments = hidden, by_layer.transpose(0, 1)
        pool = torch.cuda.graph_pool_handle()  # the pieces share their memory
        graph = torch.cuda.CUDAGraph() if kind == "full" else BreakableCUDAGraphCapture(pool)
        with torch.cuda.graph(graph) if kind == "full" else graph:
            found = ours(*arguments)
        for _ in range(3):
            for argument, fresh in zip(arguments, draw(), strict=True):
                argument.copy_(fresh)
            graph.replay()
            assert torch.equal(found, own(*arguments))
        for module in ours.modules:
            module.embed_tokens.served.table.check()
