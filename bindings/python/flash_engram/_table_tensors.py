"""Tells the tensors of Engram tables in a model's safetensors files by their names."""

import re

from ._safetensors import File

# Qwen's, DeepSeek's and Hy4-flash's, with their shards and scales.
_TABLE = re.compile(
    r"(?:^|\.)layers\.(\d+)\.(?:ple\.ple_embedding\.ngram_embedding|engram\.embed"
    r"|engram_layer\.multi_head_embedding\.embedding)\.(.*)"
)
TRAINED = ("trained_ids", "trained_delta")
OVERLAID = ("overlay_ids", "overlay_delta")
"""A checkpoint keeps rows that differ from its table under these names, beside the table's."""
CODEBOOK = "ngq2.codebook"
"""A part of every NGQ2 table, though it is under no layer's prefix."""
PLACEHOLDER = "no_table_without_flash_engram.ple.ple_embedding.ngram_embedding.weight"
"""An empty tensor that stands for the tables of a stripped folder. Without it, an engine that lacks
the plug-in would serve its table uninitialized. vLLM refuses any unknown name, and SGLang those of
Qwen's table."""


def is_table_tensor(name: str) -> bool:
    return name in (PLACEHOLDER, CODEBOOK) or _TABLE.search(name) is not None


def has_table(file: File) -> bool:
    return any(map(is_table_tensor, file.tensors))


def is_all_table(file: File) -> bool:
    return has_table(file) and all(map(is_table_tensor, file.tensors))


def trained_layers(file: File) -> set[int]:
    """Those for which a fine-tuned checkpoint keeps changed rows beside the table."""
    found = map(_TABLE.search, file.tensors)
    return {int(match[1]) for match in found if match and match[2] in (TRAINED[0], OVERLAID[0])}
