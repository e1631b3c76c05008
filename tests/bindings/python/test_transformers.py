"""flash_engram.transformers: whole models beside those of transformers alone."""

import copy
import functools
import inspect
import os
import shutil
import tempfile
import types

import numpy as np
import pytest
from support import Hole, write_safetensors
from support import transformers_models as models
from support.hy4 import write_hy4
from support.transformers_models import (
    assert_same,
    change_config,
    from_pretrained,
    rewrite_table,
)
from support.trellis import EXL3_FILE, exl3_tensors

import flash_engram as fe

pytestmark = [pytest.mark.devices("cpu", "cuda"), pytest.mark.foreign]

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
only_fused = pytest.mark.parametrize("fused", [True], ids=["fused"])


@pytest.fixture(autouse=True)
def torch():
    torch, _ = models.import_both()
    with torch.no_grad(), torch.backends.cudnn.flags(allow_tf32=False):
        yield torch


@pytest.fixture(params=[False, True], ids=["default", "fused"])
def fused(request):
    return request.param


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    model, folder = models.text_model(ple_layer_ids=[1, 2]), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    return model, folder


@pytest.fixture(scope="module")
def pairs(saved_model):
    model, folder = saved_model
    return functools.cache(
        lambda device, fused: (
            copy.deepcopy(model).to(device),
            from_pretrained(folder, fused=fused).to(device),
        )
    )


@pytest.fixture
def both(pairs, device, fused):
    """The model of transformers alone, and ours."""
    return pairs(device, fused)


@pytest.fixture
def batch(device):
    return models.padded_batch(device)


def generate(model, **options):
    return model.generate(**options, min_new_tokens=12, max_new_tokens=12, do_sample=False).tolist()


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


@only_fused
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


@only_fused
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


@only_fused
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


@only_fused
def test_their_cache_is_refused(both, batch):
    theirs, ours = both
    logits(theirs, batch["input_ids"], cache := new_cache(theirs))
    with pytest.raises(ValueError, match=r"^cache: "):
        logits(ours, batch["input_ids"], cache)


@only_fused
def test_a_decoding_step_compiles_as_one_graph(torch, both, batch):
    ours = both[1].model.layers[1].engram
    hidden = torch.randn(3, 9, 128).to(ours.device)
    expected = ours(batch["input_ids"], hidden)
    step = torch.compile(ours.add_memory, fullgraph=True, backend="aot_eager")
    cache = new_cache(both[1])
    for t in range(9):
        kwargs = {"ple_input_ids": batch["input_ids"][:, [t]], "cache": cache}
        assert_same((step if t else ours.add_memory)(hidden[:, [t]], kwargs), expected[:, [t]])


def test_a_compiled_decoder_layer_has_the_memory_term(torch, both, batch):
    hidden = torch.randn(3, 9, 128).to(batch["input_ids"].device)
    theirs, ours = (model.model.layers[1] for model in both)
    options = {"position_embeddings": None, "ple_input_ids": batch["input_ids"]}
    compiled = torch.compile(lambda: ours(hidden, **options), backend="eager")
    assert_same(compiled(), theirs(hidden, **options))


@pytest.mark.devices("cuda")
def test_generate_raises_a_failed_read(saved_model, batch, fused, tmp_path):
    shutil.copytree(saved_model[1], tmp_path / "model")
    ours = from_pretrained(tmp_path / "model", "disk", fused=fused, device="cuda")
    os.utime(tmp_path / "model" / "model.safetensors", (0, 0))
    with pytest.raises(fe.CheckpointError):
        ours.generate(**batch, max_new_tokens=1, do_sample=False)


def test_hidden_states_are_those_before_the_layer(both, batch):
    theirs, ours = (model(batch["input_ids"], output_hidden_states=True) for model in both)
    for found, expected in zip(ours.hidden_states, theirs.hidden_states, strict=True):
        assert_same(found, expected)


