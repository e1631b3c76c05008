"""The real vLLM on a GPU, with CUDA graphs: the plug-in against vLLM's own table."""

import contextlib
import gc

import numpy as np
import pytest
import torch
from support.engine_models import WIDE, write_wide
from support.engine_process import GPU_OPTIONS, EngineProcess

import flash_engram as fe
from flash_engram.strip import strip

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

OPTIONS = GPU_OPTIONS | {
    "max_model_len": 1400,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 1024,
    "kv_cache_memory_bytes": 128 << 20,
    "compilation_config": {
        "decode_cudagraph_capture_request_sizes": [1, 4],
        "prefill_cudagraph_capture_token_sizes": [32],
    },
}
TOKENS = 16
# The lengths of a batch's prompts. A short one runs in a piecewise graph and a long one eagerly,
# in two chunks. Decoding replays a full graph, which three sequences do not fill.
BATCHES = [[20], [1300], [5, 9, 13]]


def prompts_of(lengths):
    rng = np.random.default_rng(lengths)
    return [rng.integers(0, WIDE["vocab_size"], length).tolist() for length in lengths]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    write_wide(folder / "model", "cuda", layers=2)
    gc.collect()
    torch.cuda.empty_cache()
    assert fe.convert(folder / "model", folder / "fp8.safetensors", "fp8").max_error == 0
    strip(folder / "model", folder / "stripped")
    return folder


@pytest.fixture(scope="module")
def engines(folder):
    def ours(**asked):
        return {"additional_config": {"flash_engram": asked}}

    converted = ours(table="disk", path=str(folder / "fp8.safetensors"), cache_bytes=0)
    ways = {
        "own": ("model", {"engram_config": {"cpu_offload": False}}),
        **{place: ("model", ours(table=place)) for place in ("device", "host", "disk")},
        "converted": ("stripped", converted),
    }
    with contextlib.ExitStack() as stack:
        yield {
            way: stack.enter_context(
                EngineProcess(folder / model, folder / f"{way}.log", **OPTIONS | options)
            )
            for way, (model, options) in ways.items()
        }


def generate(engine, lengths, **options):
    return engine.call("generate", prompts=prompts_of(lengths), tokens=TOKENS, **options)


@pytest.mark.parametrize("way", ["device", "host", "disk", "converted"])
def test_the_same_tokens(engines, folder, way):
    for lengths in BATCHES:
        found, expected = (generate(engines[name], lengths) for name in (way, "own"))
        assert found["tokens"] == expected["tokens"]
        assert len(set(found["tokens"][0])) > TOKENS // 2
        assert found["replays"] >= TOKENS - 1
    assert "FlashEngram serves" in (folder / f"{way}.log").read_text()
    assert "FlashEngram serves" not in (folder / "own.log").read_text()


def test_no_token_follows_a_failed_read(engines, folder):
    """This ends an engine, and so comes last."""
    (expected,) = generate(engines["own"], [20])["tokens"]
    found = generate(engines["converted"], [20], cut=str(folder / "fp8.safetensors"))
    assert "fp8.safetensors" in found["error"]
    (tokens,) = found["tokens"]
    assert 3 <= len(tokens) < TOKENS
    assert tokens == expected[: len(tokens)]
