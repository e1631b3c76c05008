"""The work of each operator at Qwen3.8-Flash-Next's shapes, and ONNX Runtime as its peer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import ml_dtypes
import numpy as np

import flash_engram as fe
from bench import Settings

STREAMS, WIDTH, HEADS, ROW_WIDTH, VOCABULARY, EOS = 4, 2560, 16, 160, 248_320, 248_044
MULTIPLIERS = [23703573157769, 20109073645365, 8052911324071]
SIZES = 20_000_000 + np.array([3, 23, 33, 47, 59, 63, 69, 77, 81, 93, 107, 147, 153, 159, 161, 171])
HASH_ATTRIBUTES = {"max_ngram_size": 3, "n_head_per_ngram": 8, "pad_id": EOS, "reset_on_eos": 1}

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "NGramHashMapping": fe.ops.ngram_hash_mapping,
    "VarlenNGramHashMapping": fe.ops.varlen_ngram_hash_mapping,
    "EngramGate": fe.ops.engram_gate,
    "GatherBlockQuantized": fe.ops.gather_block_quantized,
    "CausalConvWithState": fe.ops.causal_conv_with_state,
    "VarlenCausalConvWithState": fe.ops.varlen_causal_conv_with_state,
}


@dataclass(frozen=True)
class Work:
    op: str  # ONNX's name
    inputs: dict[str, Any]  # NumPy arrays in ONNX's order; None for one that is left out
    attributes: dict[str, Any]
    fresh: tuple[str, int] | None = None  # the input that needs new ids, and their bound

    def call(self, inputs: dict[str, Any], **more: Any) -> Callable[[], Any]:
        return partial(_FUNCTIONS[self.op], **inputs, **self.attributes, **more)

    def moved(self, outputs: tuple[Any, ...]) -> int:
        """The bytes that must be read and written."""
        arrays = [array for name, array in self.inputs.items() if name != "data"]
        codes = outputs[0].nbytes // outputs[0].itemsize if "data" in self.inputs else 0
        return codes + sum(array.nbytes for array in (*arrays, *outputs) if array is not None)


def results(returned: Any) -> tuple[Any, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def normal(dtype: str, *shape: int) -> np.ndarray:
    """A random pattern of odd length, repeated: drawing every number would take seconds."""
    size = int(np.prod(shape))
    pattern = np.random.default_rng().standard_normal(min(size, 1_000_003), np.float32)
    return np.resize(pattern.astype(dtype), shape)


@cache
def fp8_table(rows: int) -> np.ndarray:
    return np.resize(normal("float8_e4m3fn", 1_000_003), (rows, ROW_WIDTH))


def hash_work(sequences: int, length: int, packed: bool = False) -> Work:
    inputs = {
        "input_ids": np.zeros(sequences * length if packed else (sequences, length), np.int64),
        "multipliers": np.array(MULTIPLIERS),
        "vocab_sizes": SIZES,
    }
    if packed:
        inputs["cumulative_sequence_length"] = length * np.arange(sequences + 1, dtype=np.int32)
    inputs["past_ids"] = np.full((sequences, 2), 7)
    inputs["head_offsets"] = np.cumsum(SIZES) - SIZES
    inputs["eos_token_id"] = np.array(EOS)
    op = "VarlenNGramHashMapping" if packed else "NGramHashMapping"
    return Work(op, inputs, HASH_ATTRIBUTES, ("input_ids", VOCABULARY))


def gather_work(tokens: int, dtype: str, rows: int) -> Work:
    inputs = {
        "data": fp8_table(rows),
        "indices": np.zeros((1, tokens, HEADS), np.int64),
        "scales": np.full((1, 1), 0.03, dtype),
    }
    return Work("GatherBlockQuantized", inputs, {"block_size": 0}, ("indices", rows))


def gate_work(tokens: int, dtype: str) -> Work:
    inputs = {name: normal(dtype, 1, tokens, STREAMS, WIDTH) for name in ("key", "query")}
    inputs["value"] = normal(dtype, 1, tokens, WIDTH)
    for name in ("key", "query", "conv"):
        inputs[f"{name}_norm_scale"] = normal(dtype, STREAMS, WIDTH)
    return Work("EngramGate", inputs, {"epsilon": 1e-6})


def conv_work(sequences: int, length: int, dtype: str, layout: str) -> Work:
    """`layout` is "channels first", "channels last" or "packed"."""
    channels = STREAMS * WIDTH
    x, state = normal(dtype, sequences, length, channels), normal(dtype, sequences, 9, channels)
    weight, attributes = normal(dtype, channels, 1, 4), {"activation": "silu", "dilation": 3}

    def swapped(array: np.ndarray) -> np.ndarray:
        return array.transpose(0, 2, 1).copy()

    inputs = {"input": x, "weight": weight, "bias": None, "past_state": state}
    if layout == "channels first":
        inputs |= {"input": x.reshape(sequences, channels, length), "past_state": swapped(state)}
        return Work("CausalConvWithState", inputs, attributes)
    if layout == "channels last":
        return Work("CausalConvWithState", inputs, attributes | {"channels_last": 1})
    inputs = {
        "input": x.reshape(-1, channels),
        "weight": weight,
        "cumulative_sequence_length": length * np.arange(sequences + 1, dtype=np.int32),
        "bias": None,
        "initial_state": swapped(state),
    }
    return Work("VarlenCausalConvWithState", inputs, attributes)


def works(
    settings: Settings, group: str, tokens: int, dtypes: tuple[str, ...]
) -> Iterator[tuple[str, Work]]:
    """The selected cases by name: a decoding step of 64 sequences, and one prompt of `tokens`."""
    tokens = 128 if settings.quick else tokens
    rows = (1 << (24 if settings.quick else 31)) // ROW_WIDTH
    makers: dict[str, Callable[[], Work]] = {
        "hash, 64 sequences": partial(hash_work, 64, 1),
        f"hash, {tokens} tokens": partial(hash_work, 1, tokens),
        f"packed hash, {tokens} tokens": partial(hash_work, 1, tokens, packed=True),
    }
    for dtype in dtypes:
        for count in (64, tokens):
            makers[f"FP8 gather, {dtype}, {count} tokens"] = partial(
                gather_work, count, dtype, rows
            )
    for dtype in dtypes:
        for count in (64, tokens):
            makers[f"gate, {dtype}, {count} tokens"] = partial(gate_work, count, dtype)
    short = tokens // 8  # ONNX Runtime takes seconds for a whole prompt
    for layout in ("channels first", "channels last", "packed"):
        name = f"convolution, {layout}, {dtypes[0]}"
        makers[f"{name}, 64 sequences"] = partial(conv_work, 64, 1, dtypes[0], layout)
        makers[f"{name}, {short} tokens"] = partial(conv_work, 1, short, dtypes[0], layout)
    for name, make in makers.items():
        if settings.wants(group, name):
            yield name, make()


def later_conv_works(settings: Settings, group: str, dtype: str) -> Iterator[tuple[str, Work]]:
    """What ONNX Runtime has only on CUDA, for Qwen3.5 and a draft of 4 tokens."""
    sequences, channels, length = 64, 8192, 4
    shared = {"weight": normal(dtype, channels, 1, 4), "bias": None}
    sliced = {"channels_last": 1, "input_channels": channels, "state_channels_last": 0}
    for name, shape, state, attributes in (
        ("a window", (channels, length), (length,), {"state_window": length}),
        ("a slice", (length, channels + 4096), (), sliced | {"state_update_capacity": length}),
    ):
        name = f"convolution with {name}, {dtype}, {sequences} drafts"
        if settings.wants(group, name):
            past = normal(dtype, *state, sequences, channels, 3)
            inputs = {"input": normal(dtype, sequences, *shape)} | shared | {"past_state": past}
            yield name, Work("CausalConvWithState", inputs, attributes | {"activation": "silu"})


def bound_of(dtype: Any) -> float:
    """How far two right answers may be apart."""
    return 0 if dtype.kind == "i" else max(1e-4, 2 * float(ml_dtypes.finfo(dtype).eps))


def _described(name: str, array: np.ndarray) -> tuple[str, int, tuple[int, ...]]:
    from onnx import helper

    return name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape


def _named(work: Work, outputs: tuple[Any, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
    inputs = {name: array for name, array in work.inputs.items() if array is not None}
    return inputs, {f"output{i}": array for i, array in enumerate(outputs) if array is not None}


def onnx_model(work: Work, outputs: tuple[Any, ...]) -> bytes:
    """A model of the one node."""
    from onnx import helper

    inputs, written = _named(work, outputs)
    names = [name if name in inputs else "" for name in work.inputs]
    graph = helper.make_graph(
        [helper.make_node(work.op, names, written, domain="com.microsoft", **work.attributes)],
        work.op,
        [helper.make_tensor_value_info(*_described(*item)) for item in inputs.items()],
        [helper.make_tensor_value_info(*_described(*item)) for item in written.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString())


def onnx_call(
    session: Any,
    work: Work,
    outputs: tuple[Any, ...],
    on_gpu: tuple[dict[str, Any], tuple[Any, ...]] | None = None,
) -> Callable[[], None]:
    """A run of the one node. It uses the work's arrays and `outputs` in place, as our side does,
    or else the tensors of `on_gpu`, which stand for both."""
    inputs, written = _named(work, outputs)
    tensors = {} if on_gpu is None else on_gpu[0] | _named(work, on_gpu[1])[1]
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, inputs), (binding.bind_output, written)):
        for name, array in arrays.items():
            address = tensors[name].data_ptr() if tensors else array.ctypes.data
            bind(name, "cuda" if tensors else "cpu", 0, *_described(name, array)[1:], address)
    return partial(session.run_with_iobinding, binding)
