#include "replaced.hpp"

#include <algorithm>

#include "graph.hpp"

namespace engram::ort {

ReplacedInitializers::ReplacedInitializers(const SessionOptions* options)
    : options_(copy_of(options)) {}

ReplacedInitializers::Options ReplacedInitializers::copy_of(const SessionOptions* options) {
  return {get<SessionOptions*>(CloneSessionOptions, options), ReleaseSessionOptions};
}

/// Nothing lists their names. But options refuse a second array under one of them.
bool ReplacedInitializers::has_input_of(const Node* node) const {
  float number = 0;
  const auto host = own(get<MemoryInfo*>(CreateCpuMemoryInfo, 0, 0), ReleaseMemoryInfo);
  const auto scalar = own(get<Value*>(CreateTensorWithDataAsOrtValue, host.get(), &number,
                                      sizeof number, nullptr, 0, kFloat32),
                          ReleaseValue);
  return std::ranges::any_of(inputs_of(node), [&](const ValueInfo* array) {
    if (array == nullptr) return false;
    const Options trial = copy_of(options_.get());
    return !succeeded(
        AddInitializer(trial.get(), get<Text>(GetValueInfoName, array), scalar.get()));
  });
}

}  // namespace engram::ort
