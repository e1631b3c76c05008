"""Writes tiny valid checkpoints as the fuzzers' first inputs: python tests/fuzz/seeds.py FOLDER

Each function of seeds fills the folders that `new(name)` makes, with files of its fuzzer's names.
"""

import itertools
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import tokenizers
from safetensors.numpy import load_file

sys.path.insert(0, str(Path(__file__).parents[1]))

from support import QWEN_PREFIX, qwen_config, qwen_model, qwen_tensors, write_safetensors
from support.containers import gguf_blocks, onnx_export, write_gguf, write_onnx
from support.deepseek import write_deepseek
from support.deepseek_gguf import DIALECTS, write_deepseek_gguf
from support.edited_graph import Graph, added_in_turn, channels_first, masked
from support.formats import (
    GGUF_DECODED,
    K_QUANTS,
    TABLE,
    dense_tensors,
    quantize_onnx_projection,
    random_matrix,
    write_checkpoint,
    write_format,
)
from support.hy4 import TABLE as HY4_TABLE
from support.hy4 import hy4_checkpoint, hy4_prefix
from support.hy4_gguf import write_hy4_gguf
from support.longcat import write_longcat
from support.publishers import DATA
from support.side_tables import deepseek_apart, write_mlx_serve
from support.trellis import EXL3_FILE, EXL3_MARKS, exl3_tensors, write_exl3, write_ngq2

import flash_engram as fe

TINY = {"width": 1, "streams": 2, "order": 2, "heads_per_order": 1, "head_size": 7, "vocab_size": 8}
TINY_DEEPSEEK = {"hidden_size": 1, "hc_mult": 1, "engram_n_heads": 1}
TINY_DEEPSEEK |= {"engram_max_ngram_size": 2, "engram_vocab_size": 2}
TINY_HY4 = {"width": 1, "streams": 1, "order": 2, "heads_per_order": 1, "head_size": 7}
INDEX = "model.safetensors.index.json"
RNG = np.random.default_rng(0)


def add_converted(new, folder):
    fe.convert(folder, new(f"{folder.name}-converted") / "model.safetensors")


def join_parts(folder):
    parts = sorted(folder.glob("model-*"))
    tensors = {key: tensor for part in parts for key, tensor in load_file(part).items()}
    write_safetensors(folder / "model.safetensors", tensors)
    for file in (*parts, folder / INDEX):
        file.unlink()


def qwen_seeds(new):
    for name in ("bf16", "fp8", "nvfp4", "mlx-mxfp8", "affine3-32-float16", "int8-32-float32"):
        write_format(folder := new(name), name, 32, **TINY)
        add_converted(new, folder)
    fe.convert(folder, new("matrix") / "model.safetensors", tensor=TABLE)
    write_format(folder := new("q5_1"), "Q5_1", 32, **TINY)
    add_converted(new, folder)
    shutil.rmtree(folder)

    model = qwen_model(row_width=32, **TINY)
    config, dense = qwen_config(model), dense_tensors(model)
    earlier = {"model_type": "qwen3_8_flash_next", "text_config": config}
    trained = {f"{TABLE}.trained_ids": np.array([1, 4]), f"{TABLE}.trained_delta": model.table[:2]}
    tensors = qwen_tensors(model) | trained
    add_converted(new, write_checkpoint(new("earlier-type"), earlier, tensors))

    planes = random_matrix("affine4-32-bfloat16", model.table.shape, RNG)[0]
    table = {f"{TABLE}.shards.0.{name}": plane for name, plane in planes.items()}
    table[f"{TABLE}.weight_scale"] = np.array([0.5], "bfloat16")
    index = write_checkpoint(new("shared-scale"), config, dense, table) / INDEX
    listed = json.loads(index.read_text())
    del listed["weight_map"][f"{TABLE}.weight_scale"]
    index.write_text(json.dumps(listed))

    constants = {n: dense.pop(n) for n in [*dense] if n.startswith(QWEN_PREFIX + "ple_embedding.")}
    write_checkpoint(new("derived"), config, dense | {f"{TABLE}.weight": model.table})
    write_checkpoint(folder := new("constants-apart"), config, dense)
    write_safetensors(folder / "layer1.safetensors", constants)

    write_mlx_serve(new("mlx-serve"), **TINY)
    shutil.copytree(DATA / "mtplx", new("mtplx"), dirs_exist_ok=True)

    write_exl3(folder := new("exl3"), 3, 16, shards=2, decode=False, shape=TINY)
    add_converted(new, folder)
    shutil.copy(folder / EXL3_FILE, new("exl3-alone"))
    write_ngq2(folder := new("ngq2"), 8, shape=TINY)
    join_parts(folder)
    add_converted(new, folder)


