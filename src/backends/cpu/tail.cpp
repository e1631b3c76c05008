#include "backends/cpu/tail.hpp"

#include <algorithm>

#include "backends/cpu/targets.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/tail.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/sums-inl.hpp"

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
  for_each_vector(a.width, [&](int64_t i, auto count) HWY_ATTR {
    Floats conv = hn::Zero(kFloats);
    for (int32_t j = 0; j < tap_count; ++j) {
      const Floats input = load_floats<T>(inputs[j].value, i, count) * splat(inputs[j].scale);
      conv = hn::MulAdd(input, load_floats<float>(a.taps, j * a.tap_stride + i, count), conv);
    }
    const Floats memory = hn::MulAdd(splat(a.gate), load_floats<T>(a.value, i, count),
                                     tap_count > 0 ? silu_of(conv) : conv);
    store_floats<T>(load_floats<T>(a.hidden, i, count) + memory, a.out, i, count);
  });
}

template <class T>
HWY_FLATTEN void add_memory(const MemoryArgs& a) {
  constexpr int32_t kCommonTaps = 4;  // unrolled, with its inputs in registers
  if (a.tap_count != kCommonTaps) return add_memory_with<T>(a, a.tap_count, a.inputs);
  const TapInput inputs[kCommonTaps] = {a.inputs[0], a.inputs[1], a.inputs[2], a.inputs[3]};
  add_memory_with<T>(a, kCommonTaps, inputs);
}

TailKernels kernels(DType dtype) {
  return with_activation(dtype, []<class T>(T) {
    return TailKernels{&key_sums<T>, &sum_squares<T>, &add_memory<T>};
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
