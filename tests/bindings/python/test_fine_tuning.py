"""Training a model whose table is ours, against the same training of transformers' own."""

import json
import subprocess
import sys

import numpy as np
import pytest
from support import relative_error, to_numpy
from support import transformers_models as models
from support.launch import environment, launch
from support.training import assert_learned_alike, texts, train, trainable
from support.transformers_models import TABLE, assert_same, from_pretrained

pytestmark = [
    pytest.mark.devices("cpu", "cuda"),
    pytest.mark.foreign,
    # Its successor is not in every release that is supported.
    pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated"),
]


@pytest.fixture(autouse=True)
def torch():
    torch, _ = models.import_both()
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield torch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    models.text_model().save_pretrained(folder)
    return folder


@pytest.fixture
def both(folder):
    """On the CPU, from where Trainer moves them. The table of transformers' own is frozen."""
    options = {"experts_implementation": "eager"}
    theirs = models.import_both()[1].AutoModelForCausalLM.from_pretrained(folder, **options)
    models.table_weight(theirs).requires_grad_(False)
    return theirs, from_pretrained(folder, "disk", **options)


def with_lora(model):
    import peft
    import torch

    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))


def logits(model):
    import torch

    with torch.no_grad():
        return model(texts().to(model.device)).logits.cpu()


@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("kind", ["lora", "full"])
def test_trainer_gives_the_weights_of_transformers_own(both, device, kind, autocast, tmp_path):
    theirs, ours = map(with_lora, both) if kind == "lora" else both
    start = trainable(theirs)
    for model in theirs, ours:
        train(model, tmp_path, device, gradient_checkpointing=True, bf16=autocast)
    # A GPU adds some gradients in any order, and bfloat16 then rounds a few the other way.
    bound = 0 if device == "cpu" else 0.05 if autocast else 1e-3
    assert_learned_alike(trainable(ours), trainable(theirs), start, bound)
    assert (
        models.engram_layers(ours)[0].ple_embedding.ngram_embedding.table.device[:3] == device[:3]
    )


