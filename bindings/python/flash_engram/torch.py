"""Modules for PyTorch. `torch.compile`, `torch.export` and CUDA graphs can hold each whole."""

from . import _torch_operators  # noqa: F401  (defines them)
from ._torch_embedding import Embedding
from ._torch_layer import EngramLayer, EngramState
from ._torch_longcat import LongCatEmbedding

__all__ = ["Embedding", "EngramLayer", "EngramState", "LongCatEmbedding"]
