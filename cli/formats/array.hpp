#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "engram/base.h"

namespace engram::cli {

using Shape = std::vector<int64_t>;

/// A row-major array on the host.
struct Array {
  engram_dtype dtype = ENGRAM_DTYPE_NONE;
  Shape shape;
  std::string bytes;  // a string, so that a file's contents become an array without a copy

  static Array zeros(engram_dtype dtype, Shape shape);
  static Array of(std::span<const int64_t> values, Shape shape);

  int64_t size() const;

  template <class T>
  std::span<const T> as() const {
    return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
  template <class T>
  std::span<T> as() {
    return {reinterpret_cast<T*>(bytes.data()), bytes.size() / sizeof(T)};
  }
};

int64_t element_bytes(engram_dtype dtype);
bool is_float(engram_dtype dtype);

/// Throws for sizes whose product overflows.
int64_t byte_count(engram_dtype dtype, const Shape& shape);

Shape with_axes(Shape shape, const Shape& more);

/// As Python writes a tuple.
std::string shape_text(const Shape& shape);

/// From any integer type.
Array to_int64(Array array);

}  // namespace engram::cli
