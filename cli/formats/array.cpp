#include "formats/array.hpp"

#include <algorithm>

#include "formats/refuse.hpp"

namespace engram::cli {
namespace {

template <class T>
Array widen(const Array& array) {
  Array wide = Array::zeros(ENGRAM_INT64, array.shape);
  std::ranges::transform(array.as<T>(), wide.as<int64_t>().begin(), [](T value) {
    if (!std::in_range<int64_t>(value)) refuse("{} is too large for a token id", value);
    return static_cast<int64_t>(value);
  });
  return wide;
}

}  // namespace

Array Array::zeros(engram_dtype dtype, Shape shape) {
  std::string bytes(byte_count(dtype, shape), '\0');
  return {dtype, std::move(shape), std::move(bytes)};
}

Array Array::of(std::span<const int64_t> values, Shape shape) {
  Array array = zeros(ENGRAM_INT64, std::move(shape));
  std::ranges::copy(values, array.as<int64_t>().begin());
  return array;
}

int64_t Array::size() const { return std::ssize(bytes) / element_bytes(dtype); }

int64_t element_bytes(engram_dtype dtype) {
  switch (dtype) {
    case ENGRAM_FLOAT64:
    case ENGRAM_INT64:
    case ENGRAM_UINT64: return 8;
    case ENGRAM_FLOAT32:
    case ENGRAM_INT32:
    case ENGRAM_UINT32: return 4;
    case ENGRAM_FLOAT16:
    case ENGRAM_BFLOAT16:
    case ENGRAM_INT16:
    case ENGRAM_UINT16: return 2;
    default: return 1;
  }
}

bool is_float(engram_dtype dtype) {
  return dtype == ENGRAM_FLOAT16 || dtype == ENGRAM_BFLOAT16 || dtype == ENGRAM_FLOAT32 ||
         dtype == ENGRAM_FLOAT64;
}

int64_t byte_count(engram_dtype dtype, const Shape& shape) {
  int64_t bytes = element_bytes(dtype);
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes)) {
      refuse("the shape {} is too large", shape_text(shape));
    }
  }
  return bytes;
}

Shape with_axes(Shape shape, const Shape& more) {
  shape.insert(shape.end(), more.begin(), more.end());
  return shape;
}

std::string shape_text(const Shape& shape) {
  std::string text;
  for (const int64_t size : shape) text += fmt::format("{}{}", text.empty() ? "" : ", ", size);
  return fmt::format("({}{})", text, shape.size() == 1 ? "," : "");
}

Array to_int64(Array array) {
  switch (array.dtype) {
    case ENGRAM_INT8: return widen<int8_t>(array);
    case ENGRAM_UINT8: return widen<uint8_t>(array);
    case ENGRAM_INT16: return widen<int16_t>(array);
    case ENGRAM_UINT16: return widen<uint16_t>(array);
    case ENGRAM_INT32: return widen<int32_t>(array);
    case ENGRAM_UINT32: return widen<uint32_t>(array);
    case ENGRAM_UINT64: return widen<uint64_t>(array);
    case ENGRAM_INT64: return array;
    default: refuse("the array holds floating-point numbers, but token ids are integers");
  }
}

}  // namespace engram::cli
