// The operators' kernels. `good` is what check_offsets wrote, or null for a call without offsets.
#pragma once

#include "backends/cuda/common/fault_record.hpp"
#include "backends/cuda/common/stream.hpp"
#include "onnx_ops/math/conv.hpp"
#include "onnx_ops/math/gate.hpp"
#include "onnx_ops/math/gather.hpp"
#include "onnx_ops/math/hash.hpp"

namespace engram::cuda {

/// An operator's arguments, with the verdict on its offsets.
template <class Op>
struct Checked : Op {
  const int32_t* good;

  ENGRAM_HD bool is_good() const { return good == nullptr || *good != 0; }
};

void check_offsets(const Spans& spans, int32_t* good, FaultRecord* faults, const Stream& stream);

/// With `faults`, it checks the sizes.
void ngram_hash(const Checked<HashOp>& op, FaultRecord* faults, const Stream& stream);

void conv_output(const Checked<ConvOp>& op, const Stream& stream);
void conv_state(const Checked<ConvOp>& op, const Stream& stream);

/// The fast paths return false, and launch nothing, for a call that they do not cover.
/// `with_state` does conv_state's work too, which needs a present that is not the past.
bool conv_output_by_packs(const Checked<ConvOp>& op, bool with_state, const Stream& stream);
bool conv_output_by_row_packs(const Checked<ConvOp>& op, bool with_state, const Stream& stream);
bool conv_output_by_rows(const ConvOp& op, const Stream& stream);
bool conv_output_and_state_in_registers(const Checked<ConvOp>& op, const Stream& stream);
bool conv_output_and_state_by_steps(const Checked<ConvOp>& op, const Stream& stream);
bool gather_rows(const GatherOp& op, const Stream& stream);

void gather_elements(const GatherOp& op, const Stream& stream);
void gate_values(const GateOp& op, const Stream& stream);

}  // namespace engram::cuda
