"""Seeded models that publishers' own tools wrote into tests/data. To write them again, in tests/:

python -m support.publishers llama.cpp CHECKOUT   # as in llama-cpp-python 0.3.38's sources
python -m support.publishers mtplx                # with mtplx 2.12.2 and mlx-lm 0.32.2
    python -m support.publishers mlx-lm
    CUDA_VISIBLE_DEVICES= TRITON_INTERPRET=1 python -m support.publishers vllm   # 0.36.0
"""

import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from .checkpoints import qwen_config, qwen_model, qwen_tensors, write_safetensors
from .containers import unpack
from .deepseek import byte_level_tokenizer, write_deepseek
from .formats import write_checkpoint
from .hy4 import TOKEN_MAP, hy4_config
from .longcat import write_longcat
from .side_tables import read_tensors

DATA = Path(__file__).parents[1] / "data"


def small_deepseek(folder):
    """The release's layout. Its pad token is one that the map moves."""
    tokenizer = byte_level_tokenizer(["the", " The"])
    shape = {"hidden_size": 8, "hc_mult": 3, "engram_max_ngram_size": 3, "engram_head_dim": 32}
    shape |= {"engram_layer_ids": [1, 2], "engram_vocab_size": 3, "engram_pad_token_id": 260}
    models = write_deepseek(folder, tokenizer, **shape)
    return {i: dataclasses.replace(m, fill=int(m.token_map[260])) for i, m in models.items()}


def run_llama_cpp(folder, checkout):
    sys.path[:0] = [checkout, f"{checkout}/gguf-py"]
    import gguf
    from conversion.deepseek41 import DeepseekV41Model

    class EngramAlone(DeepseekV41Model):
        model_arch = DeepseekV41Model.model_arch

        def set_vocab(self):
            """It knows only published tokenizers."""

        def _write_mxfp4_experts(self, *_):
            """There are none."""

    models = small_deepseek(folder)
    config = json.loads((folder / "config.json").read_text())
    sizes = [
        "num_attention_heads",
        "head_dim",
        "qk_rope_head_dim",
        "q_lora_rank",
        "sliding_window",
        "o_groups",
        "moe_intermediate_size",
        "n_shared_experts",
        "n_routed_experts",
        "num_experts_per_tok",
        "o_lora_rank",
        "index_n_heads",
        "index_head_dim",
        "index_topk",
        "hc_sinkhorn_iters",
    ]
    numbers = "routed_scaling_factor", "swiglu_limit", "compress_rope_theta", "hc_eps"
    lists = "compress_ratios", "kv_source_layer_ids", "index_source_layer_ids"
    config["architectures"] = ["DeepseekV41ForCausalLM"]
    config["text_config"] |= {
        **dict.fromkeys(sizes, 1),
        **dict.fromkeys(numbers, 1.0),
        **{key: [0] for key in lists},
        "norm_topk_prob": True,
        "num_hidden_layers": 3,
        "engram_num_embeddings": [len(model.table) for model in models.values()],
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    # It looks for weights in files whose names begin so.
    index = folder / "model.safetensors.index.json"
    index.write_text(
        index.read_text().replace('"layer1.', '"model1.').replace('"layer2.', '"model2.')
    )
    for layer in models:
        (folder / f"layer{layer}.safetensors").rename(folder / f"model{layer}.safetensors")
    target = DATA / "deepseek_llama_cpp.gguf"
    EngramAlone(folder, gguf.LlamaFileType.MOSTLY_BF16, target, model_name="seeded").write()


def _small_qwen():
    return qwen_model(width=8, streams=2, heads_per_order=1, row_width=32, head_size=11)


def small_qwen_in_mtplx(folder):
    """With the values of MTPLX's 4-bit table, which must be near the seeded ones."""
    model = _small_qwen()
    stored = read_tensors(folder / "ngram-table.safetensors")
    step, low = (stored[f"ngram.{name}"].astype(np.float64) for name in ("scales", "biases"))
    values = (unpack(stored["ngram.weight"], 4) * step + low).astype(np.float32)
    assert (np.abs(values - model.table) <= np.abs(step)).all()
    # It adds the 1 in bfloat16.
    norms = {
        name: getattr(model, name).astype("bfloat16").astype(np.float64)
        for name in ("key_norm", "query_norm", "conv_norm")
    }
    return dataclasses.replace(model, table=values, **norms)


def run_mtplx(folder):
    """Its own table writer, and its model's renaming of the layer's other tensors."""
    import mlx.core as mx
    from mtplx.commands.forge_qwen4_exp import write_ngram_sidecar
    from mtplx.models.qwen4_exp import Model, ModelArgs

    model, target = _small_qwen(), DATA / "mtplx"
    config = {"model_type": "qwen4_exp", "text_config": qwen_config(model, "bfloat16", 2)}
    tensors = {
        name.replace("model.", "model.language_model."): tensor
        for name, tensor in qwen_tensors(model, "bfloat16", shards=2).items()
    }
    table = {name: tensors.pop(name) for name in [*tensors] if ".shard_" in name}
    write_checkpoint(folder, config, table, tensors)
    write_ngram_sidecar(folder, target, bits=4, group=32)
    config["text_config"]["ngram_sidecar"] = True
    write_safetensors(folder / "dense.safetensors", tensors)
    renamed = Model(ModelArgs.from_dict(config)).sanitize(mx.load(folder / "dense.safetensors"))
    mx.save_safetensors(target / "model.safetensors", renamed, {"format": "mlx"})
    (target / "config.json").write_text(json.dumps(config) + "\n")


def run_mlx_lm(folder):
    """LongCat's input embedding, whose module takes the checkpoint's tensors by their names."""
    import mlx.core as mx
    from mlx_lm.models.longcat_flash_ngram import NgramEmbedding

    write_longcat(folder)
    module = NgramEmbedding(SimpleNamespace(**json.loads((folder / "config.json").read_text())))
    weights = [item for file in folder.glob("*.safetensors") for item in mx.load(file).items()]
    module.load_weights(
        [
            (name.replace("embed_tokens", "ngram_embeddings.word_embeddings").split(".", 2)[2], t)
            for name, t in weights
        ]
    )
    ids = np.random.default_rng(0).integers(3, 20, (2, 12))
    np.savez(DATA / "longcat_mlx_lm.npz", ids=ids, embeddings=np.array(module(mx.array(ids))))


def run_vllm(folder):
    """Hy4-flash's row ids, from its module's constants and its kernel."""
    import torch
    from vllm.models.hy_v4_flash.common.engram import FlashNgramHashState

    module = FlashNgramHashState(SimpleNamespace(**hy4_config()))
    module.load_lookup(torch.from_numpy(TOKEN_MAP))
    ids, offsets = np.random.default_rng(0).permutation(100) % 50, np.int32([0, 1, 3, 40, 100])
    batch = SimpleNamespace(
        num_actual_tokens=100,
        query_start_loc=torch.from_numpy(offsets),
        seq_lens=torch.from_numpy(np.diff(offsets)),
    )
    rows = torch.empty((2, 100, 4), dtype=torch.int32)
    module.prepare_hashes(torch.from_numpy(ids), torch.full((4, 2), -1), batch, rows)
    np.savez_compressed(DATA / "hy4_vllm.npz", ids=ids, offsets=offsets, row_ids=rows.numpy())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        runs = {
            "llama.cpp": run_llama_cpp,
            "mtplx": run_mtplx,
            "mlx-lm": run_mlx_lm,
            "vllm": run_vllm,
        }
        runs[sys.argv[1]](Path(scratch), *sys.argv[2:])
