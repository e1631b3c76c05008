#include "inspector.hpp"

#include <algorithm>

#include "defaults.hpp"

namespace engram::ort {
namespace {

std::string unknown_array(const std::string& kind, const std::vector<const ValueInfo*>& arrays,
                          size_t known) {
  for (size_t i = known; i < arrays.size(); ++i) {
    if (arrays[i] == nullptr) continue;  // left out
    return "it has '" + std::string(get<Text>(GetValueInfoName, arrays[i])) + "' as " + kind + " " +
           std::to_string(i + 1) + ", and FlashEngram knows only " + std::to_string(known);
  }
  return {};
}

bool is_default(const AttributeValues& defaults, const std::string& name,
                const AttributeValue& value) {
  const auto found = defaults.find(name);
  return found != defaults.end() && found->second.type == value.type && value.bytes.has_value() &&
         found->second.bytes == value.bytes;
}

const char* text_of(AttributeType type) {
  if (type == kIntAttribute) return "an integer";
  return type == kFloatAttribute ? "a float" : "a string";
}

}  // namespace

Inspector::Inspector(const char* provider_name) : provider_name_(provider_name) {
  name = [](const Ep* self) { return static_cast<const Inspector*>(self)->provider_name_; };
  claim_nodes = [](Ep* self, const Graph* graph, GraphSupport* support) {
    return guarded([&] {
      if (!note_defaults(graph)) static_cast<Inspector*>(self)->inspect(graph, support);
    });
  };
}

std::string Inspector::unknown_part(const Node* node, const Operator& op) const {
  const AttributeValues attributes = attributes_of(node);
  for (const auto& [key, value] : attributes) {
    const auto known = std::ranges::find(op.attributes, key, &Attribute::name);
    if (known == op.attributes.end()) {
      if (is_default(schema_defaults(op, provider_name_), key, value)) continue;
      return "it sets the attribute " + key + ", which FlashEngram lacks";
    }
    if (value.type != known->type) {
      return "its attribute " + key + " is not " + text_of(known->type);
    }
    if (known->is_flag && static_cast<uint64_t>(integer_in(attributes, key, -1)) > 1) {
      return "its attribute " + key + " is not 0 or 1";
    }
  }
  std::string input = unknown_array("input", inputs_of(node), op.inputs.size());
  if (!input.empty()) return input;
  return unknown_array("output", get_all<ValueInfo>(Node_GetNumOutputs, Node_GetOutputs, node),
                       op.outputs.size());
}

}  // namespace engram::ort
