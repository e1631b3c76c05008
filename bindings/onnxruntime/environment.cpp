#include "environment.hpp"

#include <dlfcn.h>

#include <filesystem>
#include <mutex>
#include <span>

#include "engram/tensor.hpp"

namespace engram::ort {
namespace {

/// Absolute, because ONNX Runtime takes any other path from its own folder.
std::filesystem::path own_file() {
  Dl_info info{};
  dladdr(reinterpret_cast<void*>(&own_file), &info);
  return std::filesystem::absolute(info.dli_fname);
}

}  // namespace

Environment::Environment() : handle_(get<Env*>(CreateEnv, kWarning, "FlashEngram"), ReleaseEnv) {}

const EpDevice* Environment::device_of(const char* provider) const {
  const EpDevice* const* devices = nullptr;
  const auto count = get<size_t>(GetEpDevices, handle(), &devices);
  for (const EpDevice* device : std::span(devices, count)) {
    if (std::string_view(EpDevice_EpName(device)) == provider) return device;
  }
  return nullptr;
}

void Environment::register_provider(const char* name) const {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (device_of(name) != nullptr) return;
  check(RegisterExecutionProviderLibrary(handle(), name, own_file().c_str()));
}

void Environment::append_provider(SessionOptions* options, const char* name,
                                  const char* flag) const {
  const EpDevice* device = device_of(name);
  if (device == nullptr) {
    throw Error(ENGRAM_ERROR_VALUE, std::string(name) + " is not registered: create the OrtEnv " +
                                        "before FlashEngram's library is loaded");
  }
  const char* one = "1";
  check(SessionOptionsAppendExecutionProvider_V2(options, handle(), &device, 1, &flag, &one,
                                                 flag == nullptr ? 0 : 1));
}

void add_provider(SessionOptions* options, const char* name, const char* flag) {
  // Two references in turn: if the program has no environment yet, the first one ends here and the
  // second call fails. To keep one would discard the settings that the program gives its own.
  Environment().register_provider(name);
  Environment().append_provider(options, name, flag);
}

}  // namespace engram::ort
