#pragma once

#include "layer/call.hpp"

namespace engram {

/// A call whose hash, fetch and projection run beside the caller's other work.
class Pending {
 public:
  Pending(std::shared_ptr<Layer> layer, const BatchArgs& args, std::shared_ptr<State> state,
          engram_stream stream);

  /// If the arguments are refused, the call stays pending.
  void apply(const Layer& layer, const ActivationArgs& args, engram_stream stream);

 private:
  /// Changes when the host can see that the batch's slots have.
  uint64_t stamp() const;
  void expect_slots_unwritten() const;

  std::optional<Call> call_;  // until it is applied
  uint64_t state_clock_ = 0;
  uint64_t stamp_ = 0;
};

}  // namespace engram
