"""GPT-2's trained word embedding, against the `safetensors` package.

The file (548 MB, by OpenAI, MIT licence) comes from the Hugging Face cache, where
`hf download openai-community/gpt2 model.safetensors` puts it. GPT2_FILE names another copy.
"""

import os

import huggingface_hub
import numpy as np
import pytest
import safetensors
from support import relative_error, write_safetensors

import flash_engram as fe


@pytest.fixture(scope="module")
def gpt2():
    path = os.environ.get("GPT2_FILE") or huggingface_hub.try_to_load_from_cache(
        "openai-community/gpt2", "model.safetensors"
    )
    if not isinstance(path, str):
        pytest.skip("GPT-2 is not in the Hugging Face cache")
    with safetensors.safe_open(path, "numpy") as file:
        return path, file.get_tensor("wte.weight")


@pytest.mark.parametrize("placement", ["device", "host", "disk"])
def test_every_row_bit_for_bit(device, gpt2, rng, placement):
    path, weight = gpt2
    table = fe.Table.load(path, "wte.weight", device=device, placement=placement)
    assert (table.rows, table.width, table.dtype) == (*weight.shape, "float32")
    for ids in np.split(rng.permutation(table.rows), [1, 17, 1000, 25_000]):
        assert table.lookup(ids).tobytes() == weight[ids].tobytes()


@pytest.mark.devices("cpu", "cuda")
@pytest.mark.parametrize("bits", [2, 3, 4, 5])
def test_a_trellis_code_is_near_the_bound(device, gpt2, tmp_path, bits):
    weight = gpt2[1][:: 1250 if device == "cpu" else 1]
    write_safetensors(tmp_path / "rows", {"wte": weight})
    fe.convert(tmp_path / "rows", tmp_path / "codes", f"trellis{bits}", tensor="wte", device=device)
    found = fe.Table.load(tmp_path / "codes").lookup(np.arange(len(weight)))
    assert relative_error(found, weight) <= 1.12 * 2**-bits
