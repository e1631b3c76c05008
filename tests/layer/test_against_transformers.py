"""The layer against Qwen4ExpTextPLELayer, on checkpoints that save_pretrained wrote."""

import copy
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from support import DTYPES, assert_close, qwen_model, relative_error, to_numpy, to_torch
from support import transformers_models as models

import flash_engram as fe

CHANGES = {
    "small": {},
    "odd": {
        "hidden_size": 37,
        "hc_count": 3,
        "ngram_size": 4,
        "heads_per_ngram": 3,
        "ple_embed_dim": 45,
        "ple_conv_kernel_size": 2,
        "rms_norm_eps": 1e-3,
        "eos_token_id": [9, 5],
        "seed": 7,
    },
    "second-of-two": {"ple_layer_ids": [1, 2], "ngram_size": 2, "split_ngram_parts": 1},
    "real-shape": {
        "hidden_size": 2560,
        "ple_embed_dim": 2560,
        "heads_per_ngram": 8,
        "ple_layer_ids": [1],
        "num_hidden_layers": 1,
        "layer_types": ["linear_attention"],
    },
}


@dataclass
class Case:
    folder: Path
    theirs: Any
    ids: np.ndarray
    mask: np.ndarray
    hidden: np.ndarray  # float64, and exact in all three types

    def __post_init__(self):
        self.run = functools.cache(self._run)

    def _run(self, dtype):
        """Their row ids, and their memory term computed in this type."""
        torch, _ = models.import_both()
        layer, rows = copy.deepcopy(self.theirs).to(getattr(torch, dtype)), []
        table = layer.ple_embedding.ngram_embedding
        table.register_forward_pre_hook(lambda _, arguments: rows.append(arguments[0]))
        ids = np.where(self.mask, self.ids, layer.ple_embedding.eos_token_id)
        with torch.no_grad():
            hidden = to_torch(self.hidden.astype(dtype))
            term = layer(hidden, to_torch(ids), None, conv_mask=to_torch(self.mask))
        return to_numpy(rows[0]), to_numpy(term)

    def check(self, out, dtype):
        hidden = self.hidden.astype(dtype)
        assert_close(out, hidden, self.run("float64")[1], hidden + self.run(dtype)[1])


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @functools.cache
    def make(name):
        torch, _ = models.import_both()
        model = models.vision_model() if name == "vision" else models.text_model(**CHANGES[name])
        theirs, folder = models.engram_layers(model)[-1], tmp_path_factory.mktemp(name)
        if name == "real-shape":
            model.to(torch.bfloat16)
        model.save_pretrained(folder, max_shard_size="20KB" if name == "odd" else "1GB")
        rng = np.random.default_rng(0)
        shape = (2, 12) if name == "real-shape" else (6, 30)
        ids = rng.integers(0, 64, shape)
        ids[rng.random(shape) < 0.1] = theirs.ple_embedding.eos_token_id
        hidden = 0.1 * rng.standard_normal((*shape, theirs.hc_count * theirs.hidden_size))
        hidden = hidden.astype("bfloat16").astype("float16").astype("float64")
        return Case(folder, theirs, ids, rng.random(shape) < 0.9, hidden)

    return make


def load_case(case, device, dtype):
    return fe.Layer.load(case.folder, case.theirs.layer_idx, device, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["small", "odd", "second-of-two", "vision"])
def test_whole_packed_and_token_by_token(place, cases, name, dtype):
    case = cases(name)
    layer = load_case(case, place.device, dtype)
    ids, hidden, mask = case.ids, case.hidden.astype(dtype), case.mask
    np.testing.assert_array_equal(place.call(layer.row_ids, ids, mask=mask), case.run(dtype)[0])
    case.check(place.call(layer, ids, hidden, mask=mask), dtype)

    offsets = np.arange(0, ids.size + 1, ids.shape[1])
    flat = ids.ravel(), hidden.reshape(ids.size, -1)
    case.check(place.call(layer, *flat, mask=mask.ravel(), cu_seqlens=offsets), dtype)

    state = layer.new_state(len(ids))
    tokens = [
        place.call(layer, ids[:, [t]], hidden[:, [t]], mask=mask[:, [t]], state=state)
        for t in range(ids.shape[1])
    ]
    case.check(np.concatenate(tokens, 1), dtype)


def test_real_shape(device, cases):
    case = cases("real-shape")
    layer = load_case(case, device, None)
    assert layer.dtype == "bfloat16"
    assert layer.state_bytes() <= 184_320 // 3
    ids, hidden, mask = case.ids, case.hidden.astype("bfloat16"), case.mask
    state = layer.new_state(2)
    cuts = slice(0, 10), slice(10, 11), slice(11, 12)
    outs = [layer(ids[:, cut], hidden[:, cut], mask=mask[:, cut], state=state) for cut in cuts]
    case.check(np.concatenate(outs, 1), "bfloat16")


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_the_numpy_model_errs_as_they_do(cases, dtype):
    """It sets the bounds of the tests that do not import PyTorch."""
    case, model = cases("small"), qwen_model(width=32, row_width=32, vocab_size=64, eos=5)
    weights = {name: to_numpy(tensor) for name, tensor in case.theirs.state_dict().items()}
    model.multipliers = weights["ple_embedding.layer_multipliers"]
    model.sizes = weights["ple_embedding.ngram_heads_vocab_sizes"]
    model.offsets = weights["ple_embedding.ngram_heads_offsets"]
    model.table = weights["ple_embedding.ngram_embedding.weight"]
    model.key_weight, model.value_weight = weights["key_proj.weight"], weights["value_proj.weight"]
    model.conv = weights["conv1d.weight"][:, 0]
    for norm in ("key", "query", "conv"):
        setattr(model, f"{norm}_norm", 1 + weights[f"norm_{norm}.weight"].reshape(4, 32))
    exact = case.run("float64")[1]
    ours = relative_error(model.term(case.ids, case.hidden, mask=case.mask, rounding=dtype), exact)
    if dtype == "float64":
        assert ours < 1e-6  # their norms work in float32
    else:
        assert ours == pytest.approx(relative_error(case.run(dtype)[1], exact), rel=0.05)
