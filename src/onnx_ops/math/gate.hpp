// EngramGate. With gate = gate_of(sums), output = gate * value, and
// normed = norm_scale_of(gate, ...) * value * conv_scale: each is rounded once, at the end.
#pragma once

#include "base/dtype.hpp"
#include "base/gate.hpp"

namespace engram {

/// Every array is of `dtype`: float32, bfloat16 or float16.
struct GateOp {
  int64_t tokens = 0;
  int64_t streams = 0;
  int64_t width = 0;
  DType dtype = DType::kNone;
  float epsilon = 0;

  Address key;          // [tokens, streams, width]
  Address query;        // like key
  Address value;        // [tokens, width]
  Address key_scale;    // [streams, width]
  Address query_scale;  // [streams, width]
  Address conv_scale;   // [streams, width], exactly with `normed`

  Address output;  // like key
  Address normed;  // like key, optional
};

}  // namespace engram
