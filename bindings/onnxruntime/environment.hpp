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

  void append_provider(SessionOptions* options, const char* name) const;

 private:
  const EpDevice* device_of(const char* provider) const;

  std::unique_ptr<Env, decltype(ReleaseEnv)> handle_;
};

}  // namespace engram::ort
