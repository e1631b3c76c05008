#pragma once

#include <deque>
#include <optional>

#include "checkpoint/containers/container.hpp"

namespace engram {

struct OnnxNode {
  std::shared_ptr<const File> file;
  std::string op;
  std::string domain;
  std::string name;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  Json attributes;  // one that is no number, string or short list of integers is just true

  /// Whether the operator is one of ONNX's own.
  bool is_standard() const { return domain.empty() || domain == "ai.onnx"; }

  /// Empty for an input that is left out.
  const std::string& input(size_t index) const;

  /// The file, the operator and the node's name, to begin a message with.
  std::string where() const;
};

/// One input, or one output, of a node.
struct OnnxPort {
  const OnnxNode* node = nullptr;
  size_t index = 0;

  bool operator==(const OnnxPort&) const = default;
};

/// The nodes of one file, or of the two that an export divides a model into. A name means the value
/// of its own file, and only without one that of the other.
class OnnxGraph {
 public:
  void add(OnnxNode node);

  /// The output that feeds an input. Its node is null for an initializer or an input of the graph.
  OnnxPort producer(OnnxPort input) const;
  std::vector<OnnxPort> consumers(OnnxPort output) const;

  /// The n-gram hashes whose ids are used. A paged decoder has another, only for its state.
  std::vector<const OnnxNode*> hashes() const;
  std::vector<const OnnxNode*> gates() const;
  bool has_table() const { return !hashes().empty(); }
  bool has_gate() const { return !gates().empty(); }

  /// The first Gather of rows, or GatherBlockQuantized, that reads an initializer; or null.
  const OnnxNode* gather_of(const std::string& name) const;

 private:
  std::deque<OnnxNode> nodes_;                              // a deque keeps their addresses
  std::map<std::string, std::vector<OnnxPort>> producers_;  // at most one of each file
  std::map<std::string, std::vector<OnnxPort>> readers_;
};

/// Adds a file's nodes to container.graph, and its initializers and Constants to the tensors.
void read_onnx(const std::shared_ptr<const File>& file, Container& container);

/// What the container calls a tensor whose name another file has used already.
std::string name_within(const File& file, const std::string& name);

/// The initializer or the Constant that feeds an input. Throws if anything else does.
StoredTensor constant_input(const Container& container, const OnnxNode& node, size_t index);

/// Throws unless the node's domain, inputs and attributes are all ones that we account for.
void expect_known(const Container& container, const OnnxNode& node);

/// Throws unless an integer attribute, which defaults to `fallback`, is `value`.
void expect_attribute(const OnnxNode& node, const char* name, int64_t fallback, int64_t value);

/// The matrix that a Gather or a GatherBlockQuantized reads.
StoredMatrix read_onnx_table(const Container& container, const OnnxNode& gather);

/// A matrix as its graph reads it. It may be named without its .weight. Nothing if there is no
/// graph, or if a Gather only moves codes: then the names of the tensors have to say.
std::optional<StoredMatrix> read_onnx_matrix(const Container& container, const std::string& name);

/// The weights of a MatMul or a MatMulNBits, one row for each output.
StoredMatrix read_onnx_projection(const Container& container, const OnnxNode& node, int64_t outputs,
                                  int64_t inputs);

}  // namespace engram
