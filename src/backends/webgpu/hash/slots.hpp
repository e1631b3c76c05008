// How kernels reach a state, which may be larger than a binding.
#pragma once

#include "backends/webgpu/hash/plan.hpp"
#include "base/function_ref.hpp"

namespace engram::webgpu {

/// For a kernel that includes hash/slot: calls `run` with each window of the slots bound; once,
/// with none, if there is no state.
void for_each_state_window(const Commands& commands, Dispatch& dispatch, const StateView& state,
                           FunctionRef<void()> run);

/// One side of a copy of slots.
struct SlotRows {
  StateView rows;           // absent for zeros
  bool is_scratch = false;  // a row for each record of the plan
};

/// Copies the SLOT of each of the plan's records to its COPY_SLOT.
void copy_slots(Commands& commands, const Plan& plan, int64_t records, const SlotRows& to,
                const SlotRows& from);

}  // namespace engram::webgpu