@pytest.mark.parametrize("change", ["eos_token_id", "rms_norm_eps", "config", "variant"])
def test_overrides_reach_the_layer(torch, saved_model, batch, device, fused, change, tmp_path):
    model, folder = saved_model
    options = {"eos_token_id": 12} if change == "eos_token_id" else {"rms_norm_eps": 0.5}
    if change == "config":
        options = {"config": copy.deepcopy(model.config)}
        options["config"].eos_token_id = 12
    if change == "variant":
        folder, options = shutil.copytree(folder, tmp_path / "model"), {"variant": "ema"}
        other = models.text_model(1, ple_layer_ids=[1, 2])
        other.save_pretrained(folder, max_shard_size="100KB", **options)
    ids = batch["input_ids"]
    expected = type(model).from_pretrained(folder, **options).to(device)(ids).logits
    assert not torch.allclose(expected.cpu(), model(ids.cpu()).logits, atol=0.1)
    assert_same(
        from_pretrained(folder, fused=fused, device=device, **options)(ids).logits, expected
    )


def test_options_reach_both_libraries(torch, saved_model, batch, device, fused):
    model, folder = saved_model
    ours, report = from_pretrained(
        folder.parent,
        "disk",
        fused=fused,
        subfolder=folder.name,
        device=device,
        dtype=torch.bfloat16,
        model_class=models.import_both()[1].AutoModelForCausalLM,
        engram={"device": "reference", "cache_bytes": 0},
        output_loading_info=True,
    )
    assert isinstance(ours, type(model))
    assert not any(report.values())
    absent = ".ple." if fused else "ngram_embedding"
    assert set(ours.state_dict()) == {name for name in model.state_dict() if absent not in name}
    assert ours(**batch).logits.isfinite().all()
    layer = ours.model.layers[1].engram.layer
    assert (layer.device, layer.dtype, layer.table) == ("reference", "bfloat16", "disk")
    assert layer.stats()["rows"] >= 15 * layer.heads
    assert layer.stats()["cached_bytes"] == 0
    with pytest.raises(TypeError, match="^engram: 'shard' is unknown"):
        from_pretrained(folder, engram={"shard": (0, 2)})


def test_a_fused_layer_refuses_what_would_change_it(torch, saved_model, batch, device, tmp_path):
    import peft

    from flash_engram.transformers import train_rows

    model, folder = saved_model
    ours = from_pretrained(folder, device=device, engram={"projection": "fp8"})
    with torch.enable_grad(), pytest.raises(RuntimeError, match="computes no gradients"):
        ours(**batch).logits.sum().backward()
    config = peft.LoraConfig(target_modules=["key_proj", "q_proj"], init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(model), config).save_pretrained(tmp_path / "adapter")
    for refused in [
        lambda: ours.save_pretrained(tmp_path / "copy"),
        lambda: ours.model.save_pretrained(tmp_path / "copy"),
        lambda: ours.load_state_dict(model.state_dict(), strict=False),
        lambda: train_rows(ours, [1, 2]),
        lambda: copy.deepcopy(ours).load_adapter(str(tmp_path / "adapter")),
        lambda: peft.PeftModel.from_pretrained(copy.deepcopy(ours), tmp_path / "adapter"),
    ]:
        with pytest.raises(ValueError, match="fused, and so frozen"):
            refused()
    assert not (tmp_path / "copy").exists()


def test_no_write_to_a_weight_is_missed(torch, saved_model, batch, device):
    """`.data` leaves the version counter and the address as they were."""
    from flash_engram.transformers import fuse

    theirs = copy.deepcopy(saved_model[0]).to(device)
    ours = from_pretrained(saved_model[1], device=device)
    ids, hidden = batch["input_ids"], torch.randn(3, 9, 128).to(device)
    for name in "key_proj", "norm_conv":
        for model in theirs, ours:
            getattr(model.model.layers[1].ple, name).weight.data.neg_()
        assert_same(ours(ids).logits, theirs(ids).logits)
        expected = hidden + theirs.model.layers[1].ple(hidden, ids, None)
        assert_same(ours.model.layers[1].engram(ids, hidden), expected)
    ours.config.eos_token_id = 12  # as Trainer does, and too late for the layer
    assert_same(fuse(copy.deepcopy(ours))(ids).logits, theirs(ids).logits)
    assert ours.model.layers[1].ple is not None


