// The work of one call: recorded, checked, and only then submitted as a whole. So a call that fails
// changes nothing, and wgpu-native, which aborts on submitting invalid work, never sees any.
#pragma once

#include <initializer_list>

#include "backends/webgpu/device.hpp"

namespace engram::webgpu {

class Commands;

/// A kernel's arguments, by the names in its shader. What is not given is absent or zero.
class Dispatch {
 public:
  Dispatch(Commands& commands, const Pipeline& pipeline)
      : commands_(commands), pipeline_(pipeline) {}

  /// An absent or empty array leaves the binding absent.
  Dispatch& bind(std::string_view name, Address array, int64_t bytes, int32_t element_bytes = 1);
  Dispatch& bind(std::string_view name, IntArray array, int64_t count, int64_t first = 0) {
    return bind(name, array.data + first * array.element_bytes, count * array.element_bytes,
                array.element_bytes);
  }

  /// A u32, modulo 2^32, or an Int64.
  Dispatch& set(std::string_view name, int64_t value) { return set_bytes(name, &value, 8); }
  Dispatch& set_float(std::string_view name, float value) { return set_bytes(name, &value, 4); }
  template <class Words>
  Dispatch& set_words(std::string_view name, const Words& words) {
    return set_bytes(name, &words, sizeof(words));
  }

  // For lib/each_thread and lib/each_group. The arguments may then be changed, and run again.
  void run_threads(int64_t items) { run(items, ceil_div(items, kGroupThreads)); }
  void run_groups(int64_t items) { run(items, items); }

 private:
  Dispatch& set_bytes(std::string_view name, const void* value, size_t bytes);
  void run(int64_t items, int64_t groups);

  Commands& commands_;
  const Pipeline& pipeline_;
  Bindings bindings_{};
  Params params_{};
};

class Commands {
 public:
  explicit Commands(Device& device);

  Device& device() const { return device_; }

  Dispatch kernel(std::string_view name, std::initializer_list<Choice> choices = {}) {
    return {*this, device_.pipeline(name, choices)};
  }

  /// Throws unless the bytes, as whole words, lie in a buffer that can be used. Gives its size.
  int64_t expect_inside(std::string_view name, Address array, int64_t bytes);

  // These two take whole words.
  void clear(Address to, int64_t bytes);
  void copy(Address to, Address from, int64_t bytes);

  void submit();

 private:
  friend class Dispatch;
  void dispatch(const Pipeline& pipeline, Bindings& bindings, const Params& params, int64_t groups);
  void end_pass();

  Device& device_;
  Device::Scope scope_;
  Handle<WGPUCommandEncoder> encoder_;
  Handle<WGPUComputePassEncoder> pass_;
};

/// A run of tokens, rows or slots.
struct Window {
  int64_t first = 0;
  int64_t count = 0;
};

/// Calls `visit` for each window of at most `size` items; once, with an empty one, if there are
/// none.
template <class Visit>
void for_each_window(int64_t items, int64_t size, const Visit& visit) {
  int64_t first = 0;
  do {
    visit(Window{first, std::min(size, items - first)});
    first += size;
  } while (first < items);
}

using Vec4 = std::array<uint32_t, 4>;

inline Vec4 vec4(int64_t x, int64_t y, int64_t z = 0, int64_t w = 0) {
  return {static_cast<uint32_t>(x), static_cast<uint32_t>(y), static_cast<uint32_t>(z),
          static_cast<uint32_t>(w)};
}

/// Kernels work on quads: four neighbours in a row.
inline int64_t quads_of(int64_t width) { return ceil_div(width, 4); }

inline Choice dtype_choice(DType dtype) { return {"DTYPE", name_of(dtype)}; }

/// The fast access if every quad of the arrays' rows is whole and aligned.
inline Choice access_choice(DType dtype, int64_t width, std::initializer_list<Address> arrays) {
  bool aligned = width % 4 == 0;
  for (const Address& array : arrays) aligned = aligned && array.offset % bytes_of(dtype, 4) == 0;
  return {"ACCESS", aligned ? "aligned" : "unaligned"};
}

/// For a group that shares a row: 16 lanes if the row is short, else `many`.
inline Choice threads_choice(int64_t width, std::string_view many) {
  return {"THREADS", width <= 256 ? "16" : many};
}

}  // namespace engram::webgpu
