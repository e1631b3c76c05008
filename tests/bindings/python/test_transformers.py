"""flash_engram.transformers: whole models with and without our layer."""

import copy
import functools
import inspect
import json
import shutil

import numpy as np
import pytest
from support import QWEN_PREFIX, Hole, to_numpy, write_safetensors
from support import transformers_models as models

import flash_engram as fe

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.foreign]

PROMPTS = [[0, 0, 0, 0, 11, 12, 5, 14, 15], [21, 22, 23, 24, 25, 26, 27, 28, 5], [0] * 8 + [39]]
TABLE = QWEN_PREFIX + "ple_embedding.ngram_embedding."
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


@pytest.fixture(autouse=True)
def torch():
    torch, _ = models.import_both()
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        yield torch


def from_pretrained(*arguments, **options):
    import flash_engram.transformers

    return flash_engram.transformers.from_pretrained(*arguments, **options)


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    model, folder = models.text_model(ple_layer_ids=[1, 2]), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture(scope="module")
def pairs(saved_model):
    model, folder = saved_model
    return functools.cache(
        lambda device: (copy.deepcopy(model).to(device), from_pretrained(folder).to(device))
    )


@pytest.fixture
def both(pairs, device):
    """The model of transformers alone, and ours."""
    return pairs(device)


@pytest.fixture
def batch(torch, device):
    ids = torch.tensor(PROMPTS, device=device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generate(model, **options):
    return model.generate(**options, min_new_tokens=12, max_new_tokens=12, do_sample=False).tolist()


def assert_same(found, expected):
    np.testing.assert_allclose(to_numpy(found), to_numpy(expected), atol=2e-3)


def new_cache(model):
    return models.import_both()[1].DynamicCache(config=model.config)


def logits(model, ids, cache):
    keyword = (
        "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    )
    return model(ids, use_cache=True, **{keyword: cache}).logits


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3, "num_return_sequences": 2}, {"use_cache": False}],
    ids=["greedy", "beams", "no-cache"],
)
def test_generates_the_same_from_a_left_padded_batch(both, batch, options):
    theirs, ours = both
    assert generate(ours, **batch, **options) == generate(theirs, **batch, **options)


def test_the_layer_decides_tokens(both, batch):
    """Otherwise the other tests here would pass without it."""
    without = copy.deepcopy(both[0])
    without.model.layers[1].ple.conv1d.weight.zero_()
    assert generate(without, **batch) != generate(both[0], **batch)


def test_a_static_cache_is_reset_for_each_request(both, batch):
    theirs, ours = both
    options = {"cache_implementation": "static", "disable_compile": True}
    expected = generate(theirs, **batch, **options)
    assert [generate(ours, **batch, **options) for _ in range(2)] == [expected] * 2


def test_a_cache_that_is_reused_copied_and_reordered(torch, both, device):
    ids = torch.randint(64, (3, 20), generator=torch.manual_seed(1)).to(device)
    order = torch.tensor([2, 0, 0], device=device)

    def story(model):
        cache = new_cache(model)
        yield logits(model, ids[:, :1], cache)
        yield logits(model, ids[:, 1:12], cache)
        twin = copy.deepcopy(cache)
        yield logits(model, ids[:, 12:], cache)
        yield logits(model, ids[:, 15:16], twin)
        twin.reorder_cache(order)
        yield logits(model, ids[:, 16:], twin)

    for expected, found in zip(*map(story, both), strict=True):
        assert_same(found, expected)


def test_a_cache_that_is_cropped(torch, both, device):
    """Only the Engram layer is run, as not every release can crop the layers around it."""
    theirs, ours = both[0].model.layers[1].ple, both[1].model.layers[1].engram
    ids = torch.randint(64, (2, 400), generator=torch.manual_seed(1)).to(device)
    hidden = torch.randn(2, 400, 128).to(device)
    expected, cache = hidden + theirs(hidden, ids, None), new_cache(both[1])
    entry = cache.layers[1]
    entry.update_conv_state(torch.zeros(2, 1, 4, device=device))

    def feed(first, last, wrong=0):
        given = ids[:, first : last + wrong].clone()
        given[:, last - first :] = 1
        kwargs = {"ple_input_ids": given, "past_key_values": cache}
        out = ours.add_memory(hidden[:, first : last + wrong], kwargs)
        assert_same(out[:, : last - first], expected[:, first:last])

    feed(0, 10)
    entry.activate_past_recording()
    feed(10, 12, wrong=3)
    entry.crop(-3)
    feed(12, 300)
    feed(300, 300, wrong=2)
    entry.crop(-20)
    feed(282, 290)
    entry.crop(0)
    feed(290, 291, wrong=1)
    entry.crop(-1)
    entry.record_past = False
    feed(291, 292)
    feed(292, 300)
    entry.reset()
    entry.activate_past_recording()
    feed(0, 300)
    entry.crop(-299)
    with pytest.raises(ValueError, match=r"^cache: a crop"):
        feed(1, 2)


