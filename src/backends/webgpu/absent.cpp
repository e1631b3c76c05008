// All that is compiled of this folder where webgpu.h is not found.
#include "backends/webgpu/webgpu.hpp"
#include "base/error.hpp"

namespace engram::webgpu {
namespace {

[[noreturn]] void fail_absent() {
  fail(ENGRAM_ERROR_DEVICE,
       "device: 'webgpu' is missing: this library was built without it; "
       "pip install \"wgpu==0.33.*\" and build again");
}

}  // namespace

std::vector<std::string> device_names() { return {}; }
std::shared_ptr<Backend> make_backend(int32_t /*index*/) { fail_absent(); }
void set_library(const std::string& /*path*/) {}
int32_t add_device(void* /*device*/) { fail_absent(); }
void* device_handle(int32_t /*index*/) { fail_absent(); }

}  // namespace engram::webgpu
