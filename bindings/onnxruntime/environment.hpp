// ONNX Runtime's environment, in which providers are registered.
#pragma once

#include "abi.hpp"

namespace engram::ort {

/// A reference to the one that the process has. Where it has none, a new one ends with this object.
class Environment {
 public:
  Environment();

  Env* handle() const { return handle_.get(); }

  /// Registers this library as the provider of that name, unless there is one.
  void register_provider(const char* name) const;

  /// `flag`, if any, names an option of the provider that is to be 1.
  void append_provider(SessionOptions* options, const char* name, const char* flag = nullptr) const;

 private:
  const EpDevice* device_of(const char* provider) const;

  std::unique_ptr<Env, decltype(ReleaseEnv)> handle_;
};

/// Registers a provider of this library in the program's environment, and appends it.
void add_provider(SessionOptions* options, const char* name, const char* flag = nullptr);

}  // namespace engram::ort
