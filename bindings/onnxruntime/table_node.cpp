#include "table_node.hpp"

#include <cstring>

#include "graph.hpp"
#include "node.hpp"

namespace engram::ort {
namespace {

const Node* only_node(const Graph* graph) { return nodes_of(graph).at(0); }

/// A program may have replaced the file's one scale. A row of ones shows that of the table.
void expect_same_scale(const api::Table& table, const Tensor& scale) {
  constexpr uint8_t kOneInE4M3 = 0x38;
  const engram_table_info info = table.info();
  const auto dtype = static_cast<engram_dtype>(info.dtype);
  const std::vector<uint8_t> ones(info.row_bytes, kOneInE4M3);
  std::vector<float> row(info.width);  // room for any type
  table.dequantize(Tensor(ones.data(), ENGRAM_UINT8, std::vector<int64_t>{info.row_bytes}), {},
                   Tensor(row.data(), dtype, std::vector<int64_t>{info.width}));
  if (std::memcmp(row.data(), scale.get()->data, dtype == ENGRAM_FLOAT32 ? 4 : 2) == 0) return;
  throw Error(ENGRAM_ERROR_CHECKPOINT, "the file has another scale for it than the session");
}

api::Table open_table(const Graph* graph, const char* placement, int32_t threads) {
  const std::vector<const ValueInfo*> inputs = inputs_of(only_node(graph));
  const ValueInfo* of_output_type = inputs.size() > 2 ? inputs[2] : inputs[0];  // any scales
  const char* name = get<Text>(GetValueInfoName, inputs[0]);
  try {
    auto table = api::Table::load(
        engram_source{.path = get<Text>(Graph_GetModelPath, graph), .tensor = name},
        {.placement = placement,
         .dtype = dtype_of(type_of(of_output_type).type),
         .threads = threads});
    const engram_table_info info = table.info();
    if (type_of(inputs[0]).shape != std::vector<int64_t>{info.rows, info.width}) {
      throw Error(ENGRAM_ERROR_CHECKPOINT, "the file has another shape for it than the session");
    }
    if (inputs.size() > 2 && type_of(inputs[2]).shape == std::vector<int64_t>{1, 1}) {
      expect_same_scale(table, initializer(inputs[2]));
    }
    return table;
  } catch (const Error& error) {
    throw Error(error.status(), std::string("the table '") + name + "' cannot be opened: " +
                                    error.what() + "; table=device leaves it to ONNX Runtime");
  }
}

}  // namespace

TableNode::TableNode(const Graph* graph, const char* placement, int32_t threads)
    : is_plain_gather_(is_node_of(only_node(graph), "", "Gather")),
      table_(open_table(graph, placement, threads)),
      info_(table_.info()) {
  create_state = [](NodeComputeInfo*, void*, void** state) -> Status* {
    *state = nullptr;
    return nullptr;
  };
  compute = [](NodeComputeInfo* self, void*, KernelContext* context) {
    return guarded([&] { static_cast<const TableNode*>(self)->gather(context); });
  };
  release_state = [](NodeComputeInfo*, void*) {};
}

int64_t TableNode::row_at(int64_t entry, int64_t index) const {
  const int64_t rows = info_.rows;
  if (index >= -rows && index < rows) return index < 0 ? index + rows : index;
  if (!is_plain_gather_) return -1;  // zeros
  throw Error(ENGRAM_ERROR_VALUE, "indices: entry " + std::to_string(entry) + " is " +
                                      std::to_string(index) + ", but must be from " +
                                      std::to_string(-rows) + " to " + std::to_string(rows - 1));
}

void TableNode::gather(KernelContext* context) const {
  const Tensor given = input(context, 0);
  const engram_tensor& indices = *given.get();
  std::vector<int64_t> shape(indices.shape, indices.shape + indices.rank);
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  std::vector<int64_t> rows(count);
  for (int64_t i = 0; i < count; ++i) {
    rows[i] =
        row_at(i, indices.dtype == ENGRAM_INT64 ? static_cast<const int64_t*>(indices.data)[i]
                                                : static_cast<const int32_t*>(indices.data)[i]);
  }
  const Tensor row_ids(rows.data(), ENGRAM_INT64, shape);
  shape.push_back(info_.width);
  table_.lookup(row_ids, output(context, 0, shape));
}

}  // namespace engram::ort
