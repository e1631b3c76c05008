#pragma once

#include "onnx_ops/kernels.hpp"

namespace engram::reference {

const OperatorKernels& operator_kernels();

}  // namespace engram::reference