def test_a_state_dict_brings_its_table(torch, saved_model, batch, device, tmp_path):
    ours, other = (
        from_pretrained(saved_model[1], "disk"),
        models.text_model(1, ple_layer_ids=[1, 2]),
    )
    ours.load_state_dict(weights := other.state_dict())
    ids, expected = batch["input_ids"], other(batch["input_ids"].cpu()).logits
    assert_same(ours.to(device)(ids).logits, expected)
    ours.save_pretrained(tmp_path)
    assert_same(type(other).from_pretrained(tmp_path)(ids.cpu()).logits, expected)
    name = "model.layers.1.ple.ple_embedding.ngram_embedding.weight"
    with pytest.raises(ValueError, match=r"the shape is \(5, 32\)"):
        ours.load_state_dict({name: weights[name][:5]}, strict=False)


@pytest.mark.devices("cpu")
def test_a_tensor_that_is_missing_or_unknown(saved_model, tmp_path):
    from safetensors.numpy import load_file

    tensors = load_file(saved_model[1] / "model.safetensors")
    shutil.copy(saved_model[1] / "config.json", tmp_path)
    conv = next(name for name in tensors if name.endswith("1.ple.conv1d.weight"))
    for changed, message in [
        ({name: tensors[name] for name in tensors if name != conv}, "conv1d.weight is missing"),
        (tensors | {conv.replace("weight", "bias"): tensors[conv]}, "no use for .*conv1d.bias"),
    ]:
        write_safetensors(tmp_path / "model.safetensors", changed)
        with pytest.raises(fe.CheckpointError, match=message):
            from_pretrained(tmp_path)


