#include <algorithm>
#include <mutex>

#include "backends/cuda/common/copy.hpp"
#include "backends/cuda/upload.hpp"
#include "base/error.hpp"

namespace engram::cuda {
namespace {

/// Drops axes of one element and joins those that continue each other, in the widest unit.
CopyArgs plan_copy(const Tensor& to, const Tensor& from) {
  static_assert(CopyArgs::kMaxRank == Shape::kMaxRank);
  const auto element = static_cast<int32_t>(bytes_of(to.dtype));
  CopyArgs args{to.data.as<uint8_t>(), from.data.as<uint8_t>(), element, 0, {}, to.elements()};
  for (int axis = to.rank() - 1; axis >= 0; --axis) {
    const CopyArgs::Axis next{to.shape[axis], to.strides[axis] * element,
                              from.strides[axis] * element};
    if (next.size == 1) continue;
    CopyArgs::Axis& last = args.axes[std::max(args.rank - 1, 0)];
    if (args.rank > 0 && next.to_stride == last.size * last.to_stride &&
        next.from_stride == last.size * last.from_stride) {
      last.size *= next.size;
    } else {
      args.axes[args.rank++] = next;
    }
  }

  CopyArgs::Axis& row = args.axes[0];
  const auto is_wide = [](const CopyArgs::Axis& axis) {
    return all_aligned(16, axis.to_stride, axis.from_stride);
  };
  if (row.to_stride == element && row.from_stride == element &&
      all_aligned(16, args.to, args.from, row.size * element) &&
      std::all_of(args.axes + 1, args.axes + args.rank, is_wide)) {
    args.unit = 16;
    args.units = to.bytes() / 16;
    row = {row.size * element / 16, 16, 16};
  }
  return args;
}

bool is_pinned(const void* host) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, host), "examining a host array");
  return attributes.type != cudaMemoryTypeUnregistered;
}

/// Keeps the memory pinned; null if it cannot be. The driver pins a range only once, so layers that
/// borrow one array share that, and memory that the caller has pinned stays the caller's.
Buffer pin(const Device& device, uint8_t* host, int64_t bytes) {
  struct Range {
    const uint8_t* begin;
    const uint8_t* end;
    std::weak_ptr<void> owner;
  };
  static std::mutex mutex;
  static std::vector<Range> ours;
  const std::lock_guard lock(mutex);
  std::erase_if(ours, [](const Range& range) { return range.owner.expired(); });
  for (const Range& range : ours) {
    if (range.begin <= host && host + bytes <= range.end) return range.owner.lock();
    if (range.begin < host + bytes && host < range.end) return nullptr;
  }
  if (is_pinned(host) && is_pinned(host + bytes - 1)) return {host, [](void*) {}};
  constexpr unsigned kFlags = cudaHostRegisterMapped | cudaHostRegisterPortable;
  if (cudaHostRegister(host, bytes, kFlags) != cudaSuccess &&
      cudaHostRegister(host, bytes, kFlags | cudaHostRegisterReadOnly) != cudaSuccess) {
    return nullptr;
  }
  Buffer owner = device.own(host, cudaHostUnregister);
  ours.push_back({host, host + bytes, owner});
  return owner;
}

}  // namespace

Buffer Device::allocate(int64_t bytes) {
  const Scope scope(*this);
  release_ended_graphs();
  const OutsideCapture outside;
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, std::max<int64_t>(bytes, 1));
  if (status == cudaErrorMemoryAllocation) {
    fail(ENGRAM_ERROR_MEMORY, "could not allocate {} bytes on {}, which has {} free", bytes, name(),
         free_bytes().value_or(0));
  }
  check(status, "allocating memory");
  return own(data, cudaFree);
}

Buffer Device::allocate_zeros(int64_t bytes) {
  Buffer buffer = allocate(bytes);
  const OutsideCapture outside;
  zero(address_of(buffer), bytes, {setup_stream_.get()});
  wait({setup_stream_.get()});
  return buffer;
}

