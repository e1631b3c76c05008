// The nodes of a graph as a provider sees them, before any has a kernel. Only here does ONNX
// Runtime list a node's attributes: a kernel can ask for one by name, and no more.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "kernel.hpp"

namespace engram::ort {

struct AttributeValue {
  AttributeType type;
  std::optional<std::string> bytes;  // none for a tensor or a graph
};

using AttributeValues = std::map<std::string, AttributeValue, std::less<>>;

/// The model's, and the defaults that ONNX Runtime has added from its schema. They look alike.
AttributeValues attributes_of(const Node* node);

/// Null if it is not one of the six.
const Operator* operator_of(const Node* node);

/// The version of kDomain that the model imports.
int64_t opset_of(const Graph* graph);

}  // namespace engram::ort
