// The plug-in's options. ONNX Runtime keeps a provider's among the session's configuration entries,
// so they can be given either way.
#pragma once

#include <optional>
#include <string>

#include "abi.hpp"

namespace engram::ort {

struct Settings {
  explicit Settings(const SessionOptions* options);
  explicit Settings(const KernelInfo* node);

  int32_t threads = 0;
  std::optional<std::string> table;
  bool only_tables = false;  // the provider leaves all other nodes to the custom operators

 private:
  /// Frees the entries.
  explicit Settings(KeyValuePairs* configuration);
};

}  // namespace engram::ort
