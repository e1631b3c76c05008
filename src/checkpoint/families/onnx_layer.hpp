// Finds the layer in an ONNX graph by following each value from the ids to the layer's output:
//
//   NGramHashMapping -> Gather -> MatMul, MatMul -> EngramGate -> CausalConvWithState -> Add, Add
//
// Only nodes that keep the values and their order may lie between these, and the mask of padding.
// Any other is refused by name.
#pragma once

#include "checkpoint/containers/onnx.hpp"

namespace engram {

struct OnnxMixer {
  const OnnxNode& key;  // the projections
  const OnnxNode& value;
  const OnnxNode& gate;
  const OnnxNode& conv;
};

// The first two also match the table's file alone.
const OnnxNode& match_hash(const Container& container);
const OnnxNode& match_gather(const Container& container);
OnnxMixer match_mixer(const Container& container);

}  // namespace engram
