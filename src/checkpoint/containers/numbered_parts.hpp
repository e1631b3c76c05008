// Safetensors files with names like model-00002-of-00005.safetensors. A variant has its word before
// the numbers in transformers (model.ema-00002-...), and after them in diffusers.
#pragma once

#include "checkpoint/containers/folder.hpp"

namespace engram {

bool is_numbered_part(const std::string& name);

/// Those of `names` that differ from the part `name` only in their number.
Names parts_like(const std::string& name, const Names& names);

/// Throws if `names` has some parts of a set, but not all. Only an index can tell that a missing
/// part has none of the tensors that a layer may do without, such as a scale.
void expect_whole_sets(const std::string& folder, const Names& names);

}  // namespace engram
