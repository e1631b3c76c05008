// Runs a planned operator: checks the contents that a plan cannot see, brings the arrays to the
// device, and calls its kernel.
#pragma once

#include "device/context.hpp"
#include "onnx_ops/plan/plan.hpp"

namespace engram {

struct OperatorCall {
  const Results& results;
  Outputs outputs;
  const char* device;  // null: where the arrays are
  Backend& (*backend_named)(std::string_view name);
  int threads;  // 0: the default
  engram_stream stream;
};

/// What all operators on a device share. A fault that one records is thrown by a later one.
Context& operator_context(Backend& backend);

void run(const HashArgs& args, HashOp op, const OperatorCall& call);
void run(const GateArgs& args, GateOp op, const OperatorCall& call);
void run(const GatherArgs& args, GatherOp op, const OperatorCall& call);
void run(const ConvArgs& args, ConvOp op, const OperatorCall& call);

}  // namespace engram
