#include "checkpoint/small_weights.hpp"

#include <algorithm>

namespace engram {
namespace {

void expect_rows(const StoredTensor& tensor, int64_t rows, int64_t width) {
  const bool flat = std::ranges::count_if(tensor.shape, [](int64_t size) { return size != 1; }) < 2;
  expect_shape(tensor, flat || rows == 1 ? Shape{rows * width} : Shape{rows, width});
}

}  // namespace

std::vector<float> read_float_rows(const StoredTensor& tensor, int64_t rows, int64_t width) {
  expect_rows(tensor, rows, width);
  return read_floats(tensor, rows * width);
}

std::vector<int64_t> read_integer_rows(const StoredTensor& tensor, int64_t rows, int64_t width) {
  expect_rows(tensor, rows, width);
  return read_integers(tensor, rows * width);
}

}  // namespace engram
