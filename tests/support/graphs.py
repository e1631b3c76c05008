"""CUDA graphs whose arguments are fixed buffers, as an engine has them."""

import numpy as np

from .arrays import to_numpy, to_torch


class Graph:
    """Captures `function(**arrays)` on a side stream, with no call before it."""

    def __init__(self, function, **arrays):
        import torch

        self.padding = arrays
        self.buffers = {name: to_torch(array, "cuda") for name, array in arrays.items()}
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.result = function(**self.buffers)

    def __call__(self, **arrays):
        """Replays with these contents. What they do not cover is as it was at the capture."""
        for name, array in arrays.items():
            padded = self.padding[name].copy()
            padded[: len(array)] = array
            if name == "cu_seqlens":
                padded[len(array) :] = array[-1]
            self.buffers[name].copy_(to_torch(padded))
        self.graph.replay()
        return None if self.result is None else to_numpy(self.result)


def idle_batch(layer, tokens, sequences):
    """The arrays of a packed call in which all is filler."""
    return {
        "input_ids": np.full(tokens, -1, np.int32),
        "hidden": np.ones((tokens, layer.streams * layer.width), layer.dtype),
        "cu_seqlens": np.zeros(sequences + 1, np.int32),
        "slots": np.full(sequences, -1, np.int32),
    }
