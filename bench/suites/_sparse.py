"""Tables of any size that take no time to write, from the tests' checkpoint writer."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bench import Settings
from bench.layers import QWEN


@contextmanager
def sparse_table(settings: Settings, head_size: int, **shape: int) -> Iterator[Any]:
    """A SparseTable with Qwen's heads and vocabulary, which is removed afterwards."""
    tables = importlib.import_module("tests.support.tables")
    with TemporaryDirectory(dir=settings.scratch) as folder:
        yield tables.SparseTable(
            Path(folder), head_size=head_size, vocab_size=QWEN.vocab_size, **shape
        )
