// Whether a table fits.
#pragma once

#include <string>

#include "table/options.hpp"

namespace engram {

/// What the process can still allocate: the machine's available memory, or less under the limit of
/// its control group or of any group above that. File cache counts as free. `root` stands for "/".
int64_t available_host_bytes(const std::string& root = "");

/// Throws ENGRAM_ERROR_MEMORY, with the sizes, unless `needed` fits. "auto" leaves a fifth of
/// what is free to the rest of the model. `memory` is "host memory", or the like.
void expect_room(int64_t needed, int64_t free, const std::string& memory,
                 const TableOptions& options);

}  // namespace engram
