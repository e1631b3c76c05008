"""The exported ONNX graph to be edited, and other forms of it that compute the same."""

import numpy as np
import onnx
from onnx.helper import make_node

from .containers import onnx_export


class Graph:
    """The exported graph, to be edited."""

    def __init__(self, model):
        self.proto = onnx_export(model)
        self.nodes = self.proto.graph.node

    def node(self, output):
        return next(node for node in self.nodes if output in node.output)

    def constant(self, values):
        """A Constant node, as the export makes them."""
        name = f"constant{len(self.nodes)}"
        tensor = onnx.numpy_helper.from_array(np.asarray(values))
        self.nodes.append(make_node("Constant", [], [name], value=tensor))
        return name

    def add(self, op, *inputs, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(make_node(op, inputs, [name], **attributes))
        return name

    def insert(self, value, op, *more, first=(), only=None, **attributes):
        """Puts a node between a value and its readers, or `only` the one that computes that."""
        readers = [self.node(only)] if only else list(self.nodes)
        name = self.add(op, *first, value, *more, **attributes)
        for node in readers:
            node.input[:] = [name if x == value else x for x in node.input]
        return name

    def set(self, output, **attributes):
        node = self.node(output)
        kept = [a for a in node.attribute if a.name not in attributes]
        del node.attribute[:]
        node.attribute.extend(kept + [onnx.helper.make_attribute(*a) for a in attributes.items()])

    def input(self, name, kind):
        self.proto.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, None))

    def save(self, folder):
        onnx.save(self.proto, folder / "m.onnx")
        return folder / "m.onnx"


def flattened(graph):
    for value in ("gated", "normed"):
        graph.insert(value, "Reshape", [0, 0, 96])
    graph.insert("term", "Reshape", [0, 0, 4, 24])


def masked(graph, filler=0, values=("gated", "normed")):
    """The export's mask of padding: the last columns of attention_mask."""
    graph.input("attention_mask", onnx.TensorProto.INT64)
    length = graph.add("Gather", graph.add("Shape", "input_ids"), [1])
    last = graph.add("Slice", "attention_mask", graph.add("Neg", length), [2**63 - 1], [1])
    mask = graph.add("Unsqueeze", graph.add("Cast", last, to=onnx.TensorProto.BOOL), [2, 3])
    for value in values:
        graph.insert(value, "Where", np.float32(filler), first=[mask])


def channels_first(graph, order=(0, 2, 1)):
    graph.set("mixed", channels_last=0)
    graph.insert(graph.insert("normed", "Reshape", [0, 0, -1]), "Transpose", perm=order)
    graph.insert(graph.insert("mixed", "Transpose", perm=order), "Reshape", [0, 0, 4, 24])


def added_in_turn(graph):
    graph.node("term").input[:] = "hidden", "gated"
    graph.node("output").input[:] = "mixed", "term"


def cast_and_renamed(graph):
    graph.insert(graph.insert("rows", "Cast", to=onnx.TensorProto.DOUBLE), "Cast", to=1)
    graph.insert("row_ids", "Cast", to=onnx.TensorProto.INT32)
    graph.insert("input_ids", "Identity")
    graph.insert("hidden", "Reshape", [0, 0, 4, 24], only="gated")
    graph.set("mixed", ndim=1, state_window=0)