@pytest.mark.parametrize("fused", [False], ids=["default"])
def test_repository_id_in_the_hubs_cache(saved_model, both, batch, device, tmp_path):
    repository, commit = tmp_path / "models--tests--small", "0" * 40
    shutil.copytree(saved_model[1], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    ours = from_pretrained("tests/small", device=device, cache_dir=tmp_path, local_files_only=True)
    assert generate(ours, **batch) == generate(both[0], **batch)


def test_device_map(saved_model, both, batch, device, fused, tmp_path):
    from accelerate.hooks import remove_hook_from_module

    ours = from_pretrained(saved_model[1], fused=fused, device_map=device)
    assert ours.model.layers[1].engram.layer.device.startswith(device)
    assert generate(ours, **batch) == generate(both[0], **batch)
    parts = ["embed_tokens", "hyper_connection_mixer", "rotary_emb", "layers.0", "layers.2"]
    main = 0 if device == "cuda" else device
    places = dict.fromkeys(["lm_head", *(f"model.{part}" for part in parts)], main)
    places["model.layers.1"] = "disk"
    ours = from_pretrained(saved_model[1], fused=fused, device_map=places, offload_folder=tmp_path)
    expected = both[0](batch["input_ids"]).logits
    assert_same(ours(batch["input_ids"]).logits, expected)
    remove_hook_from_module(ours.model.layers[0], recurse=True)
    assert_same(ours(batch["input_ids"]).logits, expected)


def test_vision_model(batch, device, fused, tmp_path):
    theirs = models.vision_model()
    theirs.save_pretrained(tmp_path)
    ours = from_pretrained(tmp_path, fused=fused, device=device)
    assert isinstance(ours, type(theirs))
    assert generate(ours, **batch) == generate(theirs.to(device), **batch)


@pytest.mark.parametrize("table", ["fp8", "fp8-declared", "nvfp4"])
def test_quantized_table(torch, batch, device, fused, rng, tmp_path, table):
    theirs = models.text_model(split_ngram_parts=1)
    theirs.save_pretrained(tmp_path)
    if table.startswith("fp8"):
        models.store_in_fp8(theirs, tmp_path, declared=table == "fp8-declared")
    else:
        weight, scale = models.table_weight(theirs), np.array([0.125], np.float32)
        codes = rng.integers(0, 16, weight.shape, np.uint8)
        blocks = rng.uniform(1, 4, (len(codes), 2)).astype("float8_e4m3fn")
        packed = codes[:, ::2] | codes[:, 1::2] << 4
        stored = {"shard_0.weight": packed, "shard_0.weight_scale": blocks, "weight_scale_2": scale}
        rewrite_table(tmp_path, stored)
        rows = E2M1[codes] * blocks.astype(np.float32).repeat(16, 1)
        weight.copy_(torch.from_numpy(rows * scale))
    ours = from_pretrained(tmp_path, fused=fused, device=device)
    assert generate(ours, **batch) == generate(theirs.to(device), **batch)
    if table == "nvfp4" and not fused:
        ours.model.layers[1].ple.ple_embedding.ngram_embedding.train_rows([1])
        with pytest.raises(ValueError, match="^merge_rows: the table is nvfp4"):
            ours.save_pretrained(tmp_path / "copy", merge_rows=True)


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
    with pytest.raises(ValueError, match="the table is from .*layer.safetensors"):
        ours.save_pretrained(tmp_path / "copy")


@pytest.mark.devices("cpu")
def test_the_table_of_another_hash_is_refused(saved_model, tmp_path):
    models.text_model(ple_layer_ids=[1, 2], seed=7).save_pretrained(tmp_path)
    with pytest.raises(fe.CheckpointError, match="another model's: its multipliers"):
        from_pretrained(saved_model[1], engram={"path": tmp_path})


@pytest.mark.devices("cpu")
@pytest.mark.parametrize("found", ["beside the model", "by its path"])
def test_the_hash_is_compared_where_transformers_derives_it(torch, batch, rng, tmp_path, found):
    """As in an EXL3 model, only the table's file has the constants."""
    from safetensors.numpy import load, save_file

    theirs, folder = models.text_model(), tmp_path / "model"
    theirs.save_pretrained(folder)
    tensors = load((folder / "model.safetensors").read_bytes())
    save_file(
        {name: t for name, t in tensors.items() if ".ple_embedding." not in name},
        folder / "model.safetensors",
    )

    def with_table_of(model):
        source = tempfile.mkdtemp(dir=tmp_path)
        model.save_pretrained(source)
        if found == "by its path":
            return from_pretrained(folder, engram={"path": source})
        hasher = models.engram_layers(model)[0].ple_embedding
        constants = types.SimpleNamespace(
            table=models.table_weight(model),
            sizes=hasher.ngram_heads_vocab_sizes.numpy(),
            offsets=hasher.ngram_heads_offsets.numpy(),
            multipliers=hasher.layer_multipliers.numpy(),
        )
        stored = {models.TABLE + n: t for n, t in exl3_tensors(constants, 4, 1, rng).items()}
        marks = {"format": "exl3_ngram_trellis", "version": "1", "codebook": "mul1"}
        write_safetensors(folder / EXL3_FILE, stored, marks | {"K": "4", "row_dim": "32"})
        weight = models.table_weight(model)
        weight.copy_(fe.Table.load(folder).lookup(torch.arange(len(weight))))
        return from_pretrained(folder)

    assert_same(with_table_of(theirs)(**batch).logits, theirs(**batch).logits)
    with pytest.raises(fe.CheckpointError, match="another model's: its multipliers"):
        with_table_of(models.text_model(seed=7))


def test_a_table_that_pytorch_could_never_hold(batch, device, fused, tmp_path):
    """A sparse table of 256 GB, in one file with all else."""
    models.text_model().save_pretrained(tmp_path)
    rewrite_table(tmp_path, {f"shard_{k}.weight": Hole((2**24, 32), "float32") for k in range(128)})
    change_config(tmp_path, split_ngram_parts=128)
    ours = from_pretrained(tmp_path, fused=fused, device=device)
    assert ours.model.layers[1].engram.layer.table_bytes == 2**38
    assert ours(**batch).logits.isfinite().all()


def test_norms_that_are_said_to_hold_their_one(tmp_path):
    models.text_model().save_pretrained(tmp_path)
    change_config(tmp_path, qwen4_norm_convention="folded")
    with pytest.raises(fe.CheckpointError, match="qwen4_norm_convention is 'folded'"):
        from_pretrained(tmp_path)


def test_no_model_or_one_without_the_layer(device, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        from_pretrained(str(tmp_path / "nowhere"))
    models.import_both()[1].GPT2Config().save_pretrained(tmp_path)
    with pytest.raises(fe.CheckpointError, match="gpt2 model has no Engram layer"):
        from_pretrained(tmp_path, device=device)


def test_another_family_is_refused_by_name(tmp_path):
    write_hy4(tmp_path)
    with pytest.raises(fe.CheckpointError, match=r"type is hy_v4_flash, .*EngramLayer\.load"):
        from_pretrained(tmp_path)