std::optional<int64_t> Device::free_bytes() {
  const Scope scope(*this);
  release_ended_graphs();
  const OutsideCapture outside;
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for the free memory");
  return static_cast<int64_t>(free);
}

Buffer Device::allocate_pinned(int64_t bytes) {
  const Scope scope(*this);
  const OutsideCapture outside;
  void* data = nullptr;
  check(cudaHostAlloc(&data, std::max<int64_t>(bytes, 1), cudaHostAllocPortable),
        "allocating pinned host memory");
  return own(data, cudaFreeHost);
}

Buffer Device::map_host(void* host, int64_t bytes) {
  if (bytes == 0) return {host, [](void*) {}};
  const Scope scope(*this);
  const OutsideCapture outside;
  Buffer pinned = pin(*this, static_cast<uint8_t*>(host), bytes);
  void* mapped = nullptr;
  if (!pinned || cudaHostGetDevicePointer(&mapped, host, 0) != cudaSuccess) return nullptr;
  return {pinned, mapped};
}

void Device::zero(Address to, int64_t bytes, Queue queue) {
  if (bytes == 0) return;
  const Scope scope(*this, queue);
  check(cudaMemsetAsync(to.as<void>(), 0, bytes, scope.stream().handle), "clearing memory");
}

void Device::copy(const Tensor& to, const Tensor& from, Queue queue) {
  if (to.is_contiguous() && from.is_contiguous()) {
    return transfer(to.data.as<void>(), from.data.as<void>(), to.bytes(), queue);
  }
  if (to.elements() == 0) return;
  const Scope scope(*this, queue);
  copy_strided(plan_copy(to, from), scope.stream());
}

void Device::transfer(void* to, const void* from, int64_t bytes, Queue queue) const {
  if (bytes == 0) return;
  const Scope scope(*this, queue);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, scope.stream().handle), "copying");
}

void Device::expect_no_capture(Queue queue) {
  if (is_capturing(queue)) {
    bad_value(
        "stream: a CUDA graph is being captured, so every array must be on {}, and nothing "
        "can be read back",
        name());
  }
}

void Device::upload(Address to, const void* from, int64_t bytes, Queue queue) {
  if (bytes == 0) return;
  const Scope scope(*this, queue);
  expect_no_capture(queue);
  uploader_->upload(to.as<uint8_t>(), static_cast<const uint8_t*>(from), bytes,
                    scope.stream().handle);
}

void Device::download(void* to, Address from, int64_t bytes, Queue queue) {
  expect_no_capture(queue);
  transfer(to, from.as<void>(), bytes, queue);
  wait(queue);
}

void Device::upload_pinned(Address to, const void* from, int64_t bytes, Queue queue) {
  transfer(to.as<void>(), from, bytes, queue);
}

void Device::download_pinned(void* to, Address from, int64_t bytes, Queue queue) {
  transfer(to, from.as<void>(), bytes, queue);
}

void Device::run_on_host(const std::function<void()>& task, Queue queue) {
  using Task = std::function<void()>;
  constexpr const char* kDoing = "queueing work for the host";
  const Scope scope(*this, queue);
  if (is_capturing(queue)) {
    const auto kept = std::make_shared<Task>(task);
    keep_with_capture(kept, queue);
    const auto run = [](void* copy) { (*static_cast<Task*>(copy))(); };
    return check(cudaLaunchHostFunc(scope.stream().handle, run, kept.get()), kDoing);
  }
  auto once = std::make_unique<Task>(task);
  const auto run = [](void* copy) { (*std::unique_ptr<Task>(static_cast<Task*>(copy)))(); };
  check(cudaLaunchHostFunc(scope.stream().handle, run, once.get()), kDoing);
  std::ignore = once.release();  // it deletes itself
}

void Device::wait(Queue queue) {
  const Scope scope(*this, queue);
  const OutsideCapture outside;
  check(cudaStreamSynchronize(scope.stream().handle), "waiting for a stream");
}

}  // namespace engram::cuda
