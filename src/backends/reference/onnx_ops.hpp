#pragma once

#include <memory>

#include "onnx_ops/kernels.hpp"

namespace engram::reference {

std::unique_ptr<Operators> new_operators();

}  // namespace engram::reference
