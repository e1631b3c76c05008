#include "tables.hpp"

#include <algorithm>
#include <filesystem>

#include "engram/tensor.hpp"
#include "graph.hpp"

namespace engram::ort {
namespace {

/// A table on disk has a cache of this size, so a smaller one would save nothing.
constexpr int64_t kLeastBytes = int64_t{256} << 20;

/// Above the word embeddings of real models, and below their Engram tables.
constexpr int64_t kLeastBytesUnasked = int64_t{8} << 30;

bool is_float(ElementType type) {
  return type == kFloat32 || type == kFloat16 || type == kBfloat16;
}

double bytes_of(const ArrayType& array) {
  double bytes = 1;  // which is too few for wider integers, but no table has those
  if (is_float(array.type)) bytes = array.type == kFloat32 ? 4 : 2;
  if (array.type == kUint4 || array.type == kInt4 || array.type == kFloat4E2M1) bytes = 0.5;
  for (const int64_t size : array.shape) bytes *= static_cast<double>(size);
  return bytes;
}

bool is_constant(const ValueInfo* array) {
  return get<bool>(ValueInfo_IsConstantInitializer, array);
}

bool is_gather(const Node* node) {
  return is_node_of(node, "", "Gather") || is_node_of(node, kDomain, "GatherBlockQuantized");
}

bool is_only_gathered(const ValueInfo* array) {
  const auto count = get<size_t>(ValueInfo_GetValueNumConsumers, array);
  std::vector<const Node*> readers(count);
  std::vector<int64_t> positions(count);
  check(ValueInfo_GetValueConsumers(array, readers.data(), positions.data(), count));
  return std::ranges::all_of(readers, is_gather) && !get<bool>(ValueInfo_IsGraphOutput, array) &&
         std::ranges::all_of(positions, [](int64_t position) { return position == 0; });
}

bool is_in_a_file(const Graph* graph, const ValueInfo* array) {
  const auto place = own(get<ExternalInitializerInfo*>(ValueInfo_GetExternalInitializerInfo, array),
                         ReleaseExternalInitializerInfo);
  const std::filesystem::path model = get<Text>(Graph_GetModelPath, graph);
  return place != nullptr && model.extension() == ".onnx" &&
         std::filesystem::is_regular_file(model);
}

/// Floating-point codes in whole bytes, with constant scales for each row, or for FP8 one in all.
/// Scales that are not in a file may be the program's own. Of those, TableNode checks only one.
bool has_scaled_rows(const Graph* graph, const Node* node, const ArrayType& data) {
  const std::vector<const ValueInfo*> inputs = inputs_of(node);
  const AttributeValues attributes = attributes_of(node);
  const std::vector<int64_t> scales = type_of(inputs[2]).shape;
  const bool is_fp8 = data.type == kFloat8E4M3;
  const bool has_zero_points = inputs.size() > 3 && inputs[3] != nullptr;
  return (is_fp8 || (data.type == kFloat4E2M1 && data.shape[1] % 2 == 0)) && !has_zero_points &&
         integer_in(attributes, "gather_axis", 0) == 0 &&
         std::abs(integer_in(attributes, "quantize_axis", 1)) == 1 && is_constant(inputs[2]) &&
         scales.size() == 2 &&
         ((scales[0] == data.shape[0] && is_in_a_file(graph, inputs[2])) ||
          (is_fp8 && scales[0] == 1 && scales[1] == 1));
}

}  // namespace

TablePolicy::TablePolicy(const std::string& option)
    : least_bytes(kLeastBytes), placement(option == "host" ? "host" : "disk") {
  if (option == "auto") {
    least_bytes = kLeastBytesUnasked;
  } else if (option == "device") {
    least_bytes = INT64_MAX;
  } else if (option != "host" && option != "disk") {
    throw Error(ENGRAM_ERROR_VALUE,
                "table: \"" + option + R"(" is not one of "auto", "device", "host" and "disk")");
  }
}

bool reads_table(const Graph* graph, const Node* node, const TablePolicy& policy) {
  if (!is_gather(node) || get<const Node*>(Graph_GetParentNode, graph) != nullptr) return false;
  const ValueInfo* data = inputs_of(node)[0];
  return is_constant(data) && bytes_of(type_of(data)) >= static_cast<double>(policy.least_bytes) &&
         is_only_gathered(data);
}

std::string obstacle_to_opening(const Graph* graph, const Node* node) {
  const std::vector<const ValueInfo*> inputs = inputs_of(node);
  const ArrayType data = type_of(inputs[0]);
  if (!is_in_a_file(graph, inputs[0])) return "it is not external data of a .onnx file";
  if (get<size_t>(ValueInfo_GetValueNumConsumers, inputs[0]) > 1) return "several nodes read it";
  if (is_constant(inputs[1])) return "its indices are constant";
  if (data.shape.size() != 2) return "it is not a matrix";
  if (!is_node_of(node, "", "Gather")) {
    return has_scaled_rows(graph, node, data) ? "" : "its format is not one of a table";
  }
  if (!is_float(data.type)) return "it is not float32, float16 or bfloat16";
  return integer_in(attributes_of(node), "axis", 0) == 0 ? "" : "its axis is not 0";
}

}  // namespace engram::ort
