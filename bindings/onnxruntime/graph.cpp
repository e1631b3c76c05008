#include "graph.hpp"

#include <algorithm>

namespace engram::ort {
namespace {

std::optional<std::string> bytes_of(const OpAttr* attribute, AttributeType type) {
  size_t size = 0;
  succeeded(ReadOpAttr(attribute, type, nullptr, 0, &size));  // fails, and gives the size
  std::string bytes(size, '\0');
  if (!succeeded(ReadOpAttr(attribute, type, bytes.data(), bytes.size(), &size))) return {};
  return bytes;
}

}  // namespace

AttributeValues attributes_of(const Node* node) {
  AttributeValues values;
  for (const OpAttr* attribute : get_all<OpAttr>(Node_GetNumAttributes, Node_GetAttributes, node)) {
    AttributeType type = 0;  // stays so for a type that the C interface has no number for
    succeeded(OpAttr_GetType(attribute, &type));
    values[get<Text>(OpAttr_GetName, attribute)] = {type, bytes_of(attribute, type)};
  }
  return values;
}

int64_t integer_in(const AttributeValues& attributes, std::string_view name, int64_t fallback) {
  const auto found = attributes.find(name);
  if (found == attributes.end() || found->second.type != kIntAttribute) return fallback;
  int64_t number = fallback;
  found->second.bytes.value_or("").copy(reinterpret_cast<char*>(&number), sizeof number);
  return number;
}

ArrayType type_of(const ValueInfo* array) {
  const auto* tensor = get<const TensorInfo*>(CastTypeInfoToTensorInfo,
                                              get<const TypeInfo*>(GetValueInfoTypeInfo, array));
  std::vector<int64_t> shape(get<size_t>(GetDimensionsCount, tensor));
  check(GetDimensions(tensor, shape.data(), shape.size()));
  return {get<ElementType>(GetTensorElementType, tensor), shape};
}

std::vector<const Node*> nodes_of(const Graph* graph) {
  return get_all<Node>(Graph_GetNumNodes, Graph_GetNodes, graph);
}

std::vector<const ValueInfo*> inputs_of(const Node* node) {
  return get_all<ValueInfo>(Node_GetNumInputs, Node_GetInputs, node);
}

bool is_node_of(const Node* node, std::string_view domain, std::string_view name) {
  return get<Text>(Node_GetOperatorType, node) == name && get<Text>(Node_GetDomain, node) == domain;
}

const Operator* operator_of(const Node* node) {
  const auto found = std::ranges::find_if(
      operators(), [&](const Operator& op) { return is_node_of(node, op.domain, op.name); });
  return found == operators().end() ? nullptr : &*found;
}

int64_t opset_of(const Graph* graph) {
  const auto count = get<size_t>(Graph_GetNumOperatorSets, graph);
  std::vector<Text> domains(count);
  std::vector<int64_t> versions(count);
  check(Graph_GetOperatorSets(graph, domains.data(), versions.data(), count));
  const auto found = std::ranges::find(domains, std::string_view(kDomain));
  return found == domains.end() ? kOpset : versions[found - domains.begin()];
}

}  // namespace engram::ort
