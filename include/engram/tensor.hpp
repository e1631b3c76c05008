// Errors and arrays of the C++ interface.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <ranges>
#include <span>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "engram/base.h"

// The inline namespace keeps these names apart from the library's own.
namespace engram {
inline namespace api {

class Error : public std::runtime_error {
 public:
  Error(engram_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}

  engram_status status() const { return status_; }

 private:
  engram_status status_;
};

/// Throws the failure of a call to the C interface.
inline void check(engram_status status) {
  if (status != ENGRAM_OK) throw Error(status, engram_last_error());
}

/// The struct that a call of the C interface fills in.
template <class Result, class Handle>
Result read_from(engram_status (*call)(const Handle*, Result*), const Handle* handle) {
  Result result{};
  result.struct_size = sizeof result;
  check(call(handle, &result));
  return result;
}

/// The engram_dtype of a C++ type. Specialise it for your own 16-bit floats.
template <class T>
inline constexpr engram_dtype kDTypeOf = ENGRAM_DTYPE_NONE;
template <>
inline constexpr engram_dtype kDTypeOf<float> = ENGRAM_FLOAT32;
template <>
inline constexpr engram_dtype kDTypeOf<bool> = ENGRAM_BOOL;
template <>
inline constexpr engram_dtype kDTypeOf<uint8_t> = ENGRAM_UINT8;
template <>
inline constexpr engram_dtype kDTypeOf<int32_t> = ENGRAM_INT32;
template <>
inline constexpr engram_dtype kDTypeOf<int64_t> = ENGRAM_INT64;

template <class Range>
concept HostElements = std::ranges::contiguous_range<Range> &&
    (kDTypeOf<std::ranges::range_value_t<Range>> != ENGRAM_DTYPE_NONE);

/// A view of an array that the caller owns. The default one is absent.
class Tensor {
 public:
  static constexpr size_t kMaxRank = 16;

  Tensor() = default;

  Tensor(const void* data, int32_t dtype, std::span<const int64_t> shape,
         engram_memory memory = ENGRAM_MEMORY_HOST, int32_t device_index = 0)
      : tensor_{const_cast<void*>(data),
                0,
                dtype,
                memory,
                device_index,
                static_cast<int32_t>(shape.size()),
                nullptr,
                nullptr} {
    if (shape.size() > kMaxRank) refuse("shape: more than 16 axes: ", shape.size());
    std::copy(shape.begin(), shape.end(), shape_.begin());
    point_at_own_axes();
  }

  Tensor(const void* data, int32_t dtype, std::initializer_list<int64_t> shape,
         engram_memory memory = ENGRAM_MEMORY_HOST, int32_t device_index = 0)
      : Tensor(data, dtype, std::span(shape.begin(), shape.size()), memory, device_index) {}

  /// A vector, array or span, as a list.
  template <HostElements Range>
  Tensor(const Range& values) : Tensor(values, {std::ranges::ssize(values)}) {}

  /// The first elements of a vector, array or span, in a shape.
  template <HostElements Range>
  Tensor(const Range& values, std::initializer_list<int64_t> shape)
      : Tensor(std::ranges::data(values), kDTypeOf<std::ranges::range_value_t<Range>>, shape) {
    size_t elements = 1;
    for (const int64_t size : shape) elements *= static_cast<size_t>(size);
    if (elements > std::ranges::size(values)) {
      refuse("shape: it needs more elements than the array's ", std::ranges::size(values));
    }
  }

  Tensor(const Tensor& other) { *this = other; }

  Tensor& operator=(const Tensor& other) {
    if (this == &other) return *this;
    tensor_ = other.tensor_;
    shape_ = other.shape_;
    strides_ = other.strides_;
    point_at_own_axes();
    return *this;
  }

  /// In elements, one for each axis.
  Tensor with_strides(std::initializer_list<int64_t> strides) const {
    if (std::ssize(strides) != tensor_.rank)
      refuse("strides: not one for each axis: ", strides.size());
    Tensor result = *this;
    std::copy(strides.begin(), strides.end(), result.strides_.begin());
    result.tensor_.strides = result.strides_.data();
    return result;
  }

  Tensor with_byte_offset(int64_t offset) const {
    Tensor result = *this;
    result.tensor_.byte_offset = offset;
    return result;
  }

  /// For the C interface; null if absent. Valid as long as this object.
  const engram_tensor* get() const {
    return tensor_.dtype == ENGRAM_DTYPE_NONE ? nullptr : &tensor_;
  }

 private:
  [[noreturn]] static void refuse(const char* cause, size_t value) {
    throw Error(ENGRAM_ERROR_VALUE, cause + std::to_string(value));
  }

  void point_at_own_axes() {
    tensor_.shape = shape_.data();
    if (tensor_.strides != nullptr) tensor_.strides = strides_.data();
  }

  engram_tensor tensor_{};
  std::array<int64_t, kMaxRank> shape_{};
  std::array<int64_t, kMaxRank> strides_{};
};

/// The names usable as a device.
inline std::vector<std::string> devices() {
  const char* list = nullptr;
  check(engram_devices(&list));
  std::vector<std::string> names(1);
  for (; *list != '\0'; ++list) {
    if (*list == ',') {
      names.emplace_back();
    } else {
      names.back() += *list;
    }
  }
  return names;
}

inline void set_num_threads(int32_t threads) { check(engram_set_num_threads(threads)); }

}  // namespace api
}  // namespace engram