def test_an_adapter_is_served_merged_fused_and_saved(folder, both, device, tmp_path):
    import peft

    from flash_engram.transformers import fuse

    tuned = train(with_lora(both[1]), tmp_path, device)
    expected = logits(tuned)
    assert (expected - logits(both[0])).abs().max() > 0.1
    tuned.save_pretrained(tmp_path / "adapter")
    for base in both[0], from_pretrained(folder):
        assert_same(logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")), expected)
    with pytest.raises(ValueError, match=r"^ple.key_proj: it has an adapter"):
        fuse(tuned)
    merged = tuned.merge_and_unload()
    assert_same(logits(merged), expected)
    merged.save_pretrained(tmp_path / "merged")
    assert_same(logits(type(both[0]).from_pretrained(tmp_path / "merged")), expected)
    assert_same(logits(fuse(merged)), expected)


def test_trained_rows_equal_dense_training_of_the_table(both, device, tmp_path):
    from flash_engram.transformers import train_rows

    theirs, ours = (model.requires_grad_(False) for model in both)
    table = models.table_weight(theirs).requires_grad_()
    start = to_numpy(table).copy()
    count = train_rows(ours, texts())
    for model in both:
        train(model, tmp_path, device, gradient_checkpointing=True)
    embedding = models.engram_layers(ours)[0].ple_embedding.ngram_embedding
    ids, change = to_numpy(embedding.trained_ids), to_numpy(table) - start
    # Only a text's last token predicts nothing.
    assert 0.8 * count < change.any(1).sum() <= count == len(ids)
    assert not np.delete(change, ids, 0).any()
    assert relative_error(to_numpy(embedding.trained_delta), change[ids]) < 1e-3
    assert_same(logits(ours), logits(theirs))


@pytest.mark.devices("cpu")
def test_the_rows_are_those_that_the_tokens_read(torch, folder, device):
    from flash_engram.transformers import train_rows

    options, batch, read = {"eos_token_id": 12}, models.padded_batch("cpu"), []
    theirs = models.import_both()[1].AutoModelForCausalLM.from_pretrained(folder, **options)
    table = models.engram_layers(theirs)[0].ple_embedding.ngram_embedding
    table.register_forward_pre_hook(lambda _, ids: read.append(ids[0]))
    theirs(**batch)
    expected = read[0][batch["attention_mask"] == 1].unique()
    ragged = [[token for token in prompt if token] for prompt in models.PROMPTS]
    for calls in [batch.values()], [[ragged]], [[sequence] for sequence in ragged]:
        ours = from_pretrained(folder, **options)
        counts = [train_rows(ours, *arguments) for arguments in calls]
        assert ours.state_dict()[TABLE + "trained_ids"].equal(expected)
        assert counts[-1] == len(expected)
    for error, message, arguments in [
        (ValueError, "^input_ids: 64 is not", [[1, 64]]),
        (ValueError, "^input_ids: there is no token", [[[]]]),
        (TypeError, "^input_ids: torch.float32", [[1.0]]),
        (ValueError, "^attention_mask: the shape", [[1, 2], [1]]),
    ]:
        with pytest.raises(error, match=message):
            train_rows(ours, *arguments)
    with pytest.raises(TypeError, match="^model: "):
        train_rows(theirs, [1])


@pytest.mark.parametrize("kind", ["lora", "rows"])
def test_checkpoints_of_trainer_hold_the_rows_and_resume(folder, device, kind, tmp_path):
    import peft

    from flash_engram.transformers import train_rows

    def new_model():
        model = from_pretrained(folder, "disk", experts_implementation="eager")
        model = with_lora(model) if kind == "lora" else model.requires_grad_(False)
        train_rows(model, texts())
        return model

    whole = train(new_model(), tmp_path, device, save_strategy="steps", save_steps=2)
    expected, last = logits(whole), tmp_path / "checkpoint-4"
    (delta,) = (value for name, value in trainable(whole).items() if "trained_delta" in name)
    assert np.abs(delta).max() > 0.01
    assert_same(logits(train(new_model(), tmp_path, device, tmp_path / "checkpoint-2")), expected)
    if kind == "rows":
        assert_same(logits(from_pretrained(last)), expected)
        return
    assert_same(logits(peft.PeftModel.from_pretrained(from_pretrained(folder), last)), expected)
    (loaded := from_pretrained(folder)).load_adapter(str(last))
    assert_same(logits(loaded), expected)
    assert_same(logits(from_pretrained(last)), expected)
    with whole.disable_adapter():
        assert_same(logits(whole), logits(from_pretrained(folder)))
    whole.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_same(logits(from_pretrained(tmp_path / "merged")), expected)
    with pytest.raises(KeyError, match="ngram_embedding"):  # and does not run without the rows
        peft.PeftModel.from_pretrained(models.text_model(), last)


def test_parameters_that_are_cast_behind_the_models_back(torch, folder, device):
    """As mixed precision and peft's preparation of a quantized model do."""
    ours = from_pretrained(folder, device=device, dtype=torch.bfloat16)
    for parameter in ours.parameters():
        parameter.data = parameter.data.float()
    assert logits(ours).dtype == torch.float32


def test_weights_that_come_back_from_the_meta_device(folder, device):
    """As in accelerate's preparation for FSDP2."""
    from flash_engram.transformers import train_rows

    ours = from_pretrained(folder, device=device)
    train_rows(ours, texts())
    ours.get_parameter(TABLE + "trained_delta").data.normal_()
    expected, (layer,) = logits(ours), models.engram_layers(ours)
    weights = layer.state_dict()
    layer.to("meta").load_state_dict(weights, assign=True)
    assert logits(ours).equal(expected)


@pytest.mark.devices("cpu")
def test_two_ranks_train_with_one_copy_of_the_table(device, tmp_path):
    expect_passed = launch("support.training_ranks", tmp_path, [], [])
    for check in "ddp", "fsdp":
        expect_passed("cpu", check, 2)


@pytest.mark.devices("cuda")
def test_fsdp_on_a_gpu(tmp_path):
    launch("support.training_ranks", tmp_path, [], ["cuda"])("cuda", "fsdp", 1)


@pytest.mark.devices("cpu")
def test_a_table_of_51_gb_costs_no_memory_and_no_disk(device, tmp_path):
    result = subprocess.run(
        [sys.executable, "-m", "support.large_table", tmp_path],
        env=environment(),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["table_bytes"] > 51e9
    assert found["rows_learned"] > 1000
    assert found["added_bytes"] < 1e9
    assert found["written_bytes"] < 1e8
