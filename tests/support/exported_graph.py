"""The layer as onnxruntime-genai exports it."""

import ml_dtypes
import numpy as np

from .operators import onnx_model

TABLE_SCALE = 2.0**-5


def exported_graph(model, dtype="float32"):
    """Takes input_ids, hidden (B, S, C, D), past_ids and past_state; gives the output and both
    states. `model.table` is FP8 codes times TABLE_SCALE."""
    from onnx.helper import make_node

    def ours(op, inputs, outputs, **attributes):
        return make_node(op, inputs.split(), outputs.split(), domain="com.microsoft", **attributes)

    def floats(array):
        return np.asarray(array).astype(dtype)

    constants = {
        "multipliers": model.multipliers,
        "sizes": model.sizes,
        "offsets": model.offsets,
        "eos": np.array(model.eos),
        "table": (model.table / TABLE_SCALE).astype(ml_dtypes.float8_e4m3fn),
        "table_scale": floats([[TABLE_SCALE]]),
        "key_weight": floats(model.key_weight.T),
        "value_weight": floats(model.value_weight.T),
        "key_norm": floats(model.key_norm),
        "query_norm": floats(model.query_norm),
        "conv_norm": floats(model.conv_norm),
        "taps": floats(model.conv[:, None]),
        "flat": np.array([0, 0, -1]),
        "streams": np.array([0, 0, model.streams, model.width]),
    }
    nodes = [
        ours(
            "NGramHashMapping",
            "input_ids multipliers sizes past_ids offsets eos",
            "row_ids present_ids",
            max_ngram_size=model.order,
            n_head_per_ngram=model.heads // (model.order - 1),
            pad_id=model.eos,
            reset_on_eos=1,
        ),
        ours("GatherBlockQuantized", "table row_ids table_scale", "rows", block_size=0),
        make_node("Reshape", ["rows", "flat"], ["embedding"]),
        make_node("MatMul", ["embedding", "key_weight"], ["flat_key"]),
        make_node("MatMul", ["embedding", "value_weight"], ["value"]),
        make_node("Reshape", ["flat_key", "streams"], ["key"]),
        ours(
            "EngramGate",
            "key hidden value key_norm query_norm conv_norm",
            "gated normed",
            epsilon=model.epsilon,
        ),
        make_node(
            "CausalConvWithState",
            ["normed", "taps", "", "past_state"],
            ["mixed", "present_state"],
            domain="com.microsoft",
            activation="silu",
            dilation=model.dilation,
            channels_last=1,
        ),
        make_node("Add", ["gated", "mixed"], ["term"]),
        make_node("Add", ["hidden", "term"], ["output"]),
    ]
    ids, hidden = model.inputs(np.random.default_rng(0), (1, 1), dtype)
    outputs = ["output", "present_ids", "present_state"]
    return onnx_model(nodes, new_sequences(model, ids, hidden), outputs, constants)


def new_sequences(model, ids, hidden):
    """The graph's inputs."""
    history = (model.conv.shape[1] - 1) * model.dilation
    return {
        "input_ids": ids,
        "hidden": hidden.reshape(*ids.shape, model.streams, model.width),
        "past_ids": np.full((len(ids), model.order - 1), model.eos),
        "past_state": np.zeros((len(ids), history, model.streams, model.width), hidden.dtype),
    }
