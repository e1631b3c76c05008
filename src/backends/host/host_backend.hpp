// What the backends that compute in host memory share.
#pragma once

#include "backends/interface/backend.hpp"

namespace engram {

class HostBackend : public Backend {
 public:
  Place place() const final { return {}; }
  Buffer allocate(int64_t bytes) final { return allocate_host(bytes); }
  int64_t free_bytes() final { return std::numeric_limits<int64_t>::max(); }  // table/ knows better
  Buffer map_host(void* host, int64_t /*bytes*/) final {
    return {host, [](void*) {}};
  }

  void zero(Address to, int64_t bytes, Queue /*queue*/) final {
    if (bytes > 0) memset(to.as<void>(), 0, bytes);
  }
  void copy(const Tensor& to, const Tensor& from, Queue /*queue*/) final { copy_on_host(to, from); }
  void upload(Address to, const void* from, int64_t bytes, Queue /*queue*/) final {
    if (bytes > 0) memcpy(to.as<void>(), from, bytes);
  }
  void download(void* to, Address from, int64_t bytes, Queue /*queue*/) final {
    if (bytes > 0) memcpy(to, from.as<void>(), bytes);
  }
  void wait(Queue /*queue*/) final {}

  std::unique_ptr<SideStream> new_side_stream() final;
};

}  // namespace engram
