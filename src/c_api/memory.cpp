#include "engram/memory.h"

#include "backends/registry/devices.hpp"
#include "c_api/boundary.hpp"
#include "table/placement.hpp"
#include "table/room.hpp"

struct engram_buffer {
  std::shared_ptr<engram::Memory> memory;
  engram::Buffer data;
  int64_t bytes;
};

namespace {

using engram::guarded;
using engram::required;

/// The start of a copy that stays inside the buffer.
engram::Address start_of_copy(const engram_buffer* buffer, int64_t offset, int64_t bytes) {
  const int64_t size = required("buffer", buffer).bytes;
  if (offset < 0 || bytes < 0 || bytes > size - offset) {
    engram::bad_value("buffer: {} bytes at offset {} are not within its {}", bytes, offset, size);
  }
  return engram::address_of(buffer->data) + offset;
}

}  // namespace

engram_status engram_buffer_allocate(const char* device, int64_t bytes, engram_buffer** buffer) {
  return guarded([&] {
    constexpr int64_t kMostBytes = int64_t{1} << 48;
    engram_buffer*& result = required("buffer", buffer);
    if (bytes < 0 || bytes > kMostBytes) {
      engram::bad_value("bytes: {} is not from 0 to {}", bytes, kMostBytes);
    }
    const auto memory = engram::backend_named(&required("device", device));
    result = new engram_buffer{memory, memory->allocate(bytes), bytes};
  });
}

void engram_buffer_free(engram_buffer* buffer) { delete buffer; }

engram_status engram_buffer_bind(const engram_buffer* buffer, engram_tensor* tensor) {
  return guarded([&] {
    const engram::Place place = required("buffer", buffer).memory->place();
    required("tensor", tensor).data = buffer->data.get();
    tensor->byte_offset = 0;
    tensor->memory = place.memory;
    tensor->device_index = place.index;
  });
}

engram_status engram_buffer_upload(engram_buffer* buffer, int64_t offset, const void* from,
                                   int64_t bytes, engram_stream stream) {
  return guarded([&] {
    const engram::Address to = start_of_copy(buffer, offset, bytes);
    if (bytes == 0) return;
    buffer->memory->upload(to, &required("from", static_cast<const char*>(from)), bytes, {stream});
  });
}

engram_status engram_buffer_download(const engram_buffer* buffer, int64_t offset, void* to,
                                     int64_t bytes, engram_stream stream) {
  return guarded([&] {
    const engram::Address from = start_of_copy(buffer, offset, bytes);
    if (bytes == 0) return;
    buffer->memory->download(&required("to", static_cast<char*>(to)), from, bytes, {stream});
  });
}

engram_status engram_device_wait(const char* device, engram_stream stream) {
  return guarded([&] { engram::backend_named(&required("device", device))->wait({stream}); });
}

engram_status engram_device_free_bytes(const char* device, int64_t* bytes) {
  return guarded([&] {
    const auto backend = engram::backend_named(&required("device", device));
    required("bytes", bytes) = backend->place().is_host()
                                   ? engram::available_host_bytes()
                                   : engram::free_bytes_on(*backend).value_or(-1);
  });
}
