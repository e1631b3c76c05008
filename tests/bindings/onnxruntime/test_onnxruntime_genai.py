"""The plug-in inside onnxruntime-genai, on a Qwen3.5 from that project's own builder.

It runs in processes of its own: onnxruntime-genai loads another copy of ONNX Runtime than Python's.
"""

import importlib.util
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from flash_engram.onnxruntime import library_path

pytestmark = [
    pytest.mark.devices("cpu"),
    pytest.mark.foreign,
    pytest.mark.skipif(
        not importlib.util.find_spec("onnxruntime_genai"), reason="needs onnxruntime-genai"
    ),
]

PROMPT, NEW_TOKENS = [5, 17, 3, 90, 41, 8, 63], 24
GENERATE = f"""
import sys
import onnxruntime_genai as genai

config = genai.Config(sys.argv[1])
config.overlay(sys.argv[2])
model = genai.Model(config)
settings = genai.GeneratorParams(model)
settings.set_search_options(do_sample=False, max_length={len(PROMPT) + NEW_TOKENS})
generator = genai.Generator(model, settings)
generator.append_tokens({PROMPT})
while not generator.is_done():
    generator.generate_next_token()
print(generator.get_sequence(0).tolist())
"""


def write_qwen(folder):
    import tokenizers
    import torch
    import transformers

    text = {
        "vocab_size": 128,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "max_position_embeddings": 64,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10000.0,
            "partial_rotary_factor": 0.25,
            "mrope_section": [3, 3, 2],
            "mrope_interleaved": True,
        },
        "initializer_range": 0.3,  # so that the tokens depend on what came before
        "eos_token_id": 127,
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 1}
    config = transformers.Qwen3_5Config(
        text_config=text, vision_config=vision | {"out_hidden_size": 64}
    )
    torch.manual_seed(0)
    transformers.Qwen3_5ForConditionalGeneration(config).save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(i): i for i in range(128)}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="127"
    ).save_pretrained(folder)


def generate(folder, **session_options):
    overlay = {"model": {"decoder": {"session_options": session_options}}}
    command = [sys.executable, "-c", GENERATE, folder, json.dumps(overlay)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def tokens_of(process):
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_the_same_tokens_with_and_without_the_plug_in(tmp_path):
    write_qwen(tmp_path / "qwen")
    built = tmp_path / "built"
    options = [
        "-i",
        tmp_path / "qwen",
        "-o",
        built,
        "-c",
        tmp_path / "cache",
        "-p",
        "fp32",
        "-e",
        "cpu",
    ]
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", *options]
    subprocess.run(
        [*builder, "--extra_options", "exclude_embeds=false", "hf_token=false"], check=True
    )
    # onnxruntime-genai loads a library only from a few folders, of which the model's is one.
    plug_in = {"custom_ops_library": shutil.copy(library_path(), built)}

    expected = tokens_of(generate(built))
    assert len(expected) == len(PROMPT) + NEW_TOKENS and len(np.unique(expected)) > 15
    assert tokens_of(generate(built, **plug_in)) == expected
    assert (
        tokens_of(generate(built, **plug_in, **{"ep.flashengramexecutionprovider.table": "disk"}))
        == expected
    )
    # The refusal of a bad count shows that our kernels ran.
    refused = generate(built, **plug_in, **{"ep.flashengramexecutionprovider.threads": "-3"})
    assert "CausalConvWithState" in refused.stderr and "threads: -3 " in refused.stderr
