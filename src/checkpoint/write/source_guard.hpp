// Keeps an output from replacing or hiding a file of the checkpoint that it is made from.
#pragma once

#include <string>

namespace engram {

/// For an output that is no checkpoint. `source` is the checkpoint's path. Symbolic links are
/// followed, as they are when `output` is opened.
void expect_apart_from_source(const std::string& source, const std::string& output);

/// For a converted layer, which may lie beside its source as a further safetensors file.
void expect_fit_target(const std::string& source, const std::string& target);

}  // namespace engram
