"""Repository ids, with the Hub's real client and a local server in the Hub's place."""

import hashlib
import http.server
import json
import re
import shutil
import sys
import threading
import urllib.parse

import numpy as np
import pytest
from support import qwen_config, qwen_model, qwen_tensors, write_qwen, write_safetensors
from support.containers import onnx_export, write_gguf, write_onnx
from support.deepseek import write_deepseek
from support.deepseek_gguf import write_deepseek_gguf
from support.formats import TABLE, dense_tensors, write_checkpoint
from support.longcat import write_longcat
from support.opening import assert_opens, assert_refused
from support.side_tables import write_exl3_deepseek, write_mlx_serve, write_mtplx, write_omlx
from support.trellis import EXL3_FILE, write_exl3
from support.variants import other_weights, write_variant

import flash_engram as fe
from flash_engram import _hub, _native
from flash_engram._source import local_source

client = pytest.importorskip("huggingface_hub")
constants = pytest.importorskip("huggingface_hub.constants")

CONFIG, INDEX = "config.json", "model.safetensors.index.json"
OTHER_LAYER = {"model.layers.0.mlp.weight": np.ones(3, np.float32)}


class Hub(http.server.HTTPServer):
    """Serves the folder `remote` as each of `revisions`. Its commit changes with its files."""

    def __init__(self, remote):
        super().__init__(("127.0.0.1", 0), Handler)
        self.remote, self.revisions, self.fetched, self.broken = remote, {"main"}, [], set()
        remote.mkdir()

    def files(self):
        paths = sorted(path for path in self.remote.rglob("*") if path.is_file())
        return {str(path.relative_to(self.remote)): path.read_bytes() for path in paths}

    def commit(self):
        return hashlib.sha1(b"".join(n.encode() + b for n, b in self.files().items())).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urllib.parse.urlsplit(self.path).path
        files, commit = hub.files(), hub.commit()
        info = re.fullmatch("/api/models/owner/model/revision/([^/]+)", path)
        file = re.fullmatch("/owner/model/resolve/([^/]+)/(.+)", path)
        asked = info or file
        if not asked or urllib.parse.unquote(asked[1]) not in {commit, *hub.revisions}:
            return self.send_error(404)
        if info:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "owner/model", "sha": commit, "siblings": siblings}).encode()
        elif self.command == "GET" and file[2] in hub.broken:
            return self.send_error(403)
        else:
            body = files[file[2]]
            hub.fetched += [file[2]] * (self.command == "GET")
        self.send_response(200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Hub(tmp_path / "remote") as server:
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def go_offline():
    constants.HF_HUB_OFFLINE = True  # the fixture restores it


def numbered(count, *numbers):
    return [f"model-{number:05}-of-{count:05}.safetensors" for number in numbers]


@pytest.mark.parametrize("revision", ["v2", "refs/pr/3", "refs/convert/fp8", "team%2Fnext"])
def test_only_the_layers_files_are_fetched(hub, model, revision):
    write_checkpoint(hub.remote / "3", qwen_config(model), OTHER_LAYER, qwen_tensors(model))
    hub.revisions = {urllib.parse.unquote(revision)}
    assert_opens(f"owner/model@{revision}/3", model)
    assert hub.fetched == [f"3/{name}" for name in (CONFIG, INDEX, *numbered(2, 2))]
    (repository,) = client.scan_cache_dir(constants.HF_HUB_CACHE).repos
    assert repository.refs.keys() == hub.revisions
    go_offline()
    for name in (revision, hub.commit()):
        assert_opens(f"owner/model@{name}/3", model)
    with pytest.raises(FileNotFoundError, match="owner/model/3 is not a local path.*offline"):
        fe.Layer.load("owner/model/3")


@pytest.mark.parametrize(
    ("what", "expected"),
    [
        ({"part": "hash"}, [1]),
        ({"part": "dense"}, [1, 2]),
        ({"part": "table"}, [3, 4, 5, 6]),
        ({"part": "table", "tensor": TABLE}, [3, 4, 5, 6]),
        ({"part": "table", "tensor": f"{TABLE}.shard_1.weight"}, [4, 6]),
        ({"part": "table", "tensor": "wte.weight"}, [7]),
        ({}, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_each_part_gets_only_its_own_files(hub, model, monkeypatch, what, expected):
    tensors, dense = (
        qwen_tensors(model, table_dtype="float8_e4m3fn", shards=3),
        dense_tensors(model),
    )
    hashing = {name: dense.pop(name) for name in [*dense] if "ple_embedding" in name}
    table = [{name: tensors[name]} for name in sorted(tensors) if name.startswith(TABLE)]
    embedding = {"wte.weight": np.ones((3, 4), np.float32)}
    write_checkpoint(hub.remote, qwen_config(model, shards=3), hashing, dense, *table, embedding)
    questions, ask = [], _native.checkpoint_files
    monkeypatch.setattr(_native, "checkpoint_files", lambda q: questions.append(q) or ask(q))
    _hub.locate("path", "owner/model", **what)
    assert sorted(hub.fetched) == sorted([CONFIG, INDEX, *numbered(7, *expected)])
    assert len(questions) <= 5  # the config, the index, all shards together, their scale, nothing


@pytest.mark.parametrize(
    ("write", "layer", "files"),
    [
        (write_mlx_serve, None, ["ngram_table.bin"]),
        (write_mtplx, None, ["ngram-table.safetensors"]),
        (write_exl3_deepseek, 1, ["ngram_embedding.safetensors"]),
        (write_omlx, 14, ["engram/codes.safetensors", "engram/scales.safetensors"]),
    ],
)
def test_a_side_file_is_fetched_only_for_its_table(hub, write, layer, files):
    models = write(hub.remote)
    model = models[layer] if layer else models
    _hub.locate("path", "owner/model", part="dense", layer=layer)
    hub.fetched.clear()
    assert_opens("owner/model", model, layer=layer)
    assert hub.fetched == files
    go_offline()
    assert_opens("owner/model", model, layer=layer)


def test_a_side_file_alone(hub):
    model = write_mlx_serve(hub.remote)
    assert fe.Table.load("owner/model/ngram_table.bin").rows == len(model.table)
    assert sorted(hub.fetched) == [CONFIG, "ngram_table.bin"]


@pytest.mark.foreign
def test_exl3s_table_and_the_constants_in_its_file(hub, tmp_path, rng):
    model = write_exl3(hub.remote, 4, 32)
    fe.convert(f"owner/model/{EXL3_FILE}", tmp_path / "table")
    assert sorted(hub.fetched) == [CONFIG, EXL3_FILE]
    table = fe.Table.load(tmp_path / "table", dtype="float32")
    np.testing.assert_array_equal(table.lookup(np.arange(table.rows)), model.table)
    shutil.rmtree(tmp_path / "cache")
    ids, _ = model.inputs(rng, (2, 9))
    np.testing.assert_array_equal(fe.Hasher.load("owner/model")(ids), model.row_ids(ids))
    assert_opens("owner/model", model)


def test_constants_in_a_file_that_no_index_lists(hub, model, rng):
    tensors = qwen_tensors(model)
    table = {name: tensors.pop(name) for name in [*tensors] if ".ple_embedding." in name}
    write_checkpoint(hub.remote, qwen_config(model), tensors)
    write_safetensors(hub.remote / "ple-table.safetensors", table)
    ids, _ = model.inputs(rng, (2, 9))
    np.testing.assert_array_equal(fe.Hasher.load("owner/model")(ids), model.row_ids(ids))


def test_deepseeks_split_gguf(hub):
    options = {"small_first_shard": True, "split_max_tensors": 1}
    models = write_deepseek_gguf(hub.remote / "m.gguf", "llama.cpp", "MXFP8", **options)
    fe.Hasher.load("owner/model", 14)
    assert hub.fetched == ["m-00001-of-00007.gguf"]
    assert_opens("owner/model", models[14], layer=14)
    assert "m-00007-of-00007.gguf" not in hub.fetched


def test_longcats_tables_are_not_fetched_for_a_layer(hub):
    model = write_longcat(hub.remote)
    assert_refused("owner/model", "open them as a Hasher and a Table")
    assert hub.fetched == [CONFIG, INDEX]
    assert fe.Table.load("owner/model").rows == sum(model.sizes)
    assert hub.fetched == [CONFIG, INDEX, *numbered(2, 2)]


def test_a_matrix_needs_no_config_and_no_engram_layer(hub):
    write_safetensors(hub.remote / "model.safetensors", {"wte.weight": np.ones((3, 4), np.float32)})
    for fetched in ("model.safetensors", CONFIG):
        _hub.locate("path", "owner/model", part="table", tensor="wte.weight")
        assert hub.fetched[-1] == fetched
        (hub.remote / CONFIG).write_text('{"model_type": "gpt2"}')


def test_deepseek_needs_its_tokenizer_and_one_layer(hub):
    models = write_deepseek(hub.remote)
    _hub.locate("path", "owner/model", part="hash", layer=14, token_map=np.zeros(3, np.int32))
    assert hub.fetched == [CONFIG, INDEX]
    _hub.locate("path", "owner/model", part="hash", layer=14)
    assert_opens("owner/model", models[14], layer=14)
    assert hub.fetched[2:] == ["tokenizer.json", "layer14.safetensors"]


def test_a_missing_tokenizer_is_named_before_the_table_is_fetched(hub):
    models = write_deepseek(hub.remote)
    (hub.remote / "tokenizer.json").unlink()
    with pytest.raises(fe.CheckpointError, match="tokenizer.json: .* missing"):
        fe.Layer.load("owner/model", layer=14)
    assert hub.fetched == [CONFIG, INDEX]
    (hub.remote / "engram_token_map.json").write_text(json.dumps(models[14].token_map.tolist()))
    assert_opens("owner/model", models[14], layer=14)


def test_without_a_listing_the_config_and_the_index_tell_all(tmp_path):
    write_deepseek(tmp_path)
    for path in (*tmp_path.glob("*.safetensors"), tmp_path / "tokenizer.json"):
        path.unlink()
    source = local_source("path", tmp_path, layer=14)
    answer = json.loads(_native.checkpoint_files(source))
    assert answer == {"files": ["layer14.safetensors", "tokenizer.json"]}
    for part, message in [("table", "listing: this is required"), ("rows", 'part: "rows" is not')]:
        with pytest.raises(ValueError, match=message):
            _native.checkpoint_files(source._replace(part=part))


def test_one_file_is_fetched_only_if_it_has_the_layer(hub, model):
    write_checkpoint(hub.remote, {"model_type": "gpt2"}, {})
    assert_refused("owner/model", "has no Engram layer")
    assert hub.fetched == [CONFIG]
    write_qwen(hub.remote, model)
    assert_opens("owner/model", model)


def test_a_file_that_the_repository_lacks_is_named(hub, model):
    write_checkpoint(hub.remote, qwen_config(model), OTHER_LAYER, qwen_tensors(model))
    (hub.remote / numbered(2, 2)[0]).unlink()
    assert_refused("owner/model", "00002-of-00002.safetensors: .* missing")


def test_gguf_parts_are_fetched_until_the_layer_is_whole(hub, model):
    (hub.remote / "Q8").mkdir()
    write_gguf(hub.remote / "Q8" / "m.gguf", model, split_max_tensors=7, small_first_shard=True)
    assert_refused("owner/model", "add one of these folders to the id: Q8")
    _hub.locate("path", "owner/model/Q8", part="hash")
    assert hub.fetched == ["Q8/m-00001-of-00003.gguf"]
    assert_opens("owner/model/Q8", model)
    assert hub.fetched[1:] == ["Q8/m-00002-of-00003.gguf"]
    write_gguf(hub.remote / "Q8" / "other.gguf", model)
    assert_refused("owner/model/Q8", "2 models; give the path of one")
    assert_opens("owner/model/Q8/other.gguf", model)


def test_a_gguf_that_is_refused_is_not_fetched_to_its_end(hub, model):
    blocks = {"table": ("I16", np.zeros((len(model.table), 32), np.uint8))}
    write_gguf(hub.remote / "m.gguf", model, blocks, split_max_tensors=2)
    assert_refused("owner/model", "has the type I16")
    assert hub.fetched == ["m-00001-of-00004.gguf"]


def test_an_id_may_name_a_part_that_the_layer_does_not_need(hub, model):
    write_checkpoint(hub.remote, qwen_config(model), OTHER_LAYER, qwen_tensors(model))
    write_gguf(hub.remote / "m.gguf", model, split_max_tensors=7, small_first_shard=True)
    unneeded = *numbered(2, 1), "m-00003-of-00003.gguf"
    for message in ("No such file", "Hub gave"):
        for name in (*unneeded, CONFIG, INDEX):
            assert_opens(f"owner/model/{name}", model)
        for name in ("other.gguf", "typo", *numbered(3, 1)):
            with pytest.raises(FileNotFoundError, match=f"{name}.* {message}"):
                fe.Layer.load(f"owner/model/{name}")
        go_offline()
    assert not {*unneeded} & {*hub.fetched}


def test_parts_without_an_index(hub, model):
    write_checkpoint(hub.remote, qwen_config(model), OTHER_LAYER, qwen_tensors(model))
    (hub.remote / INDEX).unlink()
    client.hf_hub_download("owner/model", *numbered(2, 1))  # and was then interrupted
    assert_opens(f"owner/model/{numbered(2, 1)[0]}", model)


def test_a_file_that_is_named_is_the_one_that_opens(hub, model):
    write_qwen(hub.remote, model)
    fe.convert(hub.remote, hub.remote / "model-nvfp4.safetensors", "nvfp4")
    ema = other_weights(model)
    names = write_variant(hub.remote, ema, "ema")
    assert fe.Layer.load("owner/model/model-nvfp4.safetensors").table_format == "nvfp4"
    for _ in ("online", "offline"):
        for name in names:
            assert_opens(f"owner/model/{name}", ema)
        go_offline()
    assert "model.safetensors" not in hub.fetched
    # The cache has two models now, but neither is the repository's own.
    with pytest.raises(FileNotFoundError, match="Hub gave"):
        fe.Layer.load("owner/model")


def test_weights_under_another_name_get_their_config_and_tokenizer(hub):
    models = write_deepseek(hub.remote)
    assert_opens("owner/model/layer14.safetensors", models[14], layer=14)


@pytest.mark.parametrize("downloader", ["ours", "another"])
def test_a_failed_download_of_a_new_commit_leaves_the_old_one(hub, model, downloader):
    write_checkpoint(hub.remote, qwen_config(model), OTHER_LAYER, qwen_tensors(model))
    if downloader == "ours":
        fe.Layer.load("owner/model")
    else:
        for name in hub.files():
            client.hf_hub_download("owner/model", name)
    old, newer = hub.commit(), other_weights(model)
    write_checkpoint(hub.remote, qwen_config(newer), OTHER_LAYER, qwen_tensors(newer))
    hub.broken = {*numbered(2, 2)}
    with pytest.raises(client.errors.HfHubHTTPError):
        fe.Layer.load("owner/model")
    assert old in client.try_to_load_from_cache("owner/model", CONFIG)
    if downloader == "ours":
        client.hf_hub_download("owner/model", CONFIG)  # moves the branch, as transformers does
    go_offline()
    assert_opens("owner/model", model)

    constants.HF_HUB_OFFLINE, hub.broken = False, set()
    for _ in ("online", "offline"):
        assert_opens("owner/model", newer)
        go_offline()


def test_a_small_part_of_a_new_commit_leaves_the_old_table(hub):
    models = write_deepseek(hub.remote)
    fe.Layer.load("owner/model", layer=14)
    (hub.remote / "README.md").write_text("new")
    _hub.locate("path", "owner/model", part="hash", layer=14)
    go_offline()
    assert_opens("owner/model", models[14], layer=14)


def test_a_file_whose_blob_was_deleted_is_fetched_again(hub, model, tmp_path):
    write_qwen(hub.remote, model)
    fe.Layer.load("owner/model")
    shutil.rmtree(tmp_path / "cache" / "models--owner--model" / "blobs")
    assert_opens("owner/model", model)


def test_onnx(hub, model):
    pytest.importorskip("onnx")
    folder, other = hub.remote / "onnx", qwen_model(width=8)
    write_onnx(folder, onnx_export(model), model.vocab_size, divided=True)
    (folder / "whole.onnx").write_bytes(onnx_export(other).SerializeToString())
    _hub.locate("path", "owner/model/onnx", part="table")
    assert "onnx/engram.onnx.data" in hub.fetched and "onnx/model.onnx.data" not in hub.fetched
    assert_opens("owner/model/onnx", model)
    assert "onnx/whole.onnx" not in hub.fetched
    assert_opens("owner/model/onnx/whole.onnx", other)


def test_converted_layers_are_not_fetched_to_be_told_apart(hub, model, checkpoint):
    fe.convert(checkpoint, hub.remote / "layer.safetensors")
    assert_opens("owner/model", model)
    fe.convert(checkpoint, hub.remote / "small.safetensors", "nvfp4")
    assert_refused("owner/model", "2 models; give the path of one")
    assert hub.fetched == ["layer.safetensors"]


def test_what_is_neither_here_nor_there(hub, monkeypatch):
    for path, message in [("owner/typo", "Hub gave: .*404"), ("remote/typo", "No such file")]:
        with pytest.raises(FileNotFoundError, match=f"{path}.*{message}"):
            fe.Layer.load(path)
    monkeypatch.setitem(sys.modules, "huggingface_hub.constants", None)
    with pytest.raises(FileNotFoundError, match=r"flash-engram\[hub\]"):
        fe.Layer.load("owner/model")
