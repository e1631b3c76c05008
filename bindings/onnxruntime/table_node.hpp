// A gather that reads its rows through an engram_table. To ONNX Runtime it is a compiled node whose
// only input is the indices, so it never loads the table itself.
#pragma once

#include "abi.hpp"
#include "engram/table.hpp"

namespace engram::ort {

class TableNode : public NodeComputeInfo {
 public:
  /// `graph` has one node, to which obstacle_to_opening() finds none.
  TableNode(const Graph* graph, const char* placement, int32_t threads);

 private:
  /// Several runs of a session may call it at once.
  void gather(KernelContext* context) const;

  /// As the table takes it.
  int64_t row_at(int64_t entry, int64_t index) const;

  bool is_plain_gather_;
  api::Table table_;
  engram_table_info info_;
};

}  // namespace engram::ort
