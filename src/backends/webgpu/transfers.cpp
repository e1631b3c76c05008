#include "backends/webgpu/transfers.hpp"

#include <algorithm>
#include <atomic>
#include <tuple>
#include <utility>

#include "base/error.hpp"

namespace engram::webgpu {
namespace {

/// wgpu-native stages each write in memory of its own, so this bounds what a large table costs.
constexpr int64_t kPieceBytes = 64 << 20;

/// A strided copy, with strides in bytes. Without a source it writes zeros.
struct Copy {
  struct Axis {
    int64_t size;
    std::array<int64_t, 2> strides;
  };
  std::array<Address, 2> arrays;  // source and destination
  int64_t unit = 0;               // bytes that one thread moves
  std::vector<Axis> axes;         // innermost first
};

void run_copy(Commands& commands, const Copy& copy) {
  std::array<int64_t, 2> before{};
  std::array<int64_t, 2> bytes{copy.unit, copy.unit};
  std::array<Vec4, Shape::kMaxRank + 1> axes{};
  int64_t items = 1;
  size_t widest = 0;
  int64_t widest_reach = 0;
  for (size_t i = 0; i < copy.axes.size(); ++i) {
    const auto& [size, strides] = copy.axes[i];
    axes[i] = vec4(size, strides[0], strides[1]);
    items *= size;
    for (int side = 0; side < 2; ++side) {
      const int64_t reach = (size - 1) * std::abs(strides[side]);
      bytes[side] += reach;
      if (strides[side] < 0) before[side] += reach;
      if (reach > widest_reach) std::tie(widest, widest_reach) = std::pair(i, reach);
    }
  }
  if (std::max(bytes[0], bytes[1]) > commands.device().window_bytes()) {
    const Copy::Axis whole = copy.axes[widest];
    return for_each_window(whole.size, ceil_div(whole.size, 2), [&](Window half) {
      Copy part = copy;
      part.axes[widest].size = half.count;
      for (int side = 0; side < 2; ++side)
        part.arrays[side].offset += half.first * whole.strides[side];
      run_copy(commands, part);
    });
  }
  commands.kernel("memory/copy")
      .bind("source", copy.arrays[0] + -before[0], bytes[0])
      .bind("destination", copy.arrays[1] + -before[1], bytes[1])
      .set_words("axes", axes)
      .set("rank", std::ssize(copy.axes))
      .set_words("starts", vec4(before[0], before[1]))
      .set("unit", copy.unit)
      .run_threads(items);
}

bool is_whole_words(Address at, int64_t bytes) { return at.offset % 4 == 0 && bytes % 4 == 0; }

/// Replaces a buffer that is too small.
Address at_least(Device& device, Buffer& buffer, int64_t bytes, WGPUBufferUsage usage) {
  if (!buffer || std::cmp_less(wgpu().BufferGetSize(buffer_of(address_of(buffer))), bytes)) {
    buffer = device.allocate(bytes + bytes / 4, usage | WGPUBufferUsage_CopyDst);
  }
  return address_of(buffer);
}

}  // namespace

void copy_bytes(Commands& commands, Address to, Address from, int64_t bytes) {
  const int64_t whole = bytes / 4 * 4;
  if (whole > 0) run_copy(commands, {{from, to}, 4, {{whole / 4, {4, 4}}}});
  if (whole < bytes) run_copy(commands, {{from + whole, to + whole}, bytes - whole, {}});
}

void Transfers::zero(Address to, int64_t bytes) {
  if (bytes == 0) return;
  Commands commands(device_);
  if (is_whole_words(to, bytes) && device_.owns(buffer_of(to))) {
    commands.clear(to, bytes);
  } else {
    copy_bytes(commands, to, {}, bytes);
  }
  commands.submit();
}

void Transfers::copy(const Tensor& to, const Tensor& from) {
  if (to.elements() == 0) return;
  Commands commands(device_);
  if (to.is_contiguous() && from.is_contiguous()) {
    copy_bytes(commands, to.data, from.data, to.bytes());
  } else {
    const int64_t element = bytes_of(to.dtype);
    Copy copy{
        {from.data, to.data}, std::min<int64_t>(element, 4), {{ceil_div(element, 4), {4, 4}}}};
    for (int axis = to.rank() - 1; axis >= 0; --axis) {
      copy.axes.push_back(
          {to.shape[axis], {from.strides[axis] * element, to.strides[axis] * element}});
    }
    run_copy(commands, copy);
  }
  commands.submit();
}

void Transfers::upload(Address to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  for_each_window(bytes, kPieceBytes, [&](Window piece) {
    upload_piece(to + piece.first, static_cast<const uint8_t*>(from) + piece.first, piece.count);
  });
}

void Transfers::upload_piece(Address to, const uint8_t* from, int64_t bytes) {
  Device::Scope scope(device_);
  if (unfinished_bytes_ >= 4 * kPieceBytes) wait();
  unfinished_bytes_ += bytes;
  const auto write = [&](Address at, const void* words, int64_t size) {
    if (size > 0) wgpu().QueueWriteBuffer(device_.queue(), buffer_of(at), at.offset, words, size);
  };
  if (is_whole_words(to, bytes) && device_.owns(buffer_of(to))) {
    write(to, from, bytes);
    return scope.check();
  }
  Commands commands(device_);
  const Address bounce = at_least(device_, bounce_, bytes, WGPUBufferUsage_Storage);
  const int64_t whole = bytes / 4 * 4;
  uint32_t last = 0;
  memcpy(&last, from + whole, bytes - whole);
  write(bounce, from, whole);
  write(bounce + whole, &last, round_up(bytes - whole, 4));
  copy_bytes(commands, to, bounce, bytes);
  commands.submit();
}

void Transfers::download(void* to, Address from, int64_t bytes) {
  if (bytes == 0) return;
  for_each_window(bytes, kPieceBytes, [&](Window piece) {
    download_piece(static_cast<uint8_t*>(to) + piece.first, from + piece.first, piece.count);
  });
}

void Transfers::download_piece(uint8_t* to, Address from, int64_t bytes) {
  Device::Scope scope(device_);
  Commands commands(device_);
  commands.expect_inside("an array", from, bytes);
  const int64_t lead = from.offset % 4;
  const int64_t size = round_up(lead + bytes, 4);
  const Address readback = at_least(device_, readback_, size, WGPUBufferUsage_MapRead);
  commands.copy(readback, from + -lead, size);
  commands.submit();

  // A thread of the caller that polls the same device may be the one that gets the answer.
  std::atomic<WGPUMapAsyncStatus> status{};
  const auto keep = [](WGPUMapAsyncStatus result, WGPUStringView /*message*/, void* place,
                       void* /*unused*/) { *static_cast<decltype(status)*>(place) = result; };
  wgpu().BufferMapAsync(buffer_of(readback), WGPUMapMode_Read, 0, size,
                        {nullptr, WGPUCallbackMode_AllowSpontaneous, keep, &status});
  while (status == WGPUMapAsyncStatus{}) wgpu().DevicePoll(device_.handle(), 1, nullptr);
  unfinished_bytes_ = 0;
  const bool is_mapped = status == WGPUMapAsyncStatus_Success;
  if (is_mapped) {
    const void* mapped = wgpu().BufferGetConstMappedRange(buffer_of(readback), 0, size);
    memcpy(to, static_cast<const uint8_t*>(mapped) + lead, bytes);
    wgpu().BufferUnmap(buffer_of(readback));  // before anything can throw
  }
  scope.check();
  if (!is_mapped) {
    fail(ENGRAM_ERROR_DEVICE, "{} was lost while its results were read", device_.place().text());
  }
}

void Transfers::wait() {
  Commands commands(device_);
  commands.submit();  // writes start only with a submission
  wgpu().DevicePoll(device_.handle(), 1, nullptr);
  unfinished_bytes_ = 0;
}

}  // namespace engram::webgpu