def test_drafts_from_the_prompt(torch, both, device):
    theirs, ours = both
    ids = torch.arange(6, 64, device=device)[None]
    try:
        expected = generate(theirs, input_ids=ids, prompt_lookup_num_tokens=4)
    except ValueError as error:
        pytest.skip(f"this release of transformers refuses drafts: {error}")
    assert generate(ours, input_ids=ids, prompt_lookup_num_tokens=4) == expected


def test_packed_rows_are_separate_sequences(torch, both, device):
    theirs, ours = both[0].model.layers[1].ple, both[1].model.layers[1].engram
    ids = torch.randint(64, (2, 30), generator=torch.manual_seed(1)).to(device)
    hidden, cache = torch.randn(2, 30, 128).to(device), new_cache(both[1])
    seq_idx = (torch.arange(30) >= torch.tensor([[13], [30]])).int()
    outs = []
    for cut in (slice(0, 8), slice(8, 20), slice(20, 30)):
        kwargs = {"ple_input_ids": ids[:, cut], "seq_idx": seq_idx[:, cut], "cache": cache}
        outs.append(ours.add_memory(hidden[:, cut], kwargs))
    for span in np.s_[:1, :13], np.s_[:1, 13:], np.s_[1:, :]:
        assert_same(torch.cat(outs, 1)[span], hidden[span] + theirs(hidden[span], ids[span], None))


def test_their_cache_is_refused(both, batch):
    theirs, ours = both
    logits(theirs, batch["input_ids"], cache := new_cache(theirs))
    with pytest.raises(ValueError, match=r"^cache: "):
        logits(ours, batch["input_ids"], cache)


def test_a_decoding_step_compiles_as_one_graph(torch, both, batch):
    ours = both[1].model.layers[1].engram
    hidden = torch.randn(3, 9, 128).to(ours.device)
    expected = ours(batch["input_ids"], hidden)
    step = torch.compile(ours.add_memory, fullgraph=True, backend="aot_eager")
    cache = new_cache(both[1])
    for t in range(9):
        kwargs = {"ple_input_ids": batch["input_ids"][:, [t]], "cache": cache}
        assert_same((step if t else ours.add_memory)(hidden[:, [t]], kwargs), expected[:, [t]])


def test_gradients_and_saving_are_refused(torch, both, batch, tmp_path):
    theirs, ours = both
    with torch.enable_grad():
        out = ours(**batch).logits
        assert_same(out[1], theirs(**batch).logits[1])
        with pytest.raises(RuntimeError, match="FlashEngram computes no gradients"):
            out.sum().backward()
    with pytest.raises(NotImplementedError, match="Engram"):
        ours.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_options_reach_both_libraries(torch, saved_model, batch, device):
    model, folder = saved_model
    ours, report = from_pretrained(
        folder.parent,
        "disk",
        subfolder=folder.name,
        device=device,
        dtype=torch.bfloat16,
        model_class=models.import_both()[1].AutoModelForCausalLM,
        engram={"device": "reference"},
        output_loading_info=True,
    )
    assert isinstance(ours, type(model))
    assert not any(report.values())
    assert not [name for name in ours.state_dict() if ".ple." in name]
    layer = ours.model.layers[1].engram.layer
    assert (layer.device, layer.dtype, layer.table) == ("reference", "bfloat16", "disk")
    assert ours(**batch).logits.isfinite().all()


