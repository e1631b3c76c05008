"""Each node, input and attribute between the ids and the layer's output is matched or refused."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node
from support import relative_error
from support.containers import write_onnx
from support.edited_graph import (
    Graph,
    added_in_turn,
    cast_and_renamed,
    channels_first,
    flattened,
    masked,
)
from support.exported_graph import new_sequences
from support.formats import quantize_onnx_projection
from support.opening import assert_opens, assert_refused

import flash_engram as fe

# Values of the exported graph: what its nodes compute for each other, inputs, and weights.
VALUES = (
    *("input_ids", "past_ids", "row_ids", "rows", "embedding", "flat_key", "key", "value"),
    *("gated", "normed", "mixed", "term", "past_state", "key_weight", "conv_norm", "taps"),
)


@pytest.mark.parametrize(
    "edit", [flattened, masked, channels_first, added_in_turn, cast_and_renamed]
)
def test_other_forms_of_the_same_layer(tmp_path, model, rng, edit):
    onnxruntime = pytest.importorskip("onnxruntime", "1.31")
    edit(graph := Graph(model))
    del graph.node("mixed").input[3]
    ids, hidden = model.inputs(rng, (2, 9))
    feeds = new_sequences(model, ids, hidden) | {"attention_mask": np.ones((2, 12), np.int64)}
    session = onnxruntime.InferenceSession(graph.proto.SerializeToString())
    expected = session.run(["output"], {x.name: feeds[x.name] for x in session.get_inputs()})[0]
    found = assert_opens(graph.save(tmp_path), model)(ids, hidden)
    assert relative_error(found - hidden, expected.reshape(hidden.shape) - hidden) <= 1e-4


def test_the_paged_export(tmp_path, model):
    """Packed tokens, and a decoder with a hash of its own that only keeps the state."""
    graph = Graph(model)
    for value in ("key", "value"):
        graph.insert(value, "Unsqueeze", [0])
    for value in ("gated", "normed"):
        graph.insert(value, "Reshape", [-1, 96])
    conv, hash = graph.node("mixed"), graph.node("row_ids")
    conv.op_type, conv.input[2:] = "VarlenCausalConvWithState", ["offsets_", "", "past", "count"]
    conv.attribute.remove(next(a for a in conv.attribute if a.name == "channels_last"))
    graph.set("mixed", state_update_capacity=4)
    inputs = [*hash.input[:3], "offsets_", *hash.input[3:]]
    graph.nodes.append(
        make_node("VarlenNGramHashMapping", inputs, ["unused", "present_ids"], domain=hash.domain)
    )
    assert_opens(write_onnx(tmp_path, graph.proto, divided=True), model)


def test_each_file_has_its_own_names(tmp_path, model):
    graph = Graph(model)
    folder = write_onnx(tmp_path, graph.proto, divided=True)
    decoder = onnx.load(folder / "model.onnx")
    renamed = {"taps": "table", "flat_key": "rows"}
    for tensor in decoder.graph.initializer:
        tensor.name = renamed.get(tensor.name, tensor.name)
    for node in decoder.graph.node:
        for names in (node.input, node.output):
            names[:] = [renamed.get(name, name) for name in names]
    onnx.save(decoder, folder / "model.onnx")
    for path in (folder / "model.onnx", folder / "engram.onnx"):
        assert_opens(path, model)


@pytest.mark.parametrize("value", VALUES)
def test_a_node_that_changes_a_value(tmp_path, model, value):
    for op, more, attributes in [
        ("Mul", [np.float32(0.5)], {}),
        ("Neg", [], {}),
        ("Cast", [], {"to": onnx.TensorProto.INT8}),
        ("Transpose", [], {"perm": [1, 0, 2, 3]}),
        ("Identity", [], {"domain": "com.example"}),
    ]:
        graph = Graph(model)
        name = graph.insert(value, op, *more, **attributes)
        assert_refused(graph.save(tmp_path), f"the {op} node '{name}'")


@pytest.mark.parametrize(
    "output", ["row_ids", "rows", "embedding", "value", "gated", "mixed", "term", "output"]
)
def test_an_attribute_or_an_input_of_a_later_release(tmp_path, model, output):
    for value in (1, [1.5, 2.5], onnx.numpy_helper.from_array(np.ones(1))):
        (graph := Graph(model)).set(output, novelty=value)
        assert_refused(graph.save(tmp_path), "has the attribute novelty")
    inputs = (graph := Graph(model)).node(output).input
    inputs.extend([""] * (10 - len(inputs)) + ["novelty"])
    assert_refused(graph.save(tmp_path), "has novelty as its input 10")


def set_input(output, index, value):
    def edit(graph):
        inputs = graph.node(output).input
        inputs.extend([""] * (index + 1 - len(inputs)))
        inputs[index] = value if isinstance(value, str) else graph.constant(value)

    return edit


def swapped_outputs(graph):
    graph.node("gated").output.reverse()


def two_sums(graph):
    graph.node("term").input[:] = "hidden", "gated"
    graph.node("output").input[:] = "hidden", "mixed"


def adapter(graph):
    """A second path from the rows, which joins after the layer."""
    graph.add("Add", "output", graph.add("MatMul", "embedding", np.ones((64, 24), np.float32)))


def rectified(graph):
    graph.insert("gated", "Where", np.float32(0), first=[graph.add("Greater", "key", "hidden")])


def reshaped_to_channels_first(graph):
    graph.set("mixed", channels_last=0)
    graph.insert("normed", "Reshape", [0, 96, -1])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda g: g.insert("hidden", "Neg", only="gated"), "adds hidden, but the gate reads Neg"),
        (lambda g: g.insert("hidden", "Neg", only="output"), "adds Neg.*, but the gate reads"),
        (
            lambda g: g.insert("value", "Add", np.ones(24, np.float32)),
            "MatMul must feed EngramGate",
        ),
        (lambda g: g.insert("mixed", "Add", np.ones(24, np.float32)), "adds constant.*, but the"),
        (lambda g: g.insert("normed", "Reshape", [-1, 1, 96]), "keep the sequences apart"),
        (lambda g: g.set("mixed", channels_last=0), "needs a Transpose on each side"),
        (lambda g: g.set("mixed", ndim=2), "ndim = 2"),
        (lambda g: g.set("mixed", activation="none"), "must be silu"),
        (lambda g: g.nodes.remove(g.node("output")), "feeds 0 nodes"),
        (lambda g: masked(g, filler=1), "must give zeros"),
        (lambda g: masked(g, values=["gated"]), "must have the same mask"),
        (lambda g: masked(g, values=["value"]), "only the gate's outputs may be masked"),
        (lambda g: channels_first(g, (1, 2, 0)), "changes the order"),
        (set_input("rows", 3, np.ones((1, 1), np.uint8)), "as its input 3"),
        (set_input("mixed", 2, np.ones(96, np.float32)), "as its input 2"),
        (set_input("row_ids", 3, np.ones((1, 2), np.int64)), "must be an input of the graph"),
        (set_input("row_ids", 3, "sizes"), "stored tensor sizes as its input 3"),
        (set_input("gated", 4, np.ones((24, 4), np.float32)), r"needs \(4, 24\)"),
        (set_input("rows", 2, np.ones((424, 2), np.float32)), "gives each row 1 scales"),
        (set_input("term", 0, "hidden"), "feeds 0 nodes with its output 0"),
        (two_sums, "must add the convolution to the gated value"),
        (swapped_outputs, "EngramGate must feed CausalConvWithState"),
        (adapter, "MatMul must feed EngramGate"),
        (rectified, "the Greater node"),
        (reshaped_to_channels_first, "keep the sequences apart"),
    ],
)
def test_a_graph_that_computes_something_else(tmp_path, model, edit, message):
    edit(graph := Graph(model))
    assert_refused(graph.save(tmp_path), message)


def test_matmul_nbits_against_its_attributes(tmp_path, model, rng):
    graph = Graph(model)
    quantize_onnx_projection(graph.proto, "key_weight", 4, False, rng)
    graph.set("flat_key", accuracy_level=4)
    assert fe.inspect(graph.save(tmp_path))["layers"][0]["projection_format"] == "affine4"
    graph.set("flat_key", K=96, N=64)
    assert_refused(graph.save(tmp_path), "has K = 96, but this layer needs 64")
