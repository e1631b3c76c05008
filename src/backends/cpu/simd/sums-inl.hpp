// The sums of the gate, for the layer and for the operator. Compiled once for each target.
#if defined(ENGRAM_CPU_SUMS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef ENGRAM_CPU_SUMS_INL
#undef ENGRAM_CPU_SUMS_INL
#else
#define ENGRAM_CPU_SUMS_INL
#endif

#include "backends/cpu/simd/vectors-inl.hpp"
#include "base/gate.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {

/// weight(i, count) gives the product of the two norms' weights.
template <class Key, class Query, class Weight>
HWY_INLINE GateSums gate_sums(const void* keys, const void* queries, int64_t size,
                              const Weight& weight) {
  Floats key_squares = hn::Zero(kFloats);
  Floats query_squares = hn::Zero(kFloats);
  Floats products = hn::Zero(kFloats);
  for_each_vector(size, [&](int64_t i, auto count) HWY_ATTR {
    const Floats key = load_floats<Key>(keys, i, count);
    const Floats query = load_floats<Query>(queries, i, count);
    key_squares = hn::MulAdd(key, key, key_squares);
    query_squares = hn::MulAdd(query, query, query_squares);
    products = hn::MulAdd(key * weight(i, count), query, products);
  });
  return {sum_lanes(key_squares), sum_lanes(query_squares), sum_lanes(products)};
}

template <class T>
HWY_FLATTEN float sum_squares(const void* values, int64_t size) {
  Floats squares = hn::Zero(kFloats);
  for_each_vector(size, [&](int64_t i, auto count) HWY_ATTR {
    const Floats value = load_floats<T>(values, i, count);
    squares = hn::MulAdd(value, value, squares);
  });
  return sum_lanes(squares);
}

}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
