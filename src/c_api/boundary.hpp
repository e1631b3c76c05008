// What every function of the C interface does at its edge.
#pragma once

#include <algorithm>

#include "base/error.hpp"
#include "base/function_ref.hpp"
#include "base/tensor.hpp"

namespace engram {

/// Runs `body`, and turns whatever it throws into a status and this thread's message.
engram_status guarded(FunctionRef<void()> body) noexcept;

template <class T>
T& required(std::string_view name, T* pointer) {
  if (pointer == nullptr) bad_value("{}: this is required, but is NULL", name);
  return *pointer;
}

inline std::string text_or_empty(const char* text) { return text == nullptr ? "" : text; }

/// The bytes that a caller's struct and this release's, of `size` bytes, have in common.
size_t shared_size(std::string_view name, const void* given, size_t size);

/// Throws if a newer caller set a field that this release does not know.
void expect_no_newer_fields(std::string_view name, const void* given, size_t size);

/// A struct that begins with its size. Fields that an older caller lacks are zero.
template <class T>
T read_struct(std::string_view name, const T* given) {
  T result{};
  memcpy(&result, given, shared_size(name, &required(name, given), sizeof(T)));
  expect_no_newer_fields(name, given, sizeof(T));
  return result;
}

template <class T>
void write_struct(std::string_view name, T* given, T result) {
  result.struct_size = required(name, given).struct_size;
  memcpy(given, &result, shared_size(name, given, sizeof(T)));
}

/// Absent for NULL. The result's sizes in bytes cannot overflow.
Tensor to_tensor(std::string_view name, const engram_tensor* given);

}  // namespace engram
