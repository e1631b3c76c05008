"""Hy4-flash in vLLM: its model's loader and forward pass, around blocks that do nothing, with our
tables and with its own; and our whole layer against its module.

vLLM's CPU platform refuses the rest of that model.
"""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import assert_close, relative_error, to_numpy, to_torch
from support.hy4 import IMAGE, VIDEO, hy4_config, write_hy4, write_hy4_config
from support.vllm_modules import DEVICE, assert_replays, one_rank  # noqa: F401
from vllm import EngineArgs, ModelRegistry
from vllm.config import EngramConfig, LoadConfig
from vllm.model_executor.models.utils import WeightsMapper
from vllm.models.hy_v4_flash.common import engram
from vllm.models.hy_v4_flash.common.model import HYV4FlashForCausalLMMixin
from vllm.models.hy_v4_flash.common.vl_model import (
    HYV4FlashVLForConditionalGeneration as WithVision,
)
from vllm.models.hy_v4_flash.nvidia.model import HYV4FlashForCausalLM, HYV4FlashModel
from vllm.utils.torch_utils import set_default_torch_dtype

import flash_engram as fe
from flash_engram.strip import strip
from flash_engram_engines.settings import Settings, engram_layers
from flash_engram_engines.tables import ServedTables
from flash_engram_engines.vllm import hy4
from flash_engram_engines.weights import without_tables

CONFIG = SimpleNamespace(**hy4_config(), num_hidden_layers=12, num_nextn_predict_layers=0)
IDS = np.array([3, 49, IMAGE, 5, 41, 9, VIDEO, 44, 0, 12])
OFFSETS = np.int32([0, 7, 10])


class Block(torch.nn.Module):
    hc_attn_layer = SimpleNamespace(prepare_input=lambda hidden: hidden)

    def forward(self, positions, hidden, residual):
        return hidden, None


class Body(HYV4FlashModel):
    rotary_embs, start_layer, end_layer, engram_metadata_layer = (), 0, 12, None

    def __init__(self, vllm_config):
        torch.nn.Module.__init__(self)
        self.config = CONFIG
        self.layers = torch.nn.ModuleList(Block() for _ in range(self.end_layer))
        self.norm = self.hc_head = torch.nn.Identity()
        self.init_engram(vllm_config, "model")
        self.engram_hash.visual_token_ids = IMAGE, VIDEO
        starts = torch.from_numpy(OFFSETS).to(DEVICE)
        batch = SimpleNamespace(
            num_actual_tokens=len(IDS), query_start_loc=starts, seq_lens=starts.diff()
        )
        self.engram_hash.prepare_hashes_with_output = lambda ids, past, _, out: (
            self.engram_hash.prepare_hashes(ids, past, batch, out)
        )

    def get_expert_mapping(self):
        return []

    def uses_fused_ihc(self):
        return False


class Model(HYV4FlashForCausalLMMixin):
    config, hf_to_vllm_mapper = CONFIG, WeightsMapper()

    def __init__(self, weights, dtype=torch.bfloat16):
        super().__init__()
        vllm_config = SimpleNamespace(
            model_config=SimpleNamespace(hf_text_config=CONFIG),
            engram_config=EngramConfig(cpu_offload=False),
            load_config=LoadConfig(),
        )
        with torch.device(DEVICE), set_default_torch_dtype(dtype):
            self.model = Body(vllm_config)
        self.init_weight_loading(vllm_config)
        self.load_weights(weights)
        self.past = torch.full((2, 2), -1, device=DEVICE)

    def __call__(self, hidden, ids):
        return self.forward(ids, None, None, hidden, self.past)


def weights_in(folder):
    return load_file(folder / "model.safetensors").items()


def served_model(folder, place):
    write_hy4(source := folder / "model")
    asked = {"table": place}
    if place == "converted":
        asked = {"path": {layer: folder / f"table{layer}.safetensors" for layer in (1, 11)}}
        for layer, path in asked["path"].items():
            fe.convert(source, path, layer=layer)
        strip(source, folder / "stripped")
        source = folder / "stripped"
    tables = ServedTables(Settings.parse(asked), engram_layers(CONFIG), logging.getLogger())
    with hy4.serving(tables):
        ours = Model(without_tables(weights_in(source)))
    tables.open(source, DEVICE)
    assert hy4.complete(ours) == len(tables) == 2
    assert not [name for name, _ in ours.named_parameters() if "embedding" in name]
    for layer in tables:
        ours.model.layers[layer].engram_layer.lookup.reserve(len(IDS), DEVICE)
    return ours


