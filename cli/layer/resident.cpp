#include "layer/resident.hpp"

namespace engram::cli {

Resident::Resident(const Layer& layer, Array array)
    : host_(std::move(array)), device_(layer.info().device) {
  if (layer.info().memory == ENGRAM_MEMORY_HOST) return;
  engram_buffer* buffer = nullptr;
  check(engram_buffer_allocate(device_.c_str(), std::ssize(host_.bytes), &buffer));
  buffer_.reset(buffer, engram_buffer_free);
  assign(host_);
}

Tensor Resident::tensor() const {
  if (!buffer_) return {host_.bytes.data(), host_.dtype, host_.shape};
  engram_tensor place{};
  check(engram_buffer_bind(buffer_.get(), &place));
  return {place.data, host_.dtype, host_.shape, static_cast<engram_memory>(place.memory),
          place.device_index};
}

Array& Resident::fetch() {
  if (buffer_) {
    check(engram_buffer_download(buffer_.get(), 0, host_.bytes.data(), std::ssize(host_.bytes),
                                 nullptr));
  }
  return host_;
}

void Resident::assign(const Array& array) {
  if (!buffer_) {
    host_.bytes = array.bytes;
    return;
  }
  check(
      engram_buffer_upload(buffer_.get(), 0, array.bytes.data(), std::ssize(array.bytes), nullptr));
  check(engram_device_wait(device_.c_str(), nullptr));  // or the next call's time would hold it
}

}  // namespace engram::cli
