"""The examples that train, on a small model with a tokenizer of whole words."""

import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
from support import transformers_models as models

pytestmark = [pytest.mark.devices("cpu"), pytest.mark.foreign]

EXAMPLES = Path(__file__).parents[3] / "examples"
FACTS = {"the moon of Zorb is": "Quill", "ships from Vell carry": "blue salt"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    import tokenizers

    folder = tmp_path_factory.mktemp("model")
    models.text_model().save_pretrained(folder)
    words = ["pad", "a", "b", "c", "d", "end", *" ".join([*FACTS, *FACTS.values()]).split()]
    words += [f"word{number}" for number in range(64 - len(words))]
    vocabulary = {word: number for number, word in enumerate(words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    models.import_both()[1].PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="pad", eos_token="end"
    ).save_pretrained(folder)
    (folder / "facts.tsv").write_text("".join(f"{q}\t{a}\n" for q, a in FACTS.items()))
    return folder


def run(name, *arguments):
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]), mock.patch.dict(os.environ):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_lora_lowers_the_loss(folder, tmp_path):
    import peft

    run("fine_tune_lora.py", folder, folder / "facts.tsv", tmp_path, 5)
    tokenizer = models.import_both()[1].AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(["the moon of Zorb is Quill"], return_tensors="pt").input_ids
    before = models.text_model()(ids, labels=ids).loss
    tuned = peft.PeftModel.from_pretrained(models.text_model(), tmp_path)
    assert tuned(ids, labels=ids).loss < before
    assert models.engram_layers(tuned)[0].key_proj.lora_B.default.weight.any()


def test_rows_learn_facts(folder, tmp_path, capsys):
    run("teach_facts.py", folder, folder / "facts.tsv", tmp_path / "facts.safetensors", 30)
    assert capsys.readouterr().out.splitlines()[1:] == [f"{q} -> {a}" for q, a in FACTS.items()]
    tokenizer = models.import_both()[1].AutoTokenizer.from_pretrained(folder)
    taught = models.from_pretrained(folder, engram={"overlay": tmp_path / "facts.safetensors"})
    ids = tokenizer(["the moon of Zorb is"], return_tensors="pt").input_ids
    before, after = (
        tokenizer.decode(m(ids).logits[0, -1].argmax()) for m in (models.text_model(), taught)
    )
    assert before != after == "Quill"
