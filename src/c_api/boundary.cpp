#include "c_api/boundary.hpp"

#include <cstdio>
#include <tuple>

namespace engram {
namespace {

// A fixed buffer, so that reporting a failed allocation needs none.
thread_local std::array<char, 4096> last_error{};

engram_status report(engram_status status, const char* message) noexcept {
  std::ignore = snprintf(last_error.data(), last_error.size(), "%s", message);
  return status;
}

Shape checked_shape(std::string_view name, const engram_tensor& tensor) {
  if (tensor.rank < 0 || tensor.rank > Shape::kMaxRank) {
    bad_value("{}: the rank is {}, but must be from 0 to {}", name, tensor.rank, +Shape::kMaxRank);
  }
  if (tensor.rank > 0 && tensor.shape == nullptr) {
    bad_value("{}: the rank is {}, but the shape is NULL", name, tensor.rank);
  }
  const Shape shape(std::span(tensor.shape, tensor.rank));
  constexpr int64_t kMaxElements = int64_t{1} << 48;
  int64_t product = 1;  // without the zeros, since strides multiply the other axes
  for (const int64_t size : shape) {
    if (size < 0 || size > kMaxElements / product) {
      bad_value("{}: the shape {} has a negative size, or more than 2^48 elements", name,
                shape.text());
    }
    product *= std::max<int64_t>(size, 1);
  }
  return shape;
}

}  // namespace

engram_status guarded(FunctionRef<void()> body) noexcept {
  try {
    body();
    return ENGRAM_OK;
  } catch (const Error& error) {
    return report(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return report(ENGRAM_ERROR_MEMORY, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(ENGRAM_ERROR_INTERNAL, error.what());
  } catch (...) {
    return report(ENGRAM_ERROR_INTERNAL, "an unknown exception was thrown");
  }
}

size_t shared_size(std::string_view name, const void* given, size_t size) {
  constexpr size_t kLargestStruct = 4096;
  const auto given_size = load<size_t>(given);
  if (given_size <= sizeof(size_t) || given_size > kLargestStruct) {
    bad_value("{}: struct_size is {}, but must be the struct's sizeof ({} in this release)", name,
              given_size, size);
  }
  return std::min(given_size, size);
}

void expect_no_newer_fields(std::string_view name, const void* given, size_t size) {
  for (size_t i = size; i < load<size_t>(given); ++i) {
    if (static_cast<const uint8_t*>(given)[i] != 0) {
      bad_value("{}: byte {} is set, but this release knows only the first {}", name, i, size);
    }
  }
}

Tensor to_tensor(std::string_view name, const engram_tensor* given) {
  if (given == nullptr) return {};
  if (given->dtype <= ENGRAM_DTYPE_NONE || given->dtype > ENGRAM_FLOAT4_E2M1) {
    fail(ENGRAM_ERROR_TYPE, "{}: the type number {} is no engram_dtype", name, given->dtype);
  }
  if (given->memory < ENGRAM_MEMORY_HOST || given->memory > ENGRAM_MEMORY_WEBGPU) {
    bad_value("{}: the memory number {} is no engram_memory", name, given->memory);
  }
  const auto memory = static_cast<engram_memory>(given->memory);
  Tensor tensor = Tensor::dense({given->data, given->byte_offset}, static_cast<DType>(given->dtype),
                                checked_shape(name, *given),
                                {memory, memory == ENGRAM_MEMORY_HOST ? 0 : given->device_index});
  if (given->strides != nullptr) tensor.strides = Shape(std::span(given->strides, given->rank));
  if (given->data == nullptr && tensor.elements() > 0) {
    bad_value("{}: the shape is {}, but the data is NULL", name, tensor.shape.text());
  }
  if (bits_of(tensor.dtype) < 8 && !tensor.is_contiguous()) {
    bad_value("{}: the strides are {}, but an array of {} must be contiguous", name,
              tensor.strides.text(), name_of(tensor.dtype));
  }
  return tensor;
}

}  // namespace engram

const char* engram_last_error() { return engram::last_error.data(); }
