#include "backends/webgpu/onnx_ops/operators.hpp"

#include "backends/webgpu/fault_flag.hpp"

namespace engram::webgpu {

CheckedSpans::CheckedSpans(Commands& commands, const Spans& spans, const OperatorRun& run)
    : commands_(commands),
      spans_(spans),
      flag_(run.scratch.device(spans.offsets ? sizeof(uint32_t) : 0)) {
  if (!spans.offsets) return;
  commands.clear(flag_, sizeof(uint32_t));
  commands.kernel("onnx_ops/check_offsets")
      .bind("offsets", spans.offsets, spans.sequences + 1)
      .bind("faults", run.faults, sizeof(FaultWords))
      .bind("bad", flag_, sizeof(uint32_t))
      .set("tokens", spans.tokens)
      .run_threads(spans.sequences + 1);
}

Dispatch CheckedSpans::kernel(std::string_view name, std::initializer_list<Choice> choices) const {
  return commands_.kernel(name, choices)
      .bind("offsets", spans_.offsets, spans_.sequences + 1)
      .bind("bad", flag_, sizeof(uint32_t))
      .set("sequences", spans_.sequences)
      .set("dense_length", spans_.tokens / spans_.sequences);
}

}  // namespace engram::webgpu
