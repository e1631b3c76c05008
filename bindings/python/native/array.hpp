// Any array of Python as an engram_tensor.
#pragma once

#include <nanobind/ndarray.h>

#include <array>
#include <cstdint>

#include "errors.hpp"

namespace engram::python {

/// A stream as Python passes it.
using Stream = uintptr_t;

inline engram_stream handle_of(Stream stream) {
  return reinterpret_cast<engram_stream>(stream);  // NOLINT(performance-no-int-to-ptr)
}

enum class Use : uint8_t {
  kRead,   // lists are accepted, and a layout that a tensor cannot describe is copied
  kWrite,  // must be the caller's own writable memory
};

/// Borrows an array and keeps it alive. Make and destroy it with the GIL held.
class Array {
 public:
  static constexpr int kMaxRank = 16;

  /// None is an absent array. Errors begin with `name`. An array on a GPU is ready on `stream`.
  Array(const char* name, nb::handle object, Stream stream = 0, Use use = Use::kRead);
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;

  /// Null if absent.
  const engram_tensor* get() const { return owner_.is_valid() ? &tensor_ : nullptr; }

  /// For an array that is borrowed beyond one call. A tensor of PyTorch does not pin its memory.
  void expect_unmoved(const char* name) const;

 private:
  bool view_torch(const char* name, nb::handle tensor, Use use);
  void view_other(const char* name, nb::handle object, Stream stream, Use use);
  void view_dlpack(const char* name, const nb::dlpack::dltensor& source);
  bool view_numpy(const char* name, nb::handle array, Use use);
  void view_capsule(const char* name, nb::handle capsule, Use use);
  void view_exported(const char* name, nb::handle exported, Use use);
  void view_webgpu(const char* name, nb::handle fields);
  void set_rank(const char* name, size_t rank);

  nb::object owner_;
  nb::ndarray<nb::ro> imported_;
  nb::object torch_tensor_;
  engram_tensor tensor_{};
  std::array<int64_t, kMaxRank> shape_;
  std::array<int64_t, kMaxRank> strides_;
};

}  // namespace engram::python
