#include "base/tensor.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "base/error.hpp"

namespace engram {
namespace {

// In the order of engram_dtype, and spelled as NumPy and ml_dtypes do.
constexpr std::array kDTypeNames = {"none",           "float32",
                                    "float16",        "bfloat16",
                                    "float64",        "bool",
                                    "int8",           "uint8",
                                    "int16",          "uint16",
                                    "int32",          "uint32",
                                    "int64",          "uint64",
                                    "float8_e4m3fn",  "float8_e4m3fnuz",
                                    "float8_e5m2",    "float8_e5m2fnuz",
                                    "float8_e8m0fnu", "int4",
                                    "uint4",          "float4e2m1"};

void copy_axis(uint8_t* to, const uint8_t* from, const Tensor& target, const Tensor& source,
               int axis) {
  const int64_t size = bytes_of(source.dtype);
  const int64_t count = source.shape[axis];
  const int64_t to_step = target.strides[axis] * size;
  const int64_t from_step = source.strides[axis] * size;
  if (axis + 1 < source.rank()) {
    for (int64_t i = 0; i < count; ++i) {
      copy_axis(to + i * to_step, from + i * from_step, target, source, axis + 1);
    }
  } else if (to_step == size && from_step == size) {
    memcpy(to, from, count * size);
  } else {
    for (int64_t i = 0; i < count; ++i) memcpy(to + i * to_step, from + i * from_step, size);
  }
}

}  // namespace

const char* name_of(DType dtype) {
  const auto number = static_cast<size_t>(dtype);
  return kDTypeNames[number < kDTypeNames.size() ? number : 0];
}

DType dtype_named(std::string_view name) {
  const auto* found = std::find(kDTypeNames.begin() + 1, kDTypeNames.end(), name);
  if (found == kDTypeNames.end()) {
    bad_value("dtype: '{}' is unknown; the floating-point types are float32, bfloat16 and float16",
              name);
  }
  return static_cast<DType>(found - kDTypeNames.begin());
}

std::string Place::text() const {
  if (is_host()) return "the host";
  if (memory == ENGRAM_MEMORY_CUDA) return fmt::format("cuda:{}", index);
  return index == 0 ? "webgpu" : fmt::format("webgpu:{}", index);
}

Shape::Shape(std::span<const int64_t> sizes) : rank_(static_cast<int>(sizes.size())) {
  if (sizes.size() > kMaxRank) bad_value("{} axes are more than the limit of {}", rank_, +kMaxRank);
  std::copy(sizes.begin(), sizes.end(), sizes_.begin());
}

Shape Shape::plus(const Shape& more) const {
  std::array<int64_t, size_t{2} * kMaxRank> all{};
  std::copy(more.begin(), more.end(), std::copy(begin(), end(), all.begin()));
  return Shape(std::span(all).first(rank_ + more.rank_));
}

int64_t Shape::elements() const {
  return std::accumulate(begin(), end(), int64_t{1}, std::multiplies());
}

Shape Shape::row_major_strides() const {
  Shape strides = *this;
  int64_t step = 1;
  for (int axis = rank_ - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= sizes_[axis];
  }
  return strides;
}

std::string Shape::text() const { return fmt::format("({})", fmt::join(begin(), end(), ", ")); }

bool Tensor::is_contiguous() const {
  int64_t step = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != step) return elements() == 0;
    step *= shape[axis];
  }
  return true;
}

void copy_on_host(const Tensor& to, const Tensor& from) {
  if (from.elements() == 0) return;
  if (to.is_contiguous() && from.is_contiguous()) {
    memmove(to.data.as<void>(), from.data.as<void>(), from.bytes());
  } else {
    copy_axis(to.data.as<uint8_t>(), from.data.as<const uint8_t>(), to, from, 0);
  }
}

void expect_present(std::string_view name, const Tensor& tensor) {
  if (!tensor) bad_value("{}: this array is required, but was not given", name);
}

void expect_dtype(std::string_view name, const Tensor& tensor,
                  std::initializer_list<DType> dtypes) {
  if (!tensor || std::find(dtypes.begin(), dtypes.end(), tensor.dtype) != dtypes.end()) return;
  std::string expected;
  for (const DType dtype : dtypes) {
    if (!expected.empty()) expected += " or ";
    expected += name_of(dtype);
  }
  fail(ENGRAM_ERROR_TYPE, "{}: the type is {}, but must be {}", name, name_of(tensor.dtype),
       expected);
}

void expect_rank(std::string_view name, const Tensor& tensor, int rank, std::string_view axes) {
  if (!tensor || tensor.rank() == rank) return;
  bad_value("{}: the shape is {}, but must be {}", name, tensor.shape.text(), axes);
}

void expect_shape(std::string_view name, const Tensor& tensor, const Shape& shape,
                  std::string_view meaning) {
  if (!tensor || tensor.shape == shape) return;
  bad_value("{}: the shape is {}, but must be {} ({})", name, tensor.shape.text(), shape.text(),
            meaning);
}

}  // namespace engram
