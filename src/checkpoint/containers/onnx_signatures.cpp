// The inputs and attributes that a node inside the layer may have. A later ONNX Runtime adds
// others, which may change the result, so those are refused.
#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/containers/onnx.hpp"

namespace engram {
namespace {

constexpr std::string_view kContrib = "com.microsoft";

struct Signature {
  std::string_view op;
  std::string_view domain;
  // A letter for each input. x: matched or read elsewhere. c: the caller's, like the ids and the
  // state, or absent. *: does not reach the layer's output. -: must be absent.
  std::string_view inputs;
  std::string_view attributes;  // each with a space on both sides
};

constexpr std::string_view kHashAttributes =
    " max_ngram_size n_head_per_ngram pad_id reset_on_eos state_update_capacity ";

constexpr Signature kSignatures[] = {
    {"NGramHashMapping", kContrib, "cxxcxxc", kHashAttributes},
    {"VarlenNGramHashMapping", kContrib, "cxxccxxcc*", kHashAttributes},
    {"Gather", "", "xx", " axis "},
    {"GatherBlockQuantized", kContrib, "xxx", " gather_axis quantize_axis block_size bits "},
    {"MatMul", "", "xx"},
    {"MatMulNBits", kContrib, "xxxx", " K N bits block_size accuracy_level weight_prepacked "},
    {"EngramGate", kContrib, "xxxxxx", " epsilon "},
    {"CausalConvWithState", "", "xx-c", " activation "},
    {"CausalConvWithState", kContrib, "xx-c",
     " activation dilation ndim channels_last state_channels_last state_window "
     "state_update_capacity "},
    {"VarlenCausalConvWithState", kContrib, "xxc-c*",
     " activation dilation state_update_capacity "},
    {"Add", "", "xx"},
    {"Identity", "", "x"},
    {"Cast", "", "x", " to saturate round_mode "},
    {"Reshape", "", "xx", " allowzero "},
    {"Squeeze", "", "xx", " axes "},
    {"Unsqueeze", "", "xx", " axes "},
    {"Flatten", "", "x", " axis "},
    {"Transpose", "", "x", " perm "},
    {"Where", "", "xxx"}};

/// The graph's input, at most renamed or cast to a type that keeps its values.
void expect_callers(const Container& container, OnnxPort input) {
  constexpr int kLongestChain = 16;  // also ends a cycle
  const OnnxPort first = input;
  for (int step = 0; const OnnxNode* node = container.graph->producer(input).node; ++step) {
    // float32, int32 and int64
    const int64_t type = node->op == "Cast" ? node->attributes["to"].integer() : 0;
    const bool keeps = node->op == "Identity" || type == 1 || type == 6 || type == 7;
    if (!keeps || !node->is_standard() || step == kLongestChain) {
      bad_checkpoint("{} feeds input {} of {:.40}, which must be an input of the graph",
                     node->where(), first.index, first.node->op);
    }
    input = {node, 0};
  }
  if (const std::string& name = input.node->input(input.index); container.has(name)) {
    bad_checkpoint("{} has the stored tensor {:.200} as its input {}, which must be the graph's",
                   first.node->where(), name, first.index);
  }
}

}  // namespace

void expect_known(const Container& container, const OnnxNode& node) {
  const std::string domain = node.is_standard() ? "" : node.domain;
  const auto* known = std::ranges::find_if(
      kSignatures, [&](const Signature& s) { return s.op == node.op && s.domain == domain; });
  if (known == std::end(kSignatures)) {
    bad_checkpoint("{} of the domain '{:.60}' is not an operator that FlashEngram knows",
                   node.where(), node.domain);
  }
  node.attributes.for_each([&](const std::string& name, const Json& /*value*/) {
    if (known->attributes.find(' ' + name + ' ') != std::string_view::npos) return;
    bad_checkpoint("{} has the attribute {:.60}, which FlashEngram cannot apply", node.where(),
                   name);
  });
  for (size_t i = 0; i < node.inputs.size(); ++i) {
    if (node.inputs[i].empty()) continue;
    const char role = i < known->inputs.size() ? known->inputs[i] : '-';
    if (role == 'c') expect_callers(container, {&node, i});
    if (role == '-') {
      bad_checkpoint("{} has {:.200} as its input {}, which FlashEngram cannot apply", node.where(),
                     node.inputs[i], i);
    }
  }
}

void expect_attribute(const OnnxNode& node, const char* name, int64_t fallback, int64_t value) {
  const int64_t found = node.attributes[name].integer_or(fallback, INT64_MIN, INT64_MAX);
  if (found == value) return;
  bad_checkpoint("{} has {} = {}, but this layer needs {}", node.where(), name, found, value);
}

}  // namespace engram
