"""Writes tiny valid checkpoints as the fuzzers' first inputs: python tests/fuzz/seeds.py FOLDER"""

import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import qwen_model, write_safetensors
from support.containers import gguf_blocks, onnx_export, write_gguf, write_onnx
from support.deepseek import byte_level_tokenizer, write_deepseek
from support.deepseek_gguf import DIALECTS, write_deepseek_gguf
from support.edited_graph import Graph, added_in_turn, channels_first, masked
from support.formats import (
    GGUF_DECODED,
    K_QUANTS,
    quantize_onnx_projection,
    write_checkpoint,
    write_format,
)
from support.hy4 import write_hy4
from support.longcat import write_longcat
from support.publishers import DATA
from support.side_tables import deepseek_apart, write_mlx_serve
from support.trellis import EXL3_FILE, write_exl3, write_ngq2

import flash_engram as fe

TINY = {"width": 1, "streams": 2, "order": 2, "heads_per_order": 1, "head_size": 3, "vocab_size": 8}


def safetensors_seeds(folder):
    for name in (
        "bf16",
        "fp8",
        "nvfp4",
        "mlx-mxfp8",
        "affine3-32-float16",
        "int8-32-float32",
        "Q5_1",
    ):
        write_format(folder / name, name, 32, **TINY)
        if name != "Q5_1":
            yield folder / name / "config.json", None, folder / name / "model.safetensors"
        fe.convert(folder / name, folder / "converted", overwrite=True)
        yield None, None, folder / "converted"
    small = {"hidden_size": 16, "hc_mult": 1, "engram_n_heads": 1, "engram_head_dim": 32}
    small |= {"engram_layer_ids": [1], "engram_max_ngram_size": 2, "engram_vocab_size": 2}
    write_deepseek(folder, byte_level_tokenizer([" Thé", "\n "]), **small)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("{", '{"limit": [NaN, -Infinity], ', 1))
    index = folder / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("layer1", "weights"))
    yield config, index, folder / "layer1.safetensors", folder / "tokenizer.json"
    yield from family_seeds(folder / "families", small)


def family_seeds(folder, small_deepseek):
    def files(name):
        return folder / name / "config.json", None, folder / name / "model.safetensors"

    write_mlx_serve(folder / "serve", **TINY)
    yield *files("serve"), None, folder / "serve/ngram_table.bin"
    shutil.copytree(DATA / "mtplx", folder / "mtplx")
    yield *files("mtplx"), None, None, folder / "mtplx/ngram-table.safetensors"

    apart = folder / "apart"
    _, config, dense, tables = deepseek_apart(apart, byte_level_tokenizer([]), **small_deepseek)
    write_checkpoint(apart, config, dense)
    write_safetensors(apart / "tables", tables)
    yield *files("apart"), apart / "tokenizer.json", None, None, apart / "tables"
    entry = {f"{plane}_file": "ngram_table.bin" for plane in ("weight", "scale")}
    entry |= {f"{plane}_key": f"layers.1.engram.embed.{plane}" for plane in ("weight", "scale")}
    config["omlx_deepseek_v41"] = {"engram_tables": {"layers.1.engram.embed": entry}}
    write_checkpoint(apart, config, dense)
    yield *files("apart"), apart / "tokenizer.json", apart / "tables"

    write_exl3(folder / "exl3", 3, 16, decode=False)
    write_ngq2(folder / "ngq2", 8)
    for name in ("exl3", "ngq2"):
        fe.convert(folder / name, folder / "converted", overwrite=True)
        yield None, None, folder / "converted"
        parts = sorted((folder / name).glob("model-*"))
        tensors = {key: tensor for part in parts for key, tensor in load_file(part).items()}
        write_safetensors(folder / name / "model.safetensors", tensors)
    yield *files("exl3"), None, None, None, folder / "exl3" / EXL3_FILE
    yield files("ngq2")

    write_hy4(folder / "hy4", width=2, streams=1, row_width=2)
    yield files("hy4")
    for late in (False, True):
        write_longcat(folder / "longcat", late, oe_ignore_tokens="3,5:8")
        yield folder / "longcat/config.json", None, max((folder / "longcat").glob("*.safetensors"))


def gguf_seeds(folder):
    rng = np.random.default_rng(0)
    model = qwen_model(row_width=256, **TINY)
    pairs = zip(GGUF_DECODED, reversed(GGUF_DECODED), strict=True)
    for table, (key, value) in zip(
        itertools.cycle(("IQ4_NL", "MXFP4", "MXFP8", "F8_E4M3", *K_QUANTS)), pairs
    ):
        kinds = {"table": (table, 8), "key": (key, 2), "value": (value, 1)}
        blocks = {k: (t, gguf_blocks(t, (rows, 256), rng)[0]) for k, (t, rows) in kinds.items()}
        yield (write_gguf(folder / "whole.gguf", model, blocks),)
        write_gguf(folder / "m.gguf", model, blocks, split_max_tensors=4)
        yield sorted(folder.glob("m-*.gguf"))
    shape = {"vocab_size": 4, "hidden_size": 1, "hc_mult": 1, "engram_n_heads": 1}
    shape |= {"engram_max_ngram_size": 2, "engram_vocab_size": 2}
    for dialect in DIALECTS:
        write_deepseek_gguf(folder / "whole.gguf", dialect, "Q2_K", shape=shape, alignment=32)
        yield (folder / "whole.gguf",)


def onnx_seeds(folder):
    for quantized in (False, True):
        proto = onnx_export(qwen_model(**TINY), "float16")
        if quantized:
            quantize_onnx_projection(proto, "key_weight", 4, True, np.random.default_rng(0))
        onnx.save(proto, folder / "whole.onnx")
        yield (folder / "whole.onnx",)
        parts = write_onnx(folder / str(quantized), proto, divided=True)
        onnx.save(onnx.load(parts / "model.onnx"), parts / "inline.onnx")
        yield parts / "inline.onnx", parts / "engram.onnx", parts / "engram.onnx.data"
    graph = Graph(qwen_model(**TINY))
    for edit in (added_in_turn, masked, channels_first):
        edit(graph)
        yield (graph.save(folder),)


def command_seeds(folder):
    np.save(folder / "ids.npy", np.ones((2, 3), ">i4", order="F"))
    (folder / "ids.txt").write_text('1, 2;"3"\n4.0e1')
    (folder / "ids.json").write_text("[[1, 2], [3, 4]]")
    (folder / "tokenizer.json").write_text(
        '{"decoder": {"decoders": [{"type": "ByteLevel"}]}, "model": {"vocab": {"Ġa": 0, "ç": 1}},'
        ' "added_tokens": [{"id": 2, "content": "x"}]}'
    )
    return [(file,) for file in sorted(folder.iterdir())]


def main(corpus):
    for seeds in (safetensors_seeds, gguf_seeds, onnx_seeds, command_seeds):
        target = Path(corpus, seeds.__name__.removesuffix("_seeds"))
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory() as scratch:
            for number, files in enumerate(seeds(Path(scratch))):
                contents = (file.read_bytes() if file else b"" for file in files)
                (target / f"seed{number}").write_bytes(b"\n--next file--\n".join(contents))


if __name__ == "__main__":
    main(sys.argv[1])
