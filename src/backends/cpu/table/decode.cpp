// Compiles the formats' vector forms, for each instruction set.
#include "backends/cpu/table/decode.hpp"

#include "backends/cpu/simd/targets.hpp"
#include "formats/encoding.hpp"
#include "formats/registry.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/table/decode.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/simd/codes-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace engram::cpu::HWY_NAMESPACE {
namespace {

#undef ENGRAM_FOR_CPU
#define ENGRAM_FOR_CPU ENGRAM_FULL_VECTORS
#include "formats/encodings-inl.hpp"

template <class Traits>
HWY_FLATTEN void decode(const RowFormat& format, const RowBytes& row, float* out) {
  int i = 0;
#if ENGRAM_FOR_CPU
  i = static_cast<int>(Traits::decode_vectors(format, row, {out, format.scale}));
#endif
  for (; i < format.width; ++i) out[i] = formats::decode_element<Traits>(format, row, i);
}

template <class From, class To>
HWY_FLATTEN void convert(const void* from, int64_t size, void* to) {
  if constexpr (std::is_same_v<From, To>) {
    memcpy(to, from, size * sizeof(To));
  } else {
    for_each_vector(size, [&](int64_t i, auto count) HWY_ATTR {
      store_floats<To>(load_floats<From>(from, i, count), to, i, count);
    });
  }
}

RowDecoder row_decoder(Encoding encoding) {
  RowDecoder decoder = entry_of(encoding).decode;
  formats::with_table_rows(encoding, [&]<class Traits>(Traits) { decoder = &decode<Traits>; });
  return decoder;
}

Convert converter(DType from, DType to) {
  return with_activation(from == DType::kF32 ? to : from, [&]<class T>(T) {
    if (from == to) return &convert<T, T>;
    return from == DType::kF32 ? &convert<float, T> : &convert<T, float>;
  });
}

}  // namespace
}  // namespace engram::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace engram::cpu {

RowDecoder row_decoder(Isa isa, Encoding encoding) {
  return ENGRAM_FOR_ISA(isa, row_decoder)(encoding);
}

Convert converter(Isa isa, DType from, DType to) {
  return ENGRAM_FOR_ISA(isa, converter)(from, to);
}

}  // namespace engram::cpu
#endif
