#include "backends/cpu/mixer/tail.hpp"

#include "backends/cpu/simd/prefetch.hpp"
#include "backends/cpu/simd/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/mixer/tail.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/silu-inl.hpp"
#include "backends/cpu/simd/sums-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

template <class T>
HWY_FLATTEN GateSums key_sums(const float* key, const void* query, const float* weight,
                              int64_t size) {
  return gate_sums<float, T>(key, query, size, [&](int64_t i, auto count) HWY_ATTR {
    return load_floats<float>(weight, i, count);
  });
}

/// By value, so that the compiler knows that a store changes none of the arguments.
template <class T>
HWY_INLINE void add_memory_with(const MemoryArgs a, int32_t tap_count, const TapInput* inputs) {
  const auto convolve = [&](int64_t i, auto count) HWY_ATTR {
    Floats sum = hn::Zero(kFloats);
    for (int32_t j = 0; j < tap_count; ++j) {
      const Floats input = load_floats<T>(inputs[j].value, i, count) * splat(inputs[j].scale);
      sum = hn::MulAdd(input, load_floats<float>(a.taps, j * a.tap_stride + i, count), sum);
    }
    // These arrive during the arithmetic, for the last step.
    prefetch_line(static_cast<const T*>(a.hidden) + i);
    prefetch_line(static_cast<const T*>(a.out) + i);
    return sum;
  };
  const auto add = [&](int64_t i, auto count, Floats convolved) HWY_ATTR {
    const Floats memory = hn::MulAdd(splat(a.gate), load_floats<T>(a.value, i, count), convolved);
    store_floats<T>(load_floats<T>(a.hidden, i, count) + memory, a.out, i, count);
  };
  for_each_activated(a.width, tap_count > 0, convolve, add);
}

template <class T>
HWY_FLATTEN void add_memory(const MemoryArgs& a) {
  constexpr int32_t kCommonTaps = 4;  // unrolled, with its inputs in registers
  if (a.tap_count != kCommonTaps) return add_memory_with<T>(a, a.tap_count, a.inputs);
  const TapInput inputs[kCommonTaps] = {a.inputs[0], a.inputs[1], a.inputs[2], a.inputs[3]};
  add_memory_with<T>(a, kCommonTaps, inputs);
}

template <class T>
HWY_FLATTEN void add_weighed(const WeighedArgs& args) {
  const WeighedArgs a = args;  // which no store can change
  for_each_vector(a.width, [&](int64_t i, auto count) HWY_ATTR {
    Floats factor = splat(a.gate);
    Floats value = load_floats<T>(a.value, i, count);
    if (a.offsets != nullptr) factor = factor + load_floats<float>(a.offsets, i, count);
    if (a.norm != nullptr) value = value * splat(a.scale) * load_floats<float>(a.norm, i, count);
    store_floats<T>(hn::MulAdd(factor, value, load_floats<T>(a.hidden, i, count)), a.out, i, count);
  });
}

template <class T>
HWY_FLATTEN void normalize_rows(const void* rows, int64_t row_count, int64_t width,
                                const float* weight, float epsilon, void* out) {
  for (int64_t first = 0; first < row_count * width; first += width) {
    const float squares = sum_squares<T>(static_cast<const T*>(rows) + first, width);
    const float scale = inverse_rms(squares, static_cast<float>(width), epsilon);
    for_each_vector(width, [&](int64_t i, auto count) HWY_ATTR {
      const Floats scaled = load_floats<T>(rows, first + i, count) * splat(scale);
      store_floats<T>(scaled * load_floats<float>(weight, first + i, count), out, first + i, count);
    });
  }
}

TailKernels kernels(DType dtype) {
  return with_activation(dtype, []<class T>(T) {
    return TailKernels{&key_sums<T>, &sum_squares<T>, &add_memory<T>, &add_weighed<T>,
                       &normalize_rows<T>};
  });
}

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
engram::cpu::TailKernels engram::cpu::tail_kernels(Isa isa, DType dtype) {
  return ENGRAM_FOR_ISA(isa, kernels)(dtype);
}
#endif