def deepseek_seeds(new):
    vocabulary = {token: i for i, token in enumerate(["a", "A", "ĠThÃ©", "Ċ", "\xe4\xb8"])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens(["<x>"])
    shape = TINY_DEEPSEEK | {"engram_layer_ids": [1], "engram_head_dim": 32}
    write_deepseek(folder := new("deepseek"), tokenizer, **shape)
    config = folder / "config.json"
    config.write_text(config.read_text().replace("{", '{"limit": [NaN, -Infinity], ', 1))

    def apart(name):
        models, *rest = deepseek_apart(folder := new(name), tokenizer, **shape)
        (folder / "tokenizer.json").unlink()
        (folder / "engram_token_map.json").write_text(str(models[1].token_map.tolist()))
        return folder, *rest

    folder, config, dense, tables = apart("deepseek-exl3")
    write_checkpoint(folder, config, dense)
    write_safetensors(folder / EXL3_FILE, tables)

    folder, config, dense, tables = apart("omlx")
    entry = {f"{plane}_file": "ngram_table.bin" for plane in ("weight", "scale")}
    entry |= {f"{plane}_key": f"layers.1.engram.embed.{plane}" for plane in ("weight", "scale")}
    config["omlx_deepseek_v41"] = {"engram_tables": {"layers.1.engram.embed": entry}}
    write_checkpoint(folder, config, dense)
    write_safetensors(folder / "ngram_table.bin", tables)

    rotation = {"engram_rotation_config": {"value_basis": "quarot_global"}}
    for name, marks in {"modelslim": {}, "quarot": rotation}.items():
        folder, config, dense, tables = apart(name)
        tables = {n: t.view(np.int8) if n.endswith("weight") else t for n, t in tables.items()}
        write_checkpoint(folder, config | marks, dense, tables)
        (folder / INDEX).rename(folder / "quant_model_weights.safetensors.index.json")


def hy4_seeds(new):
    config, tensors, models = hy4_checkpoint(row_width=4, **TINY_HY4)
    stem = hy4_prefix(2)
    tensors = {name: tensor for name, tensor in tensors.items() if name.startswith(stem)}
    config["text_config"]["engram_layer_ids"] = [2]
    add_converted(new, write_checkpoint(new("hy4"), config, tensors))

    del tensors[stem + HY4_TABLE]
    stacked = {"key_projs": "key_proj", "lookup_per_head_norms": "head_norm"}
    stacked["unified_per_hc_scales"] = "branch_scales"
    tensors = {
        re.sub(r"(\w+)\.0", lambda match: stacked.get(match[1], match[1]), name): tensor
        for name, tensor in tensors.items()
    }
    write_checkpoint(folder := new("hy4-exl3"), config, tensors)
    tables = {
        hy4_prefix(layer + 1) + HY4_TABLE.replace("weight", name): tensor
        for layer, model in models.items()
        for name, tensor in exl3_tensors(model, 4, 1, RNG).items()
    }
    write_safetensors(folder / EXL3_FILE, tables, EXL3_MARKS | {"K": "4", "row_dim": "4"})
    shutil.copy(folder / EXL3_FILE, new("hy4-exl3-alone"))


def safetensors_seeds(new):
    qwen_seeds(new)
    deepseek_seeds(new)
    hy4_seeds(new)
    for late in (False, True):
        folder = new(f"longcat{late + 1}")
        write_longcat(folder, late, (9, 2, 1.5, 3, 1), oe_ignore_tokens="3,5:8")
        join_parts(folder)


def gguf_seeds(new):
    model = qwen_model(row_width=256, **TINY)
    tables = itertools.cycle(("IQ4_NL", "MXFP4", "MXFP8", "F8_E4M3", *K_QUANTS))
    for number, (key, value) in enumerate(zip(GGUF_DECODED, reversed(GGUF_DECODED), strict=True)):
        kinds = {"table": (next(tables), 8), "key": (key, 2), "value": (value, 1)}
        blocks = {k: (t, gguf_blocks(t, (rows, 256), RNG)[0]) for k, (t, rows) in kinds.items()}
        if number % 2:
            write_gguf(new(key) / "m.gguf", model, blocks, split_max_tensors=4)
        else:
            write_gguf(new(key) / "whole.gguf", model, blocks)
    shape = TINY_DEEPSEEK | {"vocab_size": 4}
    for dialect in DIALECTS:
        path = new(dialect.replace(" ", "-")) / "whole.gguf"
        write_deepseek_gguf(path, dialect, "Q2_K", shape=shape, alignment=32)
    path = new("unsloth") / "m.gguf"
    write_deepseek_gguf(path, "llama.cpp", "MXFP8", shape=shape, split_max_tensors=4)
    write_hy4_gguf(new("hy4") / "whole.gguf", "Q4_0", shape=TINY_HY4 | {"row_width": 32})


def onnx_seeds(new):
    model = qwen_model(**TINY)
    for name in ("plain", "quantized"):
        proto = onnx_export(model, "float16")
        if name == "quantized":
            quantize_onnx_projection(proto, "key_weight", 4, True, RNG)
        onnx.save(proto, new(name) / "model.onnx")
        parts = write_onnx(new(f"{name}-divided"), proto, model.vocab_size, divided=True)
        onnx.save(onnx.load(parts / "model.onnx"), parts / "model.onnx")
        (parts / "model.onnx.data").unlink()
    graph = Graph(model)
    for edit in (added_in_turn, masked, channels_first):
        edit(graph)
        graph.save(folder := new(edit.__name__)).rename(folder / "model.onnx")


def write_command_seeds(folder):
    np.save(folder / "ids.npy", np.ones((2, 3), ">i4", order="F"))
    (folder / "ids.txt").write_text('1, 2;"3"\n4.0e1')
    (folder / "ids.json").write_text("[[1, 2], [3, 4]]")
    (folder / "tokenizer.json").write_text(
        '{"decoder": {"decoders": [{"type": "ByteLevel"}]}, "model": {"vocab": {"Ġa": 0, "ç": 1}},'
        ' "added_tokens": [{"id": 2, "content": "x"}]}'
    )


# As in fuzz_checkpoint.cpp: each reader, with what an input's second byte chooses from.
LAYERS = None, 1
READERS = (
    (fe.Layer.load, LAYERS),
    (fe.Hasher.load, LAYERS),
    (lambda path, layer: fe.Table.load(path, layer=layer), LAYERS),
    (fe.inspect, LAYERS),
    (fe.Table.load, (TABLE, "table", "per_layer_token_embd.weight")),
)


def accepted_calls(folder):
    """An input's first two bytes, for each reader that opens this folder."""
    for number, (reader, arguments) in enumerate(READERS):
        for which, argument in enumerate(arguments):
            try:
                reader(folder, argument)
            except (fe.CheckpointError, ValueError):
                continue
            yield bytes([number, which])
            break


def with_a_mark(contents):
    """A safetensors file as fuzz_checkpoint.cpp takes it without its header's length."""
    if contents[4:10] != b'\0\0\0\0{"':
        return contents
    end = 8 + int.from_bytes(contents[:8], "little")
    return contents[8:end] + b"\n--data--\n" + contents[end:]


def write_seeds(seeds, names, target, scratch):
    def new(name):
        (scratch / name).mkdir()
        return scratch / name

    seeds(new)
    for folder in sorted(scratch.iterdir()):
        files = {file.name: file.read_bytes() for file in folder.iterdir()}
        if folder.name != "bf16":  # one keeps the length for the fuzzer to change
            files = {name: with_a_mark(contents) for name, contents in files.items()}
        contents = b"\n--next file--\n".join(files.pop(name, b"") for name in names)
        calls = list(accepted_calls(folder))
        assert calls, f"{folder.name} does not open"
        assert not files, f"{folder.name} has files that the fuzzer does not know: {[*files]}"
        for call in calls:
            (target / f"{folder.name}-{call[0]}").write_bytes(call + contents)


def main(corpus):
    lists = Path(__file__).with_name("CMakeLists.txt").read_text()
    for seeds in (safetensors_seeds, gguf_seeds, onnx_seeds):
        name = seeds.__name__.removesuffix("_seeds")
        (corpus / name).mkdir(parents=True, exist_ok=True)
        names = re.search(rf"engram_fuzzer\({name} ([^)]*)", lists)[1].split()
        with tempfile.TemporaryDirectory() as scratch:
            write_seeds(seeds, names, corpus / name, Path(scratch))
    (corpus / "command").mkdir(exist_ok=True)
    write_command_seeds(corpus / "command")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
