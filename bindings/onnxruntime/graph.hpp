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

/// Also if the attribute is of another type.
int64_t integer_in(const AttributeValues& attributes, std::string_view name, int64_t fallback);

struct ArrayType {
  ElementType type;
  std::vector<int64_t> shape;
};

/// Of an initializer.
ArrayType type_of(const ValueInfo* array);

std::vector<const Node*> nodes_of(const Graph* graph);

/// One that is left out is null.
std::vector<const ValueInfo*> inputs_of(const Node* node);

/// ONNX's own domain is the empty one.
bool is_node_of(const Node* node, std::string_view domain, std::string_view name);

/// Null if it is not one of operators().
const Operator* operator_of(const Node* node);

/// The version of kDomain that the model imports.
int64_t opset_of(const Graph* graph);

}  // namespace engram::ort
