"""The whole layer's work: the families' real shapes, and the batches to run through them."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.hardware import floor_us
from bench.settings import Settings


@dataclass(frozen=True)
class Family:
    name: str  # as `engram synth --family` takes it
    title: str
    vocab_size: int
    streams: int
    width: int
    heads: int  # rows for each token
    row_width: int
    weight_bytes: int  # of one weight of the projection, as stored
    # Of the weights, which steps on a GPU take in turn. Together they far exceed L2.
    copies: int = 4

    @property
    def projection(self) -> tuple[int, int]:
        """(outputs, inputs): a key for each stream and the value, from all of a token's rows."""
        return (self.streams + 1) * self.width, self.heads * self.row_width

    def floor_us(self, device: str, tokens: int, dtype: str = "bfloat16") -> float:
        """The roofline of one call: the projection's operations, or reading its weights and the
        FP8 rows while the hidden state is read and written once."""
        outputs, inputs = self.projection
        hidden = self.streams * self.width * (4 if dtype == "float32" else 2)
        moved = outputs * inputs * self.weight_bytes + tokens * (inputs + 2 * hidden)
        return floor_us(device, moved=moved, flops=2 * tokens * outputs * inputs, dtype=dtype)

    def checkpoint(self, settings: Settings, table_bytes: int | None = None) -> Path:
        """A seeded checkpoint of this shape with its usual table, written on first use."""
        from flash_engram._command import PROGRAM

        table_bytes = table_bytes or (64_000_000 if settings.quick else 2_000_000_000)
        folder = settings.scratch / f"{self.name}-{table_bytes}"
        if not folder.exists():
            options = ["--family", self.name, "--table-size", str(table_bytes)]
            subprocess.run([PROGRAM, "synth", folder, *options], check=True, stdout=2)
        return folder


QWEN = Family("qwen", "Qwen3.8-Flash-Next", 248_320, 4, 2560, 16, 160, 2)
DEEPSEEK = Family("deepseek", "DeepSeek V4.1-Flash", 129_280, 4, 5120, 24, 256, 1, copies=2)
QWEN_MOE = Family("qwen4-35b", "Qwen4-35B-A3B", 248_320, 4, 2048, 16, 128, 2)
HY4 = Family("hy4", "Hy4-flash", 120_000, 4, 3072, 16, 96, 2)  # the ids below its special tokens
FAMILIES = (QWEN, DEEPSEEK)


@dataclass(frozen=True)
class Case:
    name: str
    lengths: tuple[int, ...]  # of each sequence in this call

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def cu_seqlens(self) -> np.ndarray:
        return np.cumsum([0, *self.lengths], dtype=np.int32)

    @property
    def positions(self) -> np.ndarray:
        """Of each token within its sequence."""
        return np.concatenate([np.arange(length) for length in self.lengths])

    @property
    def is_uniform(self) -> bool:
        return len(set(self.lengths)) == 1


def cases(settings: Settings) -> list[Case]:
    decode = (1, 64) if settings.quick else (1, 8, 64, 256)
    prefill = (256,) if settings.quick else (2048, 8192, 81920)
    mixed = (100, 4, 1, 1) if settings.quick else (1536, 384, *[4] * 16, *[1] * 64)
    return [
        *(Case(f"decode {count}", (1,) * count) for count in decode),
        *(Case(f"prefill {count}", (count,)) for count in prefill),
        Case(f"mixed {sum(mixed)}", mixed),
    ]
