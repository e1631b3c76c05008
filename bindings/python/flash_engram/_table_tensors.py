"""Tells the tensors of Engram tables in a model's safetensors files by their names."""

import re

from ._safetensors import File

# Qwen's and DeepSeek's, with their shards and scales.
_TABLE = re.compile(
    r"(?:^|\.)layers\.(\d+)\.(?:ple\.ple_embedding\.ngram_embedding|engram\.embed)\.(.*)"
)
_TRAINED_ROWS = ("trained_ids", "overlay_ids")
PLACEHOLDER = "no_table_without_flash_engram.ple.ple_embedding.ngram_embedding.weight"
"""An empty tensor that stands for the tables of a stripped folder. Without it, an engine that lacks
the plug-in would serve its table uninitialized. vLLM refuses any unknown name, and SGLang those of
Qwen's table."""


def is_table_tensor(name: str) -> bool:
    return name == PLACEHOLDER or _TABLE.search(name) is not None or name == "ngq2.codebook"


def has_table(file: File) -> bool:
    return any(map(is_table_tensor, file.tensors))


def is_all_table(file: File) -> bool:
    return has_table(file) and all(map(is_table_tensor, file.tensors))


def trained_layers(file: File) -> set[int]:
    """Those for which a fine-tuned checkpoint keeps changed rows beside the table."""
    found = map(_TABLE.search, file.tensors)
    return {int(match[1]) for match in found if match and match[2] in _TRAINED_ROWS}
