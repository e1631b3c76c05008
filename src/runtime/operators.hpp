// Runs a planned operator: checks the contents that a plan cannot see, brings the arrays to the
// device, and calls its kernel.
#pragma once

#include "onnx_ops/plan/plan.hpp"

namespace engram {

struct OperatorCall {
  const Results& results;
  Outputs outputs;
  const char* device;  // null: where the arrays are
  int threads;         // 0: the default
  engram_stream stream;
};

void run(const HashArgs& args, HashOp op, const OperatorCall& call);
void run(const GateArgs& args, GateOp op, const OperatorCall& call);
void run(const GatherArgs& args, GatherOp op, const OperatorCall& call);
void run(const ConvArgs& args, ConvOp op, const OperatorCall& call);

}  // namespace engram
