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

const Operator* operator_of(const Node* node) {
  if (std::string_view(get<Text>(Node_GetDomain, node)) != kDomain) return nullptr;
  const std::string_view name = get<Text>(Node_GetOperatorType, node);
  const auto found = std::ranges::find(operators(), name, &Operator::name);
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
