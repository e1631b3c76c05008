// The params of dispatches, kept on the device by their contents. A write to the queue costs as
// much as a small kernel, and a loop that repeats its calls then needs none.
#pragma once

#include <array>
#include <deque>
#include <unordered_map>

#include "backends/webgpu/library.hpp"
#include "backends/webgpu/shader.hpp"
#include "device/memory.hpp"

namespace engram::webgpu {

class Device;

using Params = std::array<char, kMaxParamBytes>;

/// Used inside a scope of its device.
class ParamsStore {
 public:
  struct Spot {
    WGPUBuffer page;
    uint32_t offset;
  };

  explicit ParamsStore(Device& device) : device_(device) {}

  /// Forgets everything if that has become much. Only between submissions: a later write takes its
  /// place in the queue, so work that was submitted still sees the old contents.
  void trim();

  /// Where the params are after the next flush.
  Spot add(const Params& params);
  void flush();

 private:
  static constexpr size_t kPageEntries = 128;
  static constexpr size_t kKeptEntries = 16 * kPageEntries;

  struct Page {
    Buffer buffer;
    std::array<Params, kPageEntries> entries;
  };

  Spot spot_of(size_t number) const;

  Device& device_;
  std::deque<Page> pages_;
  std::unordered_map<std::string_view, size_t> numbers_;  // the keys lie in pages_
  size_t flushed_ = 0;
};

}  // namespace engram::webgpu
