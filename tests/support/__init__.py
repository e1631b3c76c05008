"""What tests share. Importing it needs only NumPy and ml_dtypes."""

from .accuracy import DTYPES, assert_accurate, assert_close, relative_error
from .arrays import Place, to_numpy, to_torch
from .checkpoints import (
    QWEN_PREFIX,
    Hole,
    arguments_of,
    primes_from,
    qwen_config,
    qwen_model,
    qwen_tensors,
    write_qwen,
    write_safetensors,
)
from .model import Model
from .texts import Texts, saved, step

__all__ = [
    "DTYPES",
    "QWEN_PREFIX",
    "Hole",
    "Model",
    "Place",
    "Texts",
    "arguments_of",
    "assert_accurate",
    "assert_close",
    "primes_from",
    "qwen_config",
    "qwen_model",
    "qwen_tensors",
    "relative_error",
    "saved",
    "step",
    "to_numpy",
    "to_torch",
    "write_qwen",
    "write_safetensors",
]