def draw(ids=IDS):
    hidden = torch.randn(len(IDS), CONFIG.hc_mult, CONFIG.hidden_size, device=DEVICE)
    return hidden.bfloat16(), torch.from_numpy(ids).to(DEVICE)


@pytest.mark.parametrize(
    ("place", "rank", "ranks"),
    [("host", 0, 1), ("converted", 0, 1), ("disk", 0, 2), ("disk", 1, 2), ("device", 1, 2)],
)
@torch.inference_mode()
def test_the_same_results(tmp_path, monkeypatch, place, rank, ranks):
    """With two ranks, those of one rank's heads."""
    monkeypatch.setattr(engram, "get_tensor_model_parallel_world_size", lambda: ranks)
    monkeypatch.setattr(engram, "get_tensor_model_parallel_rank", lambda: rank)
    ours, own = served_model(tmp_path, place), Model(weights_in(tmp_path / "model"))
    hidden, ids = draw()
    found = ours(hidden, ids)
    assert torch.equal(found, own(hidden, ids))
    assert (found == hidden).flatten(1).all(1).nonzero().ravel().tolist() == [2, 4, 6]


@pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")
@pytest.mark.parametrize("place", ["host", "disk"])
@pytest.mark.parametrize("kind", ["full", "piecewise"])
@torch.inference_mode()
def test_in_a_graph(tmp_path, place, kind):
    ours, own = served_model(tmp_path, place), Model(weights_in(tmp_path / "model"))
    rng = np.random.default_rng(0)
    assert_replays(kind, ours, own, draw(), lambda: draw(rng.permutation(IDS)))


def test_a_missing_weight_is_still_refused(tmp_path):
    write_hy4(tmp_path)
    weights = [pair for pair in without_tables(weights_in(tmp_path)) if "norm_key.2" not in pair[0]]
    tables = ServedTables(Settings(), [1, 11], logging.getLogger())
    with hy4.serving(tables), pytest.raises(ValueError, match="key_norm_weight"):
        Model(weights)


@pytest.mark.parametrize("has_vision", [False, True])
def test_the_config_is_served_with_layers_counted_from_0(tmp_path, has_vision):
    ModelRegistry.register_model("HYV4FlashForCausalLM", HYV4FlashForCausalLM)
    ModelRegistry.register_model(WithVision.__name__, WithVision)
    write_hy4_config(tmp_path, "HYV4FlashForCausalLM", has_vision)
    asked = {"flash_engram": {"path": {"2": "a"}}}
    arguments = EngineArgs(str(tmp_path), skip_tokenizer_init=True, additional_config=asked)
    with pytest.raises(ValueError, match=r"names layer 2, .* are \[1, 11\]"):
        arguments.create_engine_config()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@torch.inference_mode()
def test_our_layer_and_our_model_agree_with_vllms_module(tmp_path, dtype):
    models = write_hy4(tmp_path)
    body = Model(weights_in(tmp_path), getattr(torch, dtype)).model
    hashes = torch.empty(2, len(IDS), 4, dtype=torch.int32, device=DEVICE)
    past = torch.full((2, 2), -1, device=DEVICE)
    body.engram_hash.prepare_hashes_with_output(to_torch(IDS, DEVICE), past, None, hashes)
    for (index, model), row_ids in zip(models.items(), hashes, strict=True):
        hidden = model.inputs(np.random.default_rng(0), len(IDS), dtype)[1].reshape(len(IDS), 4, -1)
        theirs = to_numpy(body.layers[index].engram_layer(to_torch(hidden, DEVICE), row_ids))
        layer = fe.Layer.load(tmp_path, index, device=DEVICE, dtype=dtype)
        np.testing.assert_array_equal(layer.row_ids(IDS, cu_seqlens=OFFSETS), to_numpy(row_ids))
        term = model.term(IDS, hidden, cu_seqlens=OFFSETS)
        assert_close(layer(IDS, hidden, cu_seqlens=OFFSETS), hidden, term, theirs)
        if dtype == "float32":
            assert relative_error(theirs - hidden, term) < 1e-5
