#pragma once

#include <vector>

#include "layer/resident.hpp"

namespace engram::cli {

struct Stage {
  const char* name;
  double seconds;
};

/// One call of a layer on new sequences, which can be made again and again.
class Call {
 public:
  /// The ids are int64, (T) or (B,S). The layer outlives the call.
  Call(const Layer& layer, const Array& ids, Array hidden);

  /// The median time.
  double run(int repeats);

  /// Of the last run. Throws any fault that the device found in it.
  Array& output();
  Array& hidden() { return hidden_.fetch(); }

  /// Runs once more. float32, in the ids' shape plus (C).
  Array gates();

  /// Times each part through the public call that does it alone. The last is the whole.
  std::vector<Stage> stages();

 private:
  Batch batch() const;
  Activations activations() const { return {.hidden = hidden_.tensor(), .out = out_.tensor()}; }
  double apply_seconds(double prefetch_seconds) const;

  const Layer& layer_;
  Shape shape_;  // of the ids
  Resident ids_;
  Resident offsets_;  // that make (T) one sequence
  Resident out_;
  Resident hidden_;
};

}  // namespace engram::cli
