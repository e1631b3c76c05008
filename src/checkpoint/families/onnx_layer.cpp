#include "checkpoint/families/onnx_layer.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace engram {
namespace {

using Ops = std::initializer_list<std::string_view>;
using Nodes = std::vector<const OnnxNode*>;

constexpr size_t kLongestChain = 16;  // of views; also ends a cycle

bool is_one_of(const OnnxNode& node, Ops ops) {
  return std::ranges::find(ops, node.op) != ops.end();
}

/// A view hands on the elements of one input. Whether it may stand where it does is checked later.
bool is_view(OnnxPort input) {
  if (input.node->op == "Where") return input.index == 1;
  return input.index == 0 && is_one_of(*input.node, {"Identity", "Cast", "Reshape", "Squeeze",
                                                     "Unsqueeze", "Flatten", "Transpose"});
}

/// An input that a value reaches, and the views on its way.
struct Edge {
  OnnxPort to;
  Nodes views;

  const OnnxNode& node() const { return *to.node; }
  std::vector<std::string> masks() const {
    std::vector<std::string> names;
    for (const OnnxNode* view : views) {
      if (view->op == "Where") names.push_back(view->input(0));
    }
    return names;
  }
};

/// What the views of an edge may do, beyond casting among floating-point types and reshaping.
struct Allowed {
  bool ids = false;           // casts are among integer types instead
  bool mask = false;          // zeros for padding
  bool keeps_tokens = false;  // the axes (batch, sequence) tell a convolution its sequences
  int transposes = 0;         // between (batch, sequence, channels) and channels first
};

[[noreturn]] void refuse(const OnnxNode& node, std::string_view why) {
  bad_checkpoint("{} is inside the Engram layer, {}", node.where(), why);
}

const OnnxNode& only_node(const Container& container, const Nodes& found, const char* what) {
  if (found.size() != 1) {
    bad_checkpoint("{}: the graph has {} nodes for {}, but must have one", container.path,
                   found.size(), what);
  }
  expect_known(container, *found[0]);
  return *found[0];
}

/// Every use of an output. Each must be an input of one of `ops`.
std::vector<Edge> edges_from(const Container& container, OnnxPort output, Ops ops) {
  std::vector<Edge> edges;
  std::vector<std::pair<OnnxPort, Nodes>> open = {{output, {}}};
  while (!open.empty()) {
    const auto [from, views] = std::move(open.back());
    open.pop_back();
    for (const OnnxPort to : container.graph->consumers(from)) {
      if (is_one_of(*to.node, {"Shape", "Size"})) continue;
      if (is_view(to) && views.size() < kLongestChain) {
        open.emplace_back(OnnxPort{to.node, 0}, views).second.push_back(to.node);
      } else if (is_one_of(*to.node, ops)) {
        expect_known(container, *to.node);
        edges.push_back({to, views});
      } else {
        refuse(*to.node, fmt::format("where {:.40} must feed {}", output.node->op, *ops.begin()));
      }
    }
  }
  return edges;
}

Edge only_edge(const Container& container, OnnxPort output, Ops ops) {
  const std::vector<Edge> edges = edges_from(container, output, ops);
  if (edges.size() == 1) return edges[0];
  bad_checkpoint("{} feeds {} nodes with its output {}, but must feed one {}", output.node->where(),
                 edges.size(), output.index, *ops.begin());
}

void expect_input(const Edge& edge, size_t index) {
  if (edge.to.index == index) return;
  refuse(edge.node(),
         fmt::format("and has as its input {} what must be its input {}", edge.to.index, index));
}

void expect_cast(const OnnxNode& cast, bool ids) {
  const int64_t type = cast.attributes["to"].integer();
  // int32 and int64; or float32, float16, float64 and bfloat16
  if (ids ? type == 6 || type == 7 : type == 1 || type == 10 || type == 11 || type == 16) return;
  refuse(cast, fmt::format("and changes the values by its type {}", type));
}

void expect_same_tokens(const Container& container, const OnnxNode& view) {
  if (view.op == "Reshape" && view.attributes["allowzero"].integer_or(0, 0, 1) == 0) {
    const StoredTensor shape = constant_input(container, view, 1);
    const int64_t rank = shape.shape.elements();
    const auto sizes = read_integers(shape, clamp(rank, 2, Shape::kMaxRank));
    if (sizes[0] == 0 && sizes[1] == 0) return;
  }
  refuse(view, "where only a Reshape to (0, 0, ...) is known to keep the sequences apart");
}

/// Where(mask, x, 0), with a mask that is an input of its own.
void expect_padding_mask(const Container& container, const OnnxNode& where) {
  if (read_floats(constant_input(container, where, 2), 1)[0] != 0) {
    refuse(where, "and must give zeros for padding");
  }
  OnnxPort input{&where, 0};
  for (size_t step = 0; const OnnxNode* node = container.graph->producer(input).node; ++step) {
    input = {node, 0};
    if (step == kLongestChain || !(is_view(input) || node->op == "Slice")) {
      refuse(*node, "and computes a mask, which must be an input of the graph");
    }
  }
  const std::string& name = input.node->input(0);
  if (container.has(name) || name == container.graph->hashes()[0]->input(0)) {
    refuse(where, fmt::format("and masks by {:.200}, which is not the padding", name));
  }
}

void expect_views(const Container& container, const Edge& edge, Allowed allowed = {}) {
  int transposes = 0;
  for (const OnnxNode* view : edge.views) {
    expect_known(container, *view);
    if (view->op == "Cast") {
      expect_cast(*view, allowed.ids);
    } else if (view->op == "Where") {
      if (!allowed.mask) refuse(*view, "where only the gate's outputs may be masked");
      expect_padding_mask(container, *view);
    } else if (view->op == "Transpose") {
      const Json order = view->attributes["perm"];
      if (++transposes > allowed.transposes || !order ||
          order.integers(INT64_MIN, INT64_MAX) != std::vector<int64_t>{0, 2, 1}) {
        refuse(*view, "and changes the order of the values");
      }
    } else if (view->op != "Identity" && allowed.keeps_tokens) {
      expect_same_tokens(container, *view);
    }
  }
  if (transposes < allowed.transposes) {
    refuse(edge.node(), "where a convolution without channels_last needs a Transpose on each side");
  }
}

/// The edge from a value to `input`, for each value that `input` is a view of; the nearest first.
std::vector<std::pair<std::string, Edge>> sources_of(const Container& container, OnnxPort input) {
  std::vector<std::pair<std::string, Edge>> sources;
  for (Edge edge{input}; edge.views.size() <= kLongestChain;) {
    sources.emplace_back(input.node->input(input.index), edge);
    input = {container.graph->producer(input).node, 0};
    if (input.node == nullptr || !is_view(input)) break;
    edge.views.push_back(input.node);
  }
  return sources;
}

/// The hidden state that the gate reads must be the one that the memory term is added to.
void expect_one_hidden_state(const Container& container, const OnnxNode& gate, OnnxPort residual,
                             bool dense) {
  for (const auto& [name, to_gate] : sources_of(container, {&gate, 1})) {
    for (const auto& [other, to_sum] : sources_of(container, residual)) {
      if (name != other) continue;
      expect_views(container, to_gate, {.keeps_tokens = dense});
      expect_views(container, to_sum);
      return;
    }
  }
  refuse(*residual.node, fmt::format("and adds {:.200}, but the gate reads {:.200}",
                                     residual.node->input(residual.index), gate.input(1)));
}

/// hidden + gated + convolved, in any order. Returns where the hidden state enters.
OnnxPort match_sum(const Container& container, const Edge& gated, const Edge& convolved) {
  const auto beside = [](const Edge& edge) { return OnnxPort{edge.to.node, 1 - edge.to.index}; };
  const auto sum_of = [&](const Edge& edge) {
    Edge sum = only_edge(container, {edge.to.node, 0}, {"Add"});
    expect_views(container, sum);
    return sum;
  };
  if (gated.to.node == convolved.to.node) return beside(sum_of(gated));
  const auto feeds = [&](const Edge& inner, const Edge& outer) {
    const Nodes views = sources_of(container, beside(outer)).back().second.views;
    const OnnxPort input = views.empty() ? beside(outer) : OnnxPort{views.back(), 0};
    return container.graph->producer(input).node == inner.to.node;
  };
  const Edge& inner = feeds(gated, convolved) ? gated : convolved;
  const Edge& outer = &inner == &gated ? convolved : gated;
  if (!feeds(inner, outer)) {
    refuse(convolved.node(), "and must add the convolution to the gated value or the hidden state");
  }
  sum_of(inner);
  return beside(inner);
}

/// From the gather to the projections. There are none in the table's file alone.
std::vector<Edge> edges_of_rows(const Container& container, const OnnxNode& gather) {
  std::vector<Edge> edges = edges_from(container, {&gather, 0}, {"MatMul", "MatMulNBits"});
  for (const Edge& edge : edges) {
    expect_input(edge, 0);
    expect_views(container, edge);
  }
  return edges;
}

Edge edge_of_ids(const Container& container) {
  const OnnxNode& hash = only_node(container, container.graph->hashes(), "the n-gram hash");
  Edge edge = only_edge(container, {&hash, 0}, {"Gather", "GatherBlockQuantized"});
  expect_input(edge, 1);
  expect_views(container, edge, {.ids = true});
  return edge;
}

/// The key's and the value's, in that order.
std::array<const OnnxNode*, 2> match_projections(const Container& container) {
  std::array<const OnnxNode*, 2> projections{};
  const OnnxNode& gather = edge_of_ids(container).node();
  for (const Edge& rows : edges_of_rows(container, gather)) {
    const Edge edge = only_edge(container, {rows.to.node, 0}, {"EngramGate"});
    expect_input(edge, edge.to.index < 2 ? 0 : 2);
    expect_views(container, edge);
    projections[edge.to.index / 2] = rows.to.node;
  }
  if (projections[0] == nullptr || projections[1] == nullptr) {
    bad_checkpoint("{} must reach the gate's key and its value, each through one MatMul",
                   gather.where());
  }
  return projections;
}

}  // namespace

