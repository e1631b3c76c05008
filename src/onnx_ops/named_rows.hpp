// A gather from a host table that a kernel cannot read as it lies: the table may be larger than the
// GPU, so only the rows that the indices name are copied, still quantized.
#pragma once

#include "device/staging.hpp"
#include "onnx_ops/plan/plan.hpp"

namespace engram {

/// False also if that would copy no less than the whole table.
bool can_copy_named_rows(const GatherArgs& args, const GatherOp& op);

/// Arguments with the same result, whose row i is the one that index i names. op.indices is on the
/// host.
GatherArgs copy_named_rows(const GatherArgs& args, const GatherOp& op, Staging& staging,
                           int threads);

}  // namespace engram
