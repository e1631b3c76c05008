#include "backends/cuda/nvml.hpp"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <set>
#include <sstream>

#include "base/error.hpp"
#include "base/fork.hpp"
#include "base/shared_library.hpp"

namespace engram::cuda {
namespace {

/// Marks a thread that is inside NVML. A child that is forked meanwhile finds NVML's spin lock held
/// for good, so there this throws.
class Visit {
 public:
  Visit() {
    const auto lock = brief_lock();
    if (visitors_ > 0 && generation_ != fork_generation()) {
      fail(ENGRAM_ERROR_DEVICE, "NVML was in use when this process was forked");
    }
    generation_ = fork_generation();
    ++visitors_;
  }
  ~Visit() {
    const auto lock = brief_lock();
    --visitors_;
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;

 private:
  static inline int visitors_ = 0;
  static inline uint32_t generation_ = 0;
};

/// The few calls that are needed, since PyPI's toolkit has no nvml.h. Each gives 0 for success.
class Nvml {
 public:
  Nvml() : started_(call("nvmlInit_v2")) {}
  ~Nvml() {
    if (started_) stop_();
  }
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;

  template <class... Args>
  bool call(const char* name, Args... args) const {
    return library_.function<int (*)(Args...)>(name)(args...) == 0;
  }

 private:
  Visit visit_;
  SharedLibrary library_{{.paths = {"libnvidia-ml.so.1"}}, "NVML", ""};
  int (*stop_)() = library_.function<int (*)()>("nvmlShutdown");
  bool started_;
};

/// Nothing if a GPU is too old or is divided by MIG, which CUDA numbers in a way of its own.
std::optional<std::vector<std::string>> uuids_of_gpus(int least_major) {
  const Nvml nvml;
  int version = 0;
  unsigned count = 0;
  if (!nvml.call("nvmlSystemGetCudaDriverVersion_v2", &version) ||
      version / 1000 < CUDART_VERSION / 1000 || !nvml.call("nvmlDeviceGetCount_v2", &count)) {
    return {};
  }
  std::vector<std::string> uuids;
  for (unsigned i = 0; i < count; ++i) {
    void* gpu = nullptr;
    int major = 0;
    int minor = 0;
    unsigned mig = 0;
    unsigned pending_mig = 0;
    std::array<char, 96> uuid{};
    if (!nvml.call("nvmlDeviceGetHandleByIndex_v2", i, &gpu) ||
        !nvml.call("nvmlDeviceGetCudaComputeCapability", gpu, &major, &minor) ||
        major < least_major ||
        (nvml.call("nvmlDeviceGetMigMode", gpu, &mig, &pending_mig) && mig != 0) ||
        !nvml.call("nvmlDeviceGetUUID", gpu, uuid.data(), unsigned{uuid.size()})) {
      return {};
    }
    uuids.emplace_back(uuid.data());
  }
  return uuids;
}

/// Nothing for a list that is more than distinct numbers, or distinct whole UUIDs.
std::optional<int> count_visible(const std::vector<std::string>& uuids) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  if (visible == nullptr) return uuids.size();
  const bool by_uuid = std::string_view(visible).starts_with("GPU-");
  std::set<std::string> unused;
  for (size_t i = 0; i < uuids.size(); ++i) unused.insert(by_uuid ? uuids[i] : std::to_string(i));
  std::istringstream list(visible);
  for (std::string entry; std::getline(list, entry, ',') && entry != "-1";) {
    if (unused.erase(entry) == 0) return {};
  }
  return uuids.size() - unused.size();
}

}  // namespace

std::optional<int> count_without_starting_cuda(int least_major) {
  try {
    const auto uuids = uuids_of_gpus(least_major);
    return uuids ? count_visible(*uuids) : std::nullopt;
  } catch (const Error&) {
    return {};  // NVML is missing, or cannot be used
  }
}

}  // namespace engram::cuda
