"""Repository ids, with a folder standing in for the Hub behind its client's three functions."""

import shutil
import sys
import types

import numpy as np
import pytest
from support import qwen_config, qwen_tensors, write_qwen
from support.containers import onnx_export, write_gguf, write_onnx
from support.deepseek import write_deepseek
from support.formats import write_checkpoint
from support.opening import assert_opens, assert_refused

import flash_engram as fe

COMMIT = "c0ffee"


class Hub(types.ModuleType):
    def __init__(self, root):
        super().__init__("huggingface_hub")
        self.remote, self.snapshot = root / "remote", root / "snapshots" / COMMIT
        self.remote.mkdir()
        self.fetched, self.revisions, self.online = [], [], True

    def list_repo_files(self, repository, revision):
        if repository != "owner/model" or not self.online:
            raise ConnectionError("no answer")
        return [str(p.relative_to(self.remote)) for p in self.remote.rglob("*") if p.is_file()]

    def hf_hub_download(self, repository, name, revision):
        self.fetched.append(name)
        self.revisions.append(revision)
        (self.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(self.remote / name, self.snapshot / name))

    def snapshot_download(self, repository, **options):
        assert options["local_files_only"]
        return str(self.snapshot.resolve(strict=True))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", Hub(tmp_path))
    return sys.modules["huggingface_hub"]


def test_only_the_layers_files_are_fetched(hub, model):
    other = {"model.layers.1.mlp.weight": np.ones(3, np.float32)}
    write_checkpoint(hub.remote, qwen_config(model), other, qwen_tensors(model))
    assert_opens("owner/model@v2", model)
    index, second = "model.safetensors.index.json", "model-00002-of-00002.safetensors"
    assert hub.fetched == ["config.json", index, second]
    assert hub.revisions == ["v2", COMMIT, COMMIT]
    hub.online = False
    assert_opens("owner/model@v2", model)


def test_deepseek_needs_its_tokenizer_and_one_layer(hub):
    models = write_deepseek(hub.remote)
    assert_opens("owner/model", models[14], layer=14)
    assert hub.fetched[2:] == ["layer14.safetensors", "tokenizer.json"]


def test_one_file_is_fetched_only_if_it_has_the_layer(hub, model):
    write_checkpoint(hub.remote, {"model_type": "gpt2"}, {})
    assert_refused("owner/model", "has no Engram layer")
    assert hub.fetched == ["config.json"]
    write_qwen(hub.remote, model)
    assert_opens("owner/model", model)


def test_gguf_parts_are_fetched_until_the_layer_is_whole(hub, model):
    (hub.remote / "Q8").mkdir()
    write_gguf(hub.remote / "Q8" / "m.gguf", model, split_max_tensors=7, small_first_shard=True)
    assert_refused("owner/model", "add one of these folders to the id: Q8")
    assert_opens("owner/model/Q8", model)
    assert hub.fetched == [f"Q8/m-0000{part}-of-00003.gguf" for part in (1, 2)]
    write_gguf(hub.remote / "Q8" / "other.gguf", model)
    assert_refused("owner/model/Q8", "several models")
    assert_opens("owner/model/Q8/other.gguf", model)


def test_an_id_may_name_a_part_that_the_layer_does_not_need(hub, model):
    other = {"model.layers.1.mlp.weight": np.ones(3, np.float32)}
    write_checkpoint(hub.remote, qwen_config(model), other, qwen_tensors(model))
    write_gguf(hub.remote / "m.gguf", model, split_max_tensors=7, small_first_shard=True)
    unneeded = "model-00001-of-00002.safetensors", "m-00003-of-00003.gguf"
    for hub.online in (True, False):
        for name in (*unneeded, "config.json", "model.safetensors.index.json"):
            assert_opens(f"owner/model/{name}", model)
    assert not {*unneeded} & {*hub.fetched}
    with pytest.raises(FileNotFoundError, match="owner/model/other.gguf .* Hub gave: no answer"):
        fe.Layer.load("owner/model/other.gguf")


def test_parts_without_an_index(hub, model):
    other = {"model.layers.1.mlp.weight": np.ones(3, np.float32)}
    write_checkpoint(hub.remote, qwen_config(model), other, qwen_tensors(model))
    (hub.remote / "model.safetensors.index.json").unlink()
    first = "model-00001-of-00002.safetensors"
    hub.hf_hub_download("owner/model", first, None)  # and was then interrupted
    assert_opens(f"owner/model/{first}", model)


def test_a_file_that_is_named_is_the_one_that_opens(hub, model):
    write_qwen(hub.remote, model)
    fe.convert(hub.remote, hub.remote / "model-nvfp4.safetensors", "nvfp4")
    assert fe.Layer.load("owner/model/model-nvfp4.safetensors").table_format == "nvfp4"
    assert "model.safetensors" not in hub.fetched


def test_weights_under_another_name_get_their_config_and_tokenizer(hub):
    models = write_deepseek(hub.remote)
    assert_opens("owner/model/layer14.safetensors", models[14], layer=14)


@pytest.mark.foreign
def test_the_real_client_offline(tmp_path, model, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    cache, commit = tmp_path / "models--owner--model", "c0ffee00" * 5
    write_qwen(cache / "snapshots" / commit, model)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(commit)
    assert_opens("owner/model", model)
    with pytest.raises(FileNotFoundError, match="owner/other .* offline"):
        fe.Layer.load("owner/other")


def test_onnx_and_a_converted_layer(hub, model, checkpoint):
    pytest.importorskip("onnx")
    write_onnx(hub.remote / "onnx", onnx_export(model), model.vocab_size, divided=True)
    (hub.remote / "onnx" / "vision.onnx").write_bytes(b"large")
    assert_opens("owner/model/onnx", model)
    assert "onnx/vision.onnx" not in hub.fetched
    fe.convert(checkpoint, hub.remote / "layer.safetensors")
    assert_opens("owner/model", model)


def test_what_is_neither_here_nor_there(hub, monkeypatch):
    for path, message in [("owner/typo", "Hub gave: no answer"), ("remote/typo", "No such file")]:
        with pytest.raises(FileNotFoundError, match=f"{path}.*{message}"):
            fe.Layer.load(path)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match=r"flash-engram\[hub\]"):
        fe.Layer.load("owner/model")
