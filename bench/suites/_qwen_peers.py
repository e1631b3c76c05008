"""Qwen's whole layer in transformers and in ONNX Runtime, with a checkpoint's weights.

Both read the FP8 table as it is stored, as we do. Every sequence starts anew, which spares them
the work of a cache.
"""

import importlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bench.layers import QWEN

TABLE = "ple_embedding.ngram_embedding"


class QwenWeights:
    """The layer's tensors, under their names within it, and the table's shards joined."""

    def __init__(self, folder: Path, device: str = "cpu") -> None:
        import torch
        from safetensors.torch import load_file

        config = json.loads((folder / "config.json").read_text())
        self.config: dict[str, Any] = config.get("text_config", config)
        self.tensors: dict[str, Any] = {
            name.partition(".ple.")[2]: tensor
            for file in folder.glob("*.safetensors")
            for name, tensor in load_file(file, device).items()
        }
        count = sum(name.startswith(f"{TABLE}.shard_") for name in self.tensors)
        shards = [self.tensors.pop(f"{TABLE}.shard_{i}.weight") for i in range(count)]
        self.codes = torch.cat([shard.view(torch.uint8) for shard in shards])
        self.scale = self.tensors.pop(f"{TABLE}.weight_scale").float().reshape(())


def transformers_layer(weights: QwenWeights, dtype: str = "bfloat16") -> Callable[[Any, Any], Any]:
    """From ids (B, S) and a hidden state (B, S, C * D) to the new hidden state."""
    import torch
    from transformers.models.qwen4_exp import modeling_qwen4_exp as qwen

    def rows(ids: Any) -> Any:
        codes = torch.nn.functional.embedding(ids, weights.codes).view(torch.float8_e4m3fn)
        return (codes.float() * weights.scale).to(getattr(torch, dtype))

    with torch.device("meta"):
        layer = qwen.Qwen4ExpTextPLELayer(qwen.Qwen4ExpTextConfig(**weights.config), 1, 0)
    tensors = {name: tensor.clone() for name, tensor in weights.tensors.items()}  # off the file
    layer.requires_grad_(False)
    layer.load_state_dict(tensors | {f"{TABLE}.weight": weights.codes}, assign=True)
    layer.to(getattr(torch, dtype))
    layer.ple_embedding.ngram_embedding.forward = rows
    return lambda ids, hidden: hidden + layer(hidden, ids, None)


class OnnxLayer:
    """The exported graph on the CPU, in float32: ONNX Runtime has no bfloat16 MatMul there."""

    def __init__(self, weights: QwenWeights, threads: int) -> None:
        import onnxruntime
        from onnx import TensorProto, helper

        self._graphs = importlib.import_module("tests.support.exported_graph")
        self._model = self._describe(weights)
        self._weights = weights
        graph = self._graphs.exported_graph(self._model)
        # The table is past what a model's file can hold, so it becomes an input, with its scale.
        for name, kind in (("table", TensorProto.FLOAT8E4M3FN), ("table_scale", TensorProto.FLOAT)):
            graph.graph.initializer.remove(
                next(i for i in graph.graph.initializer if i.name == name)
            )
            graph.graph.input.append(helper.make_tensor_value_info(name, kind, [None, None]))
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Its threads would otherwise spin through the next contender's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._session = onnxruntime.InferenceSession(graph.SerializeToString(), options)

    @staticmethod
    def _describe(weights: QwenWeights) -> Any:
        def array(name: str) -> Any:
            tensor = weights.tensors[name]
            return (tensor.float() if tensor.is_floating_point() else tensor).numpy()

        def norm(name: str) -> Any:
            return 1 + array(f"norm_{name}.weight").reshape(QWEN.streams, QWEN.width)

        eos = int(np.ravel(weights.config["eos_token_id"])[0])
        return importlib.import_module("tests.support").Model(
            vocab_size=QWEN.vocab_size,
            multipliers=array("ple_embedding.layer_multipliers"),
            sizes=array("ple_embedding.ngram_heads_vocab_sizes"),
            offsets=array("ple_embedding.ngram_heads_offsets"),
            table=np.zeros((1, QWEN.row_width)),
            key_weight=array("key_proj.weight"),
            value_weight=array("value_proj.weight"),
            key_norm=norm("key"),
            query_norm=norm("query"),
            conv_norm=norm("conv"),
            conv=array("conv1d.weight")[:, 0],
            epsilon=weights.config["rms_norm_eps"],
            fill=eos,
            eos=eos,
            dilation=weights.config["ngram_size"],
        )

    def bind(self, ids: np.ndarray, hidden: np.ndarray, out: np.ndarray) -> Callable[[], None]:
        """A run that reads and writes these arrays in place."""
        from onnx import TensorProto

        feeds = self._graphs.new_sequences(self._model, ids, hidden)
        feeds["table_scale"] = self._weights.scale.reshape(1, 1).numpy()
        binding, codes = self._session.io_binding(), self._weights.codes
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        table = TensorProto.FLOAT8E4M3FN, tuple(codes.shape), codes.data_ptr()
        binding.bind_input("table", "cpu", 0, *table)
        binding.bind_output("output", "cpu", 0, out.dtype, feeds["hidden"].shape, out.ctypes.data)

        def run(_alive: object = (feeds, out)) -> None:
            self._session.run_with_iobinding(binding)

        return run
