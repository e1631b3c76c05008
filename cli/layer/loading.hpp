#pragma once

#include <string>

#include "commands/commands.hpp"
#include "engram/engram.hpp"
#include "formats/array.hpp"

namespace engram::cli {

/// "auto" is CUDA if there is one, and else the CPU.
std::string resolve_device(const std::string& name);

std::vector<Overlay> load_overlays(const std::vector<std::string>& paths);

/// Shows progress while the table is copied.
Layer load_layer(const LayerOptions& options);

/// "qwen4_exp layer 1 on cpu, bfloat16, fp8 table on host"
std::string describe(const Layer& layer);

/// A hidden state for ids of this shape, in the layer's type.
Array zero_hidden(const Layer& layer, const Shape& ids);

/// The same with seeded values. They are small, so that they do not drown the memory term when the
/// sum is rounded; the gate normalises them.
Array random_hidden(const Layer& layer, const Shape& ids, uint32_t seed);

}  // namespace engram::cli
