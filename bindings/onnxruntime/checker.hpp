// A provider that claims no node. It looks at a session's nodes for the custom operators, whose
// kernels cannot list their own attributes.
#pragma once

#include "inspector.hpp"

namespace engram::ort {

constexpr const char* kCheckerName = "FlashEngramCheckExecutionProvider";

std::unique_ptr<Inspector> new_checker(const SessionOptions* options, const Logger* logger);

/// Whether a checker has looked at the nodes of `op` in the session that `node` is in. Throws if it
/// found one that our kernel does not know in full.
bool was_checked(const KernelInfo* node, const Operator& op);

}  // namespace engram::ort
