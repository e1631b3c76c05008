#pragma once

#include "checkpoint/containers/container.hpp"

namespace engram {

struct OnnxNode {
  std::string op;
  std::vector<std::string> inputs;
  Json attributes;  // those that are one number or one string

  /// Empty for an input that is left out.
  const std::string& input(size_t index) const;
};

/// The nodes of one file, or of the files that an export divides a model into.
struct OnnxGraph {
  std::vector<OnnxNode> nodes;
  std::map<std::string, size_t> producers;  // from a value's name to its node

  /// The node that computes a value, behind those that only reshape, cast or mask it. May be null.
  const OnnxNode* source_of(const std::string& value) const;

  /// Whether a node gathers the rows that an n-gram hash names.
  bool reads_table(const OnnxNode& node) const;
  bool has_table() const;
  bool has_gate() const;

  /// The GatherBlockQuantized that reads an initializer, named with or without .weight; or null.
  const OnnxNode* gather_of(const std::string& name) const;
};

/// Adds a file's nodes to container.graph, and those initializers whose names are new.
void read_onnx(const std::shared_ptr<const File>& file, Container& container);

/// The matrix that a Gather or a GatherBlockQuantized reads.
StoredMatrix read_onnx_table(const Container& container, const OnnxNode& gather);

/// The weights of the MatMul or MatMulNBits that computes `value`, one row for each output.
StoredMatrix read_onnx_projection(const Container& container, const std::string& value,
                                  int64_t outputs, int64_t inputs);

}  // namespace engram
