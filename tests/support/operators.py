"""A call of an operator, and what ONNX Runtime gives for it."""

import functools
from dataclasses import dataclass, field, replace

import numpy as np

import flash_engram as fe

from .accuracy import FLOAT32_BOUND, HALF_FACTOR, relative_error

_HASH = "input_ids multipliers vocab_sizes"
_HASH_OPTIONS = "past_ids head_offsets eos_token_id segment_ids"
# The function, and ONNX's inputs and outputs in order.
SCHEMAS = {
    "NGramHashMapping": ("ngram_hash_mapping", f"{_HASH} {_HASH_OPTIONS}", "hash_ids present_ids"),
    "VarlenNGramHashMapping": (
        "varlen_ngram_hash_mapping",
        f"{_HASH} cumulative_sequence_length {_HASH_OPTIONS} past_segment_ids capture_count",
        "hash_ids present_ids present_segment_ids state_update",
    ),
    "EngramGate": (
        "engram_gate",
        "key query value key_norm_scale query_norm_scale conv_norm_scale",
        "output gated_value_normed",
    ),
    "GatherBlockQuantized": ("gather_block_quantized", "data indices scales zero_points", "output"),
    "CausalConvWithState": (
        "causal_conv_with_state",
        "input weight bias past_state",
        "output present_state",
    ),
    "VarlenCausalConvWithState": (
        "varlen_causal_conv_with_state",
        "input weight cumulative_sequence_length bias initial_state capture_count",
        "output final_state state_update",
    ),
}
_NEEDS = {
    "present_segment_ids": "segment_ids",
    "state_update": "capture_count",
    "gated_value_normed": "conv_norm_scale",
}
_FOUR_BITS = ("int4", "uint4", "float4_e2m1fn")


@dataclass(frozen=True)
class Case:
    """Inputs are NumPy arrays, and the other arguments are attributes. None leaves one out."""

    op: str
    arguments: dict = field(default_factory=dict)

    def __getitem__(self, name):
        return self.arguments.get(name)

    def __str__(self):
        shown = {
            name: f"{value.dtype}{value.shape}" if isinstance(value, np.ndarray) else value
            for name, value in self.arguments.items()
            if value is not None
        }
        return f"{self.op} {shown}"

    def but(self, **changes):
        return replace(self, arguments=self.arguments | changes)

    def cast(self, dtype):
        """With every array of activations or scales in another type."""
        floats = ("float32", "float16", "bfloat16")
        arrays = self.inputs.items()
        return self.but(**{name: a.astype(dtype) for name, a in arrays if a.dtype.name in floats})

    @property
    def inputs(self):
        return {name: self[name] for name in SCHEMAS[self.op][1].split() if self[name] is not None}

    @property
    def attributes(self):
        names = SCHEMAS[self.op][1].split()
        return {name: v for name, v in self.arguments.items() if name not in names}

    @property
    def outputs(self):
        """ONNX's names, with "" for one that does not apply."""
        names = SCHEMAS[self.op][2].split()
        if self.op == "CausalConvWithState" and self["state_update_capacity"]:
            return [*names, "state_update"]
        return ["" if name in _NEEDS and self[_NEEDS[name]] is None else name for name in names]

    @property
    def function(self):
        return getattr(fe.ops, SCHEMAS[self.op][0])

    def placed(self, place):
        """The function's keywords, with the arrays in this place."""
        arrays = {name: _put(place, array) for name, array in self.inputs.items()}
        return self.arguments | arrays | {"device": place.device}

    def run(self, place, **more):
        """Our results in NumPy, always as a tuple."""
        results = place.call(functools.partial(self.function, **self.placed(place)), **more)
        return results if isinstance(results, tuple) else (results,)

    def node(self):
        from onnx import helper

        inputs = [name * (name in self.inputs) for name in SCHEMAS[self.op][1].split()]
        outputs = " ".join(self.outputs).rstrip().split(" ")
        return helper.make_node(self.op, inputs, outputs, domain="com.microsoft", **self.attributes)

    def model(self):
        """One node, whose inputs are all initializers."""
        return onnx_model([self.node()], {}, filter(None, self.outputs), self.inputs)

    def standard_model(self):
        """The same in ONNX's own domain, which has the convolution since opset 27."""
        model = self.model()
        model.graph.node[0].domain, model.opset_import[0].version = "", 27
        return model

    def run_in(self, session):
        results = iter(session.run(None, {}))
        return tuple(next(results) if name else None for name in self.outputs)


def _put(place, array):
    if isinstance(array, np.ndarray) and array.dtype.name in _FOUR_BITS:
        packed = fe.Packed.from_array(array)
        return fe.Packed(place.put(packed.data), packed.dtype, packed.shape)
    return place.put(array) if isinstance(array, np.ndarray) else array


def onnx_model(nodes, inputs, outputs, initializers):
    """`inputs` are examples, whose types and ranks the graph's inputs get."""
    from onnx import helper, numpy_helper

    graph = helper.make_graph(
        nodes,
        "test",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim
            )
            for name, array in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in initializers.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def session_options():
    """Constants stay unfolded, so that a node runs when its session does."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return options


def stock_session(model, provider="CPUExecutionProvider"):
    import onnxruntime

    options = session_options()
    if provider != "CPUExecutionProvider":
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=[provider], enable_fallback=False
    )


@functools.cache
def has_onnxruntime(*release):
    """Whether the installed release is this one or later."""
    import onnxruntime

    return tuple(map(int, onnxruntime.__version__.split(".")[:2])) >= release


def has_onnxruntime_oracle():
    """Releases before 1.32 lack these operators, or parts of them."""
    return has_onnxruntime(1, 32)


def need_cuda_provider():
    import onnxruntime
    import pytest

    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    onnxruntime.preload_dlls()


def oracle(case, place):
    """ONNX Runtime's results. Beside an older release, the reference stands in for it."""
    if has_onnxruntime_oracle():
        return case.run_in(stock_session(case.model()))
    if place.device == "reference":
        import pytest

        pytest.skip("the oracle is ONNX Runtime 1.32 or later")
    return case.run(replace(place, device="reference", resident=False))


def assert_same(found, expected, label=""):
    """Two tuples of results are equal bit for bit, but that any NaN equals any other."""
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours is None) == (theirs is None), label
        if theirs is None:
            continue
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), label
        if ours.dtype.kind != "i":
            ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
        np.testing.assert_array_equal(ours, theirs, str(label))
        numbers = ~np.isnan(theirs)
        assert (np.signbit(ours) == np.signbit(theirs))[numbers].all(), f"a zero's sign: {label}"


def assert_within_bound(found, exact, label=""):
    """The bound of a 16-bit type is taken from rounding the exact result, which no peer beats."""
    error, bound = relative_error(found, exact), FLOAT32_BOUND
    if found.dtype != np.float32:
        bound = max(bound, HALF_FACTOR * relative_error(exact.astype(found.dtype), exact))
    assert error <= bound, f"the relative error is {error:.3g}, and the bound {bound:.3g}: {label}"
