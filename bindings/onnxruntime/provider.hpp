// The plug-in as an execution provider for the CPU. It claims the nodes of operators() that
// it knows in full, and the gathers from tables, and no others. A profile shows its name on each
// node that it ran.
#pragma once

#include "inspector.hpp"

namespace engram::ort {

constexpr const char* kProviderName = "FlashEngramExecutionProvider";

std::unique_ptr<Inspector> new_provider(const SessionOptions* options, const Logger* logger);

}  // namespace engram::ort
