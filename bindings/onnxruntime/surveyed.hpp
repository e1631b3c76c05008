// The releases of ONNX Runtime whose schemas have been read, and on which the custom operators
// therefore need no checker. ONNX Runtime itself refuses an attribute that its schema lacks, and a
// kernel can ask by name for each one that the schema has.
#pragma once

#include <string_view>

#include "kernel.hpp"

namespace engram::ort {

bool is_surveyed(std::string_view release);

/// Throws if a node of such a release has an input, output or attribute that our kernel lacks.
void expect_known(const KernelInfo* node, const Operator& op);

}  // namespace engram::ort
