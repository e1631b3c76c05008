// The kernels of the six operators. The dense and packed forms share one.
//
// Arrays arrive contiguous, in the device's memory, and aligned for their element type only. An
// array with no elements arrives absent. Every size is at least 1, except that a dense hash or
// convolution may have no tokens and still a state to write, and a kernel of 1 has no history.
//
// Who checks what:
// - ops/ checks every shape, type and attribute.
// - The runtime checks that vocab_sizes are positive, and the indices under out_of_range="error",
//   fetching them from the device if it must. No kernel reports anything.
// - The runtime checks offsets that are on the host. A GPU checks Spans::offset_is_good for all of
//   them itself, before it uses any. One bad offset makes the whole call give zeros in hash_ids or
//   output, and pad_hash_state or keep_conv_state for every sequence.
//
// A state's past and present may be exactly one array. Otherwise no output overlaps any other
// array, though on WebGPU any of them may be parts of one buffer. Inputs may overlap each other.
#pragma once

#include "device/memory.hpp"
#include "onnx_ops/math/conv.hpp"
#include "onnx_ops/math/gate.hpp"
#include "onnx_ops/math/gather.hpp"
#include "onnx_ops/math/hash.hpp"

namespace engram {

/// Like a Pass, it serves one call at a time, and the runtime orders its uses. So a kernel's
/// scratch is a Scratch member, and no method allocates for a size that it has seen. No method
/// waits for the device, and each can be captured in a graph. Its backend outlives it.
class Operators {
 public:
  virtual ~Operators() = default;

  virtual void hash(const HashOp& op, Queue queue) = 0;
  virtual void gate(const GateOp& op, Queue queue) = 0;
  virtual void gather(const GatherOp& op, Queue queue) = 0;
  virtual void conv(const ConvOp& op, Queue queue) = 0;
};

}  // namespace engram