def test_repository_id_in_the_hubs_cache(saved_model, both, batch, device, tmp_path):
    repository, commit = tmp_path / "models--tests--small", "0" * 40
    shutil.copytree(saved_model[1], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    ours = from_pretrained("tests/small", device=device, cache_dir=tmp_path, local_files_only=True)
    assert generate(ours, **batch) == generate(both[0], **batch)


def test_device_map(saved_model, both, batch, device):
    pytest.importorskip("accelerate")
    ours = from_pretrained(saved_model[1], device_map=device)
    assert ours.model.layers[1].engram.layer.device.startswith(device)
    assert generate(ours, **batch) == generate(both[0], **batch)


def test_vision_model(batch, device, tmp_path):
    theirs = models.vision_model()
    theirs.save_pretrained(tmp_path)
    ours = from_pretrained(tmp_path, device=device)
    assert isinstance(ours, type(theirs))
    assert generate(ours, **batch) == generate(theirs.to(device), **batch)


def change_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite_table(folder, tensors):
    from safetensors.numpy import load_file

    old = load_file(folder / "model.safetensors")
    kept = {name: tensor.copy() for name, tensor in old.items() if not name.startswith(TABLE)}
    del old
    write_safetensors(folder / "model.safetensors", kept | tensors)


@pytest.mark.parametrize("table", ["fp8", "fp8-declared", "nvfp4"])
def test_quantized_table(torch, batch, device, rng, tmp_path, table):
    theirs = models.text_model(split_ngram_parts=1)
    theirs.save_pretrained(tmp_path)
    weight = theirs.model.layers[1].ple.ple_embedding.ngram_embedding.weight
    scale = np.array([0.125], np.float32)
    if table == "fp8-declared":  # so that transformers' own quantizer goes through the model
        pytest.importorskip("accelerate")
        quantization = {
            "quant_method": "fp8",
            "modules_to_convert": ["ngram_embedding"],
            "modules_to_not_convert": ["lm_head", ".*(attn|mlp|hyper_connection|_proj).*"],
        }
        change_config(tmp_path, quantization_config=quantization)
    if table.startswith("fp8"):
        codes = (8 * rng.standard_normal(weight.shape)).astype("float8_e4m3fn")
        stored, rows = {"shard_0.weight": codes, "weight_scale": scale}, codes.astype(np.float32)
    else:
        codes = rng.integers(0, 16, weight.shape, np.uint8)
        blocks = rng.uniform(1, 4, (len(codes), 2)).astype("float8_e4m3fn")
        packed = codes[:, ::2] | codes[:, 1::2] << 4
        stored = {"shard_0.weight": packed, "shard_0.weight_scale": blocks, "weight_scale_2": scale}
        rows = E2M1[codes] * blocks.astype(np.float32).repeat(16, 1)
    rewrite_table(tmp_path, {TABLE + name: tensor for name, tensor in stored.items()})
    weight.copy_(torch.from_numpy(rows * scale))
    ours = from_pretrained(tmp_path, device=device)
    assert generate(ours, **batch) == generate(theirs.to(device), **batch)


def test_a_converted_layer_and_a_qwen4_moe_model(torch, batch, device, tmp_path):
    transformers = models.import_both()[1]
    if not hasattr(transformers, "Qwen4MoeForCausalLM"):
        pytest.skip("this release of transformers has no Qwen4-MoE")
    config = transformers.Qwen4MoeTextConfig(**models.SMALL_TEXT_MODEL)
    torch.manual_seed(0)
    theirs = transformers.Qwen4MoeForCausalLM(config).eval()
    models.randomize(*models.engram_layers(theirs))
    theirs.save_pretrained(tmp_path / "model")
    fe.convert(tmp_path / "model", tmp_path / "layer.safetensors", table_type="nvfp4")
    ours = from_pretrained(
        tmp_path / "model", device=device, engram={"path": tmp_path / "layer.safetensors"}
    )
    weight = theirs.model.layers[1].ple.ple_embedding.ngram_embedding.weight
    rounded = ours.model.layers[1].engram.lookup(torch.arange(len(weight)))
    assert 0.01 < (rounded - weight).norm() / weight.norm() < 0.2
    weight.copy_(rounded)
    assert generate(ours, **batch) == generate(theirs.to(device), **batch)


def test_a_table_that_pytorch_could_never_hold(batch, device, tmp_path):
    """A sparse table of 256 GB, in files of their own as a real checkpoint has them."""
    models.text_model().save_pretrained(tmp_path)
    rewrite_table(tmp_path, {})
    from safetensors import safe_open

    with safe_open(tmp_path / "model.safetensors", "np") as file:
        index = dict.fromkeys(file.keys(), "dense.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / "dense.safetensors")
    for k in range(128):
        name = f"{TABLE}shard_{k}.weight"
        index[name] = f"table-{k}.safetensors"
        write_safetensors(tmp_path / index[name], {name: Hole((2**24, 32), "float32")})
    text = json.dumps({"metadata": {}, "weight_map": index})
    (tmp_path / "model.safetensors.index.json").write_text(text)
    change_config(tmp_path, split_ngram_parts=128)
    ours = from_pretrained(tmp_path, device=device)
    assert ours.model.layers[1].engram.layer.table_bytes == 2**38
    assert ours(**batch).logits.isfinite().all()


def test_no_model_or_one_without_the_layer(device, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        from_pretrained(str(tmp_path / "nowhere"))
    models.import_both()[1].GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(fe.CheckpointError, match="gpt2 model has no Engram layer"):
        from_pretrained(tmp_path, device=device)
