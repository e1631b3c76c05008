// Which of a graph's initializers are tables: large arrays of which a run reads only a few rows.
// ONNX Runtime would copy one to the GPU, or map it writable, which fails beyond the host's memory.
#pragma once

#include <string>

#include "abi.hpp"

namespace engram::ort {

/// What the option `table` asks for.
struct TablePolicy {
  /// Throws unless it is "auto", "device", "host" or "disk".
  explicit TablePolicy(const std::string& option);

  int64_t least_bytes;    // a smaller initializer is ONNX Runtime's to place
  const char* placement;  // of the others, as engram_table_options names it
};

/// A Gather or a GatherBlockQuantized of the main graph, whose data is an initializer that large
/// and is read by no other kind of node.
bool reads_table(const Graph* graph, const Node* node, const TablePolicy& policy);

/// Why an engram_table cannot stand in for such a node. Empty if it can.
std::string obstacle_to_opening(const Graph* graph, const Node* node);

}  // namespace engram::ort