const OnnxNode& match_hash(const Container& container) {
  edge_of_ids(container);
  return *container.graph->hashes()[0];
}

const OnnxNode& match_gather(const Container& container) {
  const OnnxNode& gather = edge_of_ids(container).node();
  edges_of_rows(container, gather);
  return gather;
}

OnnxMixer match_mixer(const Container& container) {
  if (!container.graph->has_gate()) {
    bad_checkpoint(
        "{}: this has only the layer's table, and no .onnx file beside it has the EngramGate node",
        container.path);
  }
  const OnnxNode& gate = only_node(container, container.graph->gates(), "EngramGate");
  const auto [key, value] = match_projections(container);

  const Edge normed =
      only_edge(container, {&gate, 1}, {"CausalConvWithState", "VarlenCausalConvWithState"});
  expect_input(normed, 0);
  const OnnxNode& conv = normed.node();
  const bool dense = !conv.op.starts_with("Varlen");
  const int transposes = dense && conv.attributes["channels_last"].integer_or(0, 0, 1) == 0 ? 1 : 0;
  expect_views(container, normed, {.mask = true, .keeps_tokens = dense, .transposes = transposes});

  const Edge gated = only_edge(container, {&gate, 0}, {"Add"});
  expect_views(container, gated, {.mask = true});
  if (gated.masks() != normed.masks()) refuse(gate, "and its two outputs must have the same mask");
  const Edge convolved = only_edge(container, {&conv, 0}, {"Add"});
  expect_views(container, convolved, {.keeps_tokens = transposes > 0, .transposes = transposes});
  expect_one_hidden_state(container, gate, match_sum(container, gated, convolved), dense);
  return {*key, *value, gate, conv};
}

}  // namespace engram
