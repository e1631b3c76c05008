#pragma once

#include "backends/interface/backend.hpp"
#include "backends/webgpu/commands.hpp"

namespace engram::webgpu {

/// Dequantizes rows of a request that has ids or is gathered. `rows` says which of the call's rows
/// these are; request.ids and `out` begin with the first of them, and fit a window.
void look_up(Commands& commands, const LayerConstants& layer, Address faults,
             const RowRequest& request, Window rows, Address out);

/// See Backend::copy_rows.
void copy_stored_rows(Device& device, const RowView& view, IntArray ids, int64_t count, Address to);

}  // namespace engram::webgpu
