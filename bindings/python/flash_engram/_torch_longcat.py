"""LongCat's input embedding."""

from typing import Any, Self, Unpack

import torch
from torch import Tensor

from . import _torch_layer_ops as ops
from ._arguments import StrPath
from ._batch import Tokens
from ._errors import CheckpointError
from ._hasher import Hasher
from ._table import Table
from ._torch_embedding import Embedding
from ._torch_tensors import needs_operator, torch_device

_WORDS = "model.embed_tokens", "model.ngram_embeddings.word_embeddings"
_PROJECTIONS = "model.ngram_embeddings.post_projs.{}", "model.oe_embed_proj{}"


def _read_matrix(path: StrPath, names: list[str], dtype: str) -> Tensor:
    """All of the first of these matrices that the checkpoint has, dequantized."""
    causes = []
    for name in names:
        try:
            matrix = Table.load(path, name, dtype=dtype, placement="disk", cache_bytes=0)
        except CheckpointError as error:
            causes.append(str(error))
        else:
            rows: Tensor = matrix.lookup(torch.arange(matrix.rows, device="cpu"))
            return rows
    raise CheckpointError("\n".join(causes))


class LongCatEmbedding(torch.nn.Module):
    """The mean of a token's word embedding and of its n-grams' projected rows.

    The word embedding and the projections are parameters. PyTorch never holds the tables, which
    are the module `embedding`, and stay on the device that they were loaded for.
    """

    __module__ = "flash_engram.torch"

    def __init__(self, hasher: Hasher, table: Table, words: Tensor, projection: Tensor) -> None:
        """`words` is (V, D). `projection` is (D, heads * width): the heads' side by side."""
        super().__init__()
        expected = hasher.vocab_size, hasher.heads * table.width
        if words.dim() != 2 or (len(words), *projection.shape) != (
            expected[0],
            words.shape[1],
            expected[1],
        ):
            raise ValueError(
                f"words and projection: the shapes are {tuple(words.shape)} and "
                f"{tuple(projection.shape)}, but must be ({expected[0]}, D) and (D, {expected[1]})"
            )
        self.hasher, self.key, self._home = hasher, ops.register(hasher), torch_device(hasher)
        self.embedding = Embedding(table)
        self.words = torch.nn.Parameter(words)
        self.projection = torch.nn.Parameter(projection)

    @classmethod
    def load(cls, path: StrPath, device: Any = "cpu", dtype: Any = None, **options: Any) -> Self:
        """`options` are those of `Table.load`, such as `placement`."""
        hasher = Hasher.load(path, device=device)
        table = Table.load(path, device=device, dtype=dtype, **options)
        words = _read_matrix(path, list(_WORDS), table.dtype)
        projections = [
            _read_matrix(path, [name.format(head) for name in _PROJECTIONS], table.dtype)
            for head in range(hasher.heads)
        ]
        return cls(hasher, table, words, torch.cat(projections, 1)).to(torch_device(table))

    def _row_ids(self, input_ids: Tensor, tokens: Any) -> Tensor:
        if not needs_operator(input_ids):
            return self.hasher(input_ids, **tokens)
        for name in tokens:
            if name not in ops.TOKENS:
                raise TypeError(f"{name}: a hasher has no such argument")
        arrays = [ops.as_tensor(tokens.get(name)) for name in ops.TOKENS]
        return ops.hash_tokens(self.key, input_ids, *arrays)

    def forward(self, input_ids: Tensor, **tokens: Unpack[Tokens]) -> Tensor:
        """The ids' shape plus (D). The keywords are a `Hasher`'s: `past_ids` continues sequences.

        A token that is masked, or that the model ignores, gets its word embedding alone.
        """
        row_ids = self._row_ids(input_ids.to(self._home), tokens)
        rows, hashed = self.embedding(row_ids).flatten(-2), row_ids[..., :1] != -1
        words = torch.nn.functional.embedding(input_ids, self.words)
        total = words + torch.nn.functional.linear(rows.to(self.projection), self.projection)
        return torch.where(hashed.to(words.device), total / (1 + self.hasher.heads), words)
