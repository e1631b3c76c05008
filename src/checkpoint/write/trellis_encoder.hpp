// All of writing rows in EXL3's trellis code but the search: the heads' biases, each row's scale,
// and the packing.
#pragma once

#include "checkpoint/write/survey.hpp"
#include "formats/trellis_search.hpp"

namespace engram {

/// Sets the tensor's scale and the constants of a table of that code.
void fit_trellis(StoredMatrix& table, const Survey& survey, std::span<const int64_t> offsets);

/// One worker's rows on their way through the search.
class TrellisBatch {
 public:
  void clear() { targets_.clear(); }
  void add(const RowFormat& format, const float* values, int64_t id);
  void search(const RowFormat& format, trellis::Search& search, int worker);

  /// Writes the row that was added as the `index`-th. `values` are its own again.
  void encode(const RowFormat& format, int64_t index, const float* values, const WritableRow& row);

 private:
  void remove_bias(const RowFormat& format, const float* values, int64_t id);

  std::vector<float> rest_;  // of one row, without its bias and the tensor's scale
  std::vector<float> targets_;
  std::vector<uint8_t> codes_;
};

}  // namespace engram
