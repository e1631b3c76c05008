"""What the plug-in refuses before vLLM starts a worker, and what it does when not asked for."""

import subprocess
import sys
from importlib import metadata

import pytest
from support.engine_models import write_tiny
from support.vllm_without_kernels import OPTIONS, register_models
from transformers import LlamaConfig
from vllm import EngineArgs, ModelRegistry
from vllm.model_executor.models.llama import LlamaForCausalLM

register_models()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_tiny(folder := tmp_path_factory.mktemp("model"), "bf16")
    return folder


def configure(folder, asked, **options):
    options = OPTIONS | {"additional_config": {"flash_engram": asked}} | options
    return EngineArgs(str(folder), **options).create_engine_config()


@pytest.mark.parametrize(
    ("asked", "options", "message"),
    [
        ({"tabel": "disk"}, {}, "'tabel' is not one of the keys"),
        ({"path": {"2": "a"}}, {}, r"names layer 2, .* counted from 0, are \[1\]"),
        ({}, {"engram_config": {"disk_offload": True}}, "has disk_offload=True"),
        ({}, {"engram_config": {"embedding_across_dp": True}}, "has embedding_across_dp=True"),
        ({}, {"additional_config": {"flash-engram": {}}}, "but ours is spelled 'flash_engram'"),
        ({}, {"load_format": "sharded_state"}, "--load-format is sharded_state"),
        ({}, {"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config cannot"),
        ({}, {"hf_overrides": {"ple_layer_ids": []}}, "has no Engram layer"),
    ],
)
def test_refused_settings(folder, asked, options, message):
    with pytest.raises(ValueError, match=f"flash_engram: .*{message}"):
        configure(folder, asked, **options)


def test_another_model_is_refused(tmp_path):
    ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)
    LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="the model is a LlamaForCausalLM, but must be one of"):
        configure(tmp_path, {})


def test_another_release_is_refused(folder, monkeypatch):
    version = metadata.version
    monkeypatch.setattr(metadata, "version", lambda p: "0.37.0" if p == "vllm" else version(p))
    with pytest.raises(
        ValueError, match=r"vllm is 0\.37\.0, but this plug-in serves only 0\.36\.x"
    ):
        configure(folder, {})


def test_a_worker_of_the_users_is_kept(folder):
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.worker.gpu_worker import Worker

    config = configure(folder, {}, worker_cls="vllm.v1.worker.gpu_worker.Worker")
    assert resolve_obj_by_qualname(config.parallel_config.worker_cls).__bases__[1] is Worker


def test_the_entry_points_import_nothing_heavy():
    """Each engine's own package is loaded by then."""
    program = """
import sys
from importlib.metadata import distribution
for entry in distribution("flash-engram").entry_points:
    if entry.group.endswith("plugins"):
        print(entry.load().__module__)
print(*{"flash_engram", "numpy", "sglang", "torch", "vllm"} & set(sys.modules))
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["flash_engram_engines.sglang", "flash_engram_engines.vllm"]
