// What the backends that compute in host memory share.
#pragma once

#include "backends/host/hash.hpp"
#include "device/backend.hpp"

namespace engram {

class HostBackend : public Backend {
 public:
  Place place() const final { return {}; }
  Buffer allocate(int64_t bytes) final { return allocate_host(bytes); }
  Buffer allocate_zeros(int64_t bytes) final {
    Buffer buffer = allocate_host(bytes);
    zero(address_of(buffer), bytes, {});
    return buffer;
  }
  bool shares_host_memory() const final { return true; }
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

  std::unique_ptr<HashKernels> new_hash_kernels(const HashConstants& hash) final {
    return std::make_unique<HostHashKernels>(hash);
  }
  std::unique_ptr<SideStream> new_side_stream() final;
};

}  // namespace engram
