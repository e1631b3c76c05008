// EngramGate. A stream's key and query are read once, and its outputs written straight after.
#include "backends/cpu/operators.hpp"
#include "backends/cpu/targets.hpp"
#include "core/threads.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/op_gate.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/sums-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t kGrainElements = 16384;

/// Rows `begin` to `end` of the [tokens * streams, width] that the key is.
template <class T>
HWY_FLATTEN void gate_rows(const GateOp& op, int64_t begin, int64_t end) {
  const int64_t width = op.width;
  const auto row_of = [width](Address array, int64_t row) { return array.as<T>() + row * width; };
  float value_squares = 0;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t stream = row % op.streams;
    const T* key_scale = row_of(op.key_scale, stream);
    const T* query_scale = row_of(op.query_scale, stream);
    const GateSums sums = gate_sums<T, T>(
        row_of(op.key, row), row_of(op.query, row), width, [&](int64_t i, auto count) HWY_ATTR {
          return load_floats<T>(key_scale, i, count) * load_floats<T>(query_scale, i, count);
        });
    const float gate = gate_of(sums, static_cast<float>(width), op.epsilon);

    const T* value = row_of(op.value, row / op.streams);
    T* output = row_of(op.output, row);
    const auto write_output = [&](int64_t i, auto count) HWY_ATTR {
      store_floats<T>(load_floats<T>(value, i, count) * splat(gate), output, i, count);
    };
    if (!op.normed) {
      for_each_vector(width, write_output);
      continue;
    }
    if (row == begin || stream == 0) value_squares = sum_squares<T>(value, width);
    const float scale = norm_scale_of(gate, value_squares, static_cast<float>(width), op.epsilon);
    const T* conv_scale = row_of(op.conv_scale, stream);
    T* normed = row_of(op.normed, row);
    for_each_vector(width, [&](int64_t i, auto count) HWY_ATTR {
      const Floats scaled = load_floats<T>(value, i, count) * splat(scale);
      write_output(i, count);
      store_floats<T>(scaled * load_floats<T>(conv_scale, i, count), normed, i, count);
    });
  }
}

void gate(const GateOp& op, int threads) {
  const auto run = with_activation(op.dtype, []<class T>(T) { return &gate_rows<T>; });
  parallel_ranges(threads, op.tokens * op.streams, kGrainElements / op.width,
                  [&](int64_t begin, int64_t end) { run(op, begin, end); });
}

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
void engram::cpu::CpuOperators::gate(const GateOp& op, Queue queue) {
  ENGRAM_FOR_ISA(isa_, gate)(op, queue.threads);
}
#endif
