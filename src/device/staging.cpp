#include "device/staging.hpp"

#include "base/error.hpp"
#include "base/overlap.hpp"

namespace engram {
namespace {

bool is_aligned(const Tensor& tensor) { return tensor.position() % bytes_of(tensor.dtype) == 0; }

bool is_contiguous_and_aligned(const Tensor& tensor) {
  return tensor.is_contiguous() && is_aligned(tensor);
}

}  // namespace

bool Staging::is_usable(std::string_view name, const Tensor& tensor) const {
  if (!tensor) return true;
  if (tensor.place.is_host()) {
    return tensor.elements() == 0 || (place_.is_host() && is_contiguous_and_aligned(tensor));
  }
  if (tensor.place != place_) {
    bad_value("{}: the array is on {}, but this call runs on {}", name, tensor.place.text(),
              place_.text());
  }
  if (!is_aligned(tensor)) {
    bad_value("{}: the array does not start at a multiple of its {}-byte elements", name,
              bytes_of(tensor.dtype));
  }
  return tensor.is_contiguous();
}

Tensor Staging::host_like(const Tensor& tensor) {
  const Address data = scratch_.host(tensor.bytes());
  return Tensor::dense(data, tensor.dtype, tensor.shape);
}

Tensor Staging::device_like(const Tensor& tensor) {
  const Address data = scratch_.device(tensor.bytes());
  return Tensor::dense(data, tensor.dtype, tensor.shape, place_);
}

Tensor Staging::make_contiguous(const Tensor& tensor) {
  if (!tensor || !tensor.place.is_host() || is_contiguous_and_aligned(tensor)) return tensor;
  const Tensor copy = host_like(tensor);
  copy_on_host(copy, tensor);
  return copy;
}

Tensor Staging::input(std::string_view name, const Tensor& tensor, Queue queue, bool apart) {
  if (is_usable(name, tensor) && !(apart && tensor)) return tensor;
  const Tensor copy = device_like(tensor);
  if (tensor.place == place_) {
    device_.copy(copy, tensor, queue);
  } else {
    if (device_.is_capturing(queue)) {
      bad_value("{}: the array is on the host, but a graph can capture only arrays on {}", name,
                place_.text());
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
  expect_distinct_elements(name, tensor);
  const bool is_scattered = tensor.place != place_ && !tensor.is_contiguous();
  outputs_.push_back({tensor, device_like(tensor), is_scattered ? host_like(tensor) : Tensor{}});
  return outputs_.back().written;
}

bool Staging::finish(Queue queue) {
  bool waited = false;
  for (const auto& [wanted, written, download] : outputs_) {
    waited |= wanted.place != place_;
    if (wanted.place == place_) {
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
