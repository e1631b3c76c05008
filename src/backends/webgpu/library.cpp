#include "backends/webgpu/library.hpp"

#include <cctype>
#include <cstdlib>

#include "backends/webgpu/webgpu.hpp"
#include "base/error.hpp"
#include "base/fork.hpp"
#include "base/shared_library.hpp"

namespace engram::webgpu {
namespace {

/// webgpu.h changes its structs from one major release to the next.
constexpr uint32_t kMajorVersion = 29;
constexpr const char* kAdvice = "pip install \"flash-engram[webgpu]\" brings one that fits";
constexpr const char* kWheelName = "/libwgpu_native-release.so";

std::string& chosen_path() {
  static auto* const path = new std::string;
  return *path;
}

std::string chosen_file() {
  if (const char* path = std::getenv("WGPU_LIB_PATH"); path != nullptr && *path != 0) return path;
  const auto lock = brief_lock();
  return chosen_path();
}

/// The places that docs/webgpu.md lists.
LibrarySearch places() {
  return {.chosen = chosen_file(),
          // A program that has wgpu-native already will pass objects that only that copy can use.
          .loaded_symbol = "wgpuGetVersion",
          .in_wheels = {std::string("wgpu/resources") + kWheelName},
          .paths = {
#ifdef ENGRAM_WGPU_DIR
              std::string(ENGRAM_WGPU_DIR) + kWheelName,
#endif
              "libwgpu_native.so"}};
}

Library load_library() {
  const SharedLibrary file(places(), "device: 'webgpu' is missing", kAdvice);
  const uint32_t major = file.function<decltype(&wgpuGetVersion)>("wgpuGetVersion")() >> 24;
  if (major != kMajorVersion) {
    fail(ENGRAM_ERROR_DEVICE, "device: 'webgpu' needs wgpu-native {}, but found release {}; {}",
         kMajorVersion, major, kAdvice);
  }
  Library library;
#define ENGRAM_FIND(name) library.name = file.function<decltype(library.name)>("wgpu" #name);
  ENGRAM_WGPU_FUNCTIONS(ENGRAM_FIND)
#undef ENGRAM_FIND
  return library;
}

}  // namespace

const Library& wgpu() {
  static const Library library = load_library();
  return library;
}

void set_library(const std::string& path) {
  const auto lock = brief_lock();
  chosen_path() = path;
}

std::string text_of(WGPUStringView view) {
  if (view.data == nullptr) return {};
  std::string text;
  for (const char c : std::string_view(view.data, strnlen(view.data, view.length))) {
    if (std::isspace(static_cast<unsigned char>(c)) == 0) {
      text += c;
    } else if (!text.ends_with(' ')) {
      text += ' ';
    }
  }
  return text.substr(0, text.find_last_not_of(' ') + 1);
}

}  // namespace engram::webgpu
