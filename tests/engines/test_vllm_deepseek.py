"""DeepSeek's Engram module in vLLM with our table, against the same module with vLLM's own.

vLLM's CPU platform refuses the rest of that model. On a GPU the module also runs in both kinds of
CUDA graph.
"""

import logging

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.engine_models import write_deepseek_layers
from support.vllm_modules import DEVICE, assert_replays, one_rank  # noqa: F401
from vllm.models.deepseek_v41.common.engram import EngramBatch, EngramLayout
from vllm.models.deepseek_v41.nvidia import model as vllm_model
from vllm.utils.torch_utils import set_default_torch_dtype

import flash_engram as fe
from flash_engram.strip import strip
from flash_engram_engines.settings import Settings
from flash_engram_engines.tables import ServedTables
from flash_engram_engines.vllm import deepseek

TOKENS = 5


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
    hidden, row_ids = draw()
    # A model computes the ids in its graph, so they are garbage during the capture.
    by_layer = row_ids.new_full(row_ids.transpose(0, 1).shape, 1 << 30)
    assert_replays(kind, ours, own, (hidden, by_layer.transpose(0, 1)), draw)
    for module in ours.modules:
        module.embed_tokens.served.table.check()
