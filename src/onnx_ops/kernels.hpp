// The kernels of the six operators. The dense and packed forms share one.
//
// Arrays arrive contiguous, in the device's memory, and aligned for their element type only. An
// array with no elements arrives absent. Every size is at least 1, except that a dense hash or
// convolution may have no tokens and still a state to write, and a kernel of 1 has no history.
//
// Who checks what:
// - plan/ checks every shape, type and attribute.
// - run() checks that vocab_sizes are positive, and the indices under out_of_range="error",
//   fetching them from the device if it must. In a graph, the hash's kernel checks the sizes. The
//   caller may also vouch for them, so no size may make a kernel fail.
// - run() checks offsets that are on the host. A GPU checks Spans::offset_is_good for all of them
//   itself, before it uses any, and records a bad one as a fault. The hash then gives zeros and
//   pad_hash_state, as ONNX Runtime's contract says. The convolution gives NaN, and the state of
//   sequences without tokens.
//
// A state's past and present may be exactly one array. Otherwise no output overlaps any other
// array, though on WebGPU any of them may be parts of one buffer. Inputs may overlap each other.
#pragma once

#include "device/scratch.hpp"
#include "onnx_ops/math/conv.hpp"
#include "onnx_ops/math/gate.hpp"
#include "onnx_ops/math/gather.hpp"
#include "onnx_ops/math/hash.hpp"

namespace engram {

struct OperatorRun {
  Scratch& scratch;  // for any arrays that the kernels need
  Address faults;    // see FaultFlag; absent if every value has been checked
  Queue queue;
};

/// Any thread may use it. No method waits for the device, and each can be captured in a graph.
class OperatorKernels {
 public:
  virtual ~OperatorKernels() = default;

  virtual void hash(const HashOp& op, const OperatorRun& run) const = 0;
  virtual void gate(const GateOp& op, const OperatorRun& run) const = 0;
  virtual void gather(const GatherOp& op, const OperatorRun& run) const = 0;
  virtual void conv(const ConvOp& op, const OperatorRun& run) const = 0;
};

}  // namespace engram
