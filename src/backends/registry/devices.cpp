#include "backends/registry/devices.hpp"

#include <charconv>
#include <map>

#include "backends/cpu/cpu.hpp"
#include "backends/cpu/table/trellis_search.hpp"
#include "backends/reference/reference.hpp"
#include "backends/webgpu/webgpu.hpp"
#include "base/error.hpp"
#include "base/fork.hpp"

#ifdef ENGRAM_WITH_CUDA
#include "backends/cuda/cuda.hpp"
#endif

namespace engram {
namespace {

constexpr std::string_view kCudaPrefix = "cuda:";
constexpr std::string_view kWebGpuPrefix = "webgpu:";

int index_in(std::string_view name, std::string_view prefix) {
  int index = 0;
  const char* end = name.data() + name.size();
  const auto [stop, error] = std::from_chars(name.data() + prefix.size(), end, index);
  if (error != std::errc() || stop != end || index < 0) {
    bad_value("device: '{}' must end in a GPU's number, as in '{}1'", name, prefix);
  }
  return index;
}

std::shared_ptr<Backend> make_cuda(std::string_view name) {
  [[maybe_unused]] const int index = index_in(name, kCudaPrefix);
#ifdef ENGRAM_WITH_CUDA
  return make_cuda_backend(index);
#else
  fail(ENGRAM_ERROR_DEVICE, "device: '{}' is missing: this library was built without CUDA", name);
#endif
}

std::shared_ptr<Backend> make_backend(std::string_view name) {
  if (name == "cpu") return make_cpu_backend();
  if (name == "reference") return make_reference_backend();
  if (name.starts_with(kCudaPrefix)) return make_cuda(name);
  if (name.starts_with(kWebGpuPrefix)) return webgpu::make_backend(index_in(name, kWebGpuPrefix));
  bad_value("device: '{}' is unknown; use 'cpu', 'cuda', 'cuda:N', 'webgpu' or 'reference'", name);
}

}  // namespace

std::vector<std::string> device_names() {
  std::vector<std::string> names = {"cpu", "reference"};
#ifdef ENGRAM_WITH_CUDA
  for (const int index : usable_cuda_devices()) {
    if (index == 0) names.emplace_back("cuda");
    names.push_back(fmt::format("cuda:{}", index));
  }
#endif
  for (const std::string& name : webgpu::device_names()) names.push_back(name);
  return names;
}

std::shared_ptr<Backend> backend_named(std::string_view name) {
  if (name == "cuda") name = "cuda:0";
  if (name == "webgpu") name = "webgpu:0";
  // Never destroyed: a GPU's driver may be gone by the time static objects are.
  static auto* const backends = new std::map<std::string, std::shared_ptr<Backend>, std::less<>>;
  {
    const auto lock = brief_lock();
    if (const auto found = backends->find(name); found != backends->end()) return found->second;
  }
  // Starting a device is slow, so it happens outside the lock. If two threads race, one's is kept.
  const std::shared_ptr<Backend> made = make_backend(name);
  const auto lock = brief_lock();
  return backends->try_emplace(std::string(name), made).first->second;
}

std::unique_ptr<trellis::Search> new_trellis_search(Backend& backend, int bits, int width) {
  if (backend.name() == "cpu") return cpu::new_trellis_search(cpu::default_isa(), bits, width);
#ifdef ENGRAM_WITH_CUDA
  if (backend.place().memory == ENGRAM_MEMORY_CUDA)
    return new_cuda_trellis_search(backend, bits, width);
#endif
  bad_value("device: '{}' has no encoder; use 'cpu' or 'cuda'", backend.name());
}

}  // namespace engram
