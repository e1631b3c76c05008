#pragma once

#include <vector>

#include "backends/webgpu/commands.hpp"

namespace engram::webgpu {

/// A whole buffer that kernels only read.
struct Constant {
  Buffer buffer;
  int64_t bytes = 0;

  void bind(Dispatch& dispatch, std::string_view name, int32_t element_bytes = 1) const {
    dispatch.bind(name, address_of(buffer), bytes, element_bytes);
  }
};

inline Constant upload_constant(Memory& memory, const void* data, int64_t bytes) {
  Constant constant{memory.allocate(bytes), bytes};
  memory.upload(address_of(constant.buffer), data, bytes, {});
  return constant;
}

template <class T>
Constant upload_all(Memory& memory, const std::vector<T>& values) {
  return upload_constant(memory, values.data(), std::ssize(values) * int64_t{sizeof(T)});
}

}  // namespace engram::webgpu
