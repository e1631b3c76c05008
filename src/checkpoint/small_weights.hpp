// A layer's vectors, checked by their shape: a transposed array has the right count of elements.
#pragma once

#include "checkpoint/stored_tensor.hpp"

namespace engram {

/// `rows` vectors of `width`, as a matrix or end to end.
std::vector<float> read_float_rows(const StoredTensor& tensor, int64_t rows, int64_t width);
std::vector<int64_t> read_integer_rows(const StoredTensor& tensor, int64_t rows, int64_t width);

/// A weight for each element of each stream.
inline std::vector<float> read_norm(const StoredTensor& tensor, const LayerShape& shape) {
  return read_float_rows(tensor, shape.streams, shape.width);
}

/// A number for each head: those of the 2-grams first.
inline std::vector<int64_t> read_head_values(const StoredTensor& tensor, const LayerShape& shape) {
  return read_integer_rows(tensor, shape.order - 1, shape.heads_per_order);
}

inline std::vector<int64_t> read_multipliers(const StoredTensor& tensor, const LayerShape& shape) {
  return read_integer_rows(tensor, 1, shape.order);
}

}  // namespace engram
