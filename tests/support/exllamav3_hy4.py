"""python -m support.exllamav3_hy4 SOURCE TARGET BITS writes Hy4-flash's Engram layers as exllamav3
converts them. Its modules choose all names, shapes and constants; but its search needs CUDA, so the
tables' codes are random. It runs in a process of its own, whose CUDA extension is a stand-in."""

import json
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from safetensors.torch import save_file


def engram_layers(folder):
    from exllamav3.architecture.hy_v4_flash import HyV4FlashConfig, HyV4FlashModel
    from exllamav3.loader.safetensors import SafetensorsCollection

    whole = json.loads((folder / "config.json").read_text())
    text = whole["text_config"]
    sizes = text["engram_layer_head_vocab_sizes"]
    config = HyV4FlashConfig.__new__(HyV4FlashConfig)  # whose own __init__ wants a whole model
    vars(config).update(
        text,
        stc=SafetensorsCollection(str(folder), "python"),
        infer_params=MagicMock(),
        image_token_id=whole["image_token_id"],
        engram_layer_ids=[number - 1 for number in text["engram_layer_ids"]],
        engram_ngram_size=text["engram_max_ngram_size"],
        engram_n_heads=text["engram_n_head_per_ngram"],
        engram_embed_dim=text["engram_n_embed_per_ngram"],
        engram_head_sizes={
            int(n) - 1: torch.tensor(s).flatten().tolist() for n, s in sizes.items()
        },
        engram_fp8=True,
    )
    model = SimpleNamespace(config=config)
    return [
        HyV4FlashModel.make_engram(model, index, f"model.layers.{index}")[0]
        for index in config.engram_layer_ids
    ]


def write_tables(layers, path, bits):
    from exllamav3.conversion.ngram import StreamingSafetensorsWriter, ngram_source_for

    sources = [ngram_source_for(layer.ple_embedding, layer.config.stc) for layer in layers]
    small = {}
    for source in sources:
        small[f"{source.prefix}.head_bias"] = torch.randn(source.num_heads, source.row_dim).half()
        for name in ("head_offsets", "head_vocab_sizes", "layer_multipliers"):
            small[f"{source.prefix}.{name}"] = getattr(source, name)
    large = [tensor for source in sources for tensor in source.stream_tensors(bits)]
    marks = {"format": "exl3_ngram_trellis", "version": "1", "codebook": "mul1", "K": str(bits)}
    marks["row_dim"] = str(sources[0].row_dim)
    writer = StreamingSafetensorsWriter(str(path), large, "I16", small, marks)
    for _, shape in large:
        words = torch.randint(-(2**15), 2**15, shape, dtype=torch.int16)
        words[:, 0] = torch.randn(len(words)).half().view(torch.int16)
        writer.write_chunk(words)
    writer.finalize()


def main(source, target, bits):
    extension = sys.modules["exllamav3.ext"] = MagicMock()
    extension.exllamav3_ext.exl3_moe_cpu_core_order.return_value = [0], 1
    torch.manual_seed(0)
    layers, tensors = engram_layers(source), {}
    target.mkdir()
    write_tables(layers, target / "ngram_embedding.safetensors", bits)
    for layer in layers:
        layer.ple_embedding.load = lambda *_, **__: None
        layer.load(torch.device("cpu"))
        for module in layer:
            tensors |= module.get_tensors()
    save_file(tensors, target / "model.safetensors")
    shutil.copy(source / "config.json", target)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
