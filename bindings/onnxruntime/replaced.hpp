// The initializers that a program replaces with AddInitializer. ONNX Runtime applies those only
// after the providers have taken their nodes, and until then shows the model's own.
#pragma once

#include "abi.hpp"

namespace engram::ort {

class ReplacedInitializers {
 public:
  explicit ReplacedInitializers(const SessionOptions* options);

  bool has_input_of(const Node* node) const;

 private:
  using Options =
      std::unique_ptr<SessionOptions, std::remove_const_t<decltype(ReleaseSessionOptions)>>;

  static Options copy_of(const SessionOptions* options);

  Options options_;
};

}  // namespace engram::ort
