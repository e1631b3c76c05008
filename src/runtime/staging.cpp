#include "runtime/staging.hpp"

#include "base/error.hpp"

namespace engram {
namespace {

bool is_aligned(const Tensor& tensor) {
  const bool by_handle = tensor.place.memory == ENGRAM_MEMORY_WEBGPU;
  const intptr_t base = by_handle ? 0 : reinterpret_cast<intptr_t>(tensor.data.base);
  return (base + tensor.data.offset) % bytes_of(tensor.dtype) == 0;
}

bool is_contiguous_and_aligned(const Tensor& tensor) {
  return tensor.is_contiguous() && is_aligned(tensor);
}

Scratch& next_of(std::vector<Scratch>& buffers, size_t& used) {
  if (used == buffers.size()) buffers.emplace_back();
  return buffers[used++];
}

}  // namespace

void Staging::clear() {
  host_used_ = 0;
  device_used_ = 0;
  outputs_.clear();
}

bool Staging::is_usable(std::string_view name, const Tensor& tensor) const {
  if (!tensor) return true;
  if (tensor.place.is_host()) {
    return tensor.elements() == 0 ||
           (device_.place().is_host() && is_contiguous_and_aligned(tensor));
  }
  if (tensor.place != device_.place()) {
    bad_value("{}: the array is on {}, but this call runs on {}", name, tensor.place.text(),
              device_.place().text());
  }
  if (!is_aligned(tensor)) {
    bad_value("{}: the array does not start at a multiple of its {}-byte elements", name,
              bytes_of(tensor.dtype));
  }
  return tensor.is_contiguous();
}

Tensor Staging::host_like(const Tensor& tensor) {
  const Address data = next_of(host_buffers_, host_used_).reserve_host(tensor.bytes());
  return Tensor::dense(data, tensor.dtype, tensor.shape);
}

Tensor Staging::device_like(const Tensor& tensor) {
  const Address data = next_of(device_buffers_, device_used_).reserve(device_, tensor.bytes());
  return Tensor::dense(data, tensor.dtype, tensor.shape, device_.place());
}

Tensor Staging::make_contiguous(const Tensor& tensor) {
  if (!tensor || !tensor.place.is_host() || is_contiguous_and_aligned(tensor)) return tensor;
  const Tensor copy = host_like(tensor);
  copy_on_host(copy, tensor);
  return copy;
}

Tensor Staging::input(std::string_view name, const Tensor& tensor, Queue queue) {
  if (is_usable(name, tensor)) return tensor;
  const Tensor copy = device_like(tensor);
  if (tensor.place == device_.place()) {
    device_.copy(copy, tensor, queue);
  } else {
    if (device_.is_capturing(queue)) {
      bad_value("{}: the array is on the host, but a graph can capture only arrays on {}", name,
                device_.place().text());
    }
    device_.upload(copy.data, make_contiguous(tensor).data.as<void>(), tensor.bytes(), queue);
  }
  return copy;
}

Tensor Staging::to_host(std::string_view name, const Tensor& tensor, Queue queue) {
  if (tensor.place.is_host()) return make_contiguous(tensor);
  const Tensor copy = host_like(tensor);
  device_.download(copy.data.as<void>(), input(name, tensor, queue).data, tensor.bytes(), queue);
  return copy;
}

Tensor Staging::output(std::string_view name, const Tensor& tensor, bool apart) {
  if (is_usable(name, tensor) && !apart) return tensor;
  for (int axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] > 1 && tensor.strides[axis] == 0) {
      bad_value("{}: axis {} has a stride of 0, so its {} results would share one place", name,
                axis, tensor.shape[axis]);
    }
  }
  const bool is_scattered = tensor.place != device_.place() && !tensor.is_contiguous();
  outputs_.push_back({tensor, device_like(tensor), is_scattered ? host_like(tensor) : Tensor{}});
  return outputs_.back().written;
}

bool Staging::finish(Queue queue) {
  bool waited = false;
  for (const auto& [wanted, written, download] : outputs_) {
    waited |= wanted.place != device_.place();
    if (wanted.place == device_.place()) {
      device_.copy(wanted, written, queue);
    } else if (wanted.is_contiguous()) {
      device_.download(wanted.data.as<void>(), written.data, wanted.bytes(), queue);
    } else {
      device_.download(download.data.as<void>(), written.data, wanted.bytes(), queue);
      copy_on_host(wanted, download);
    }
  }
  outputs_.clear();
  return waited;
}

}  // namespace engram
