#pragma once

#include "base/portable.hpp"
#include "engram/base.h"

namespace engram {

enum class DType : int32_t {
  kNone = ENGRAM_DTYPE_NONE,
  kF32 = ENGRAM_FLOAT32,
  kF16 = ENGRAM_FLOAT16,
  kBf16 = ENGRAM_BFLOAT16,
  kF64 = ENGRAM_FLOAT64,
  kBool = ENGRAM_BOOL,
  kI8 = ENGRAM_INT8,
  kU8 = ENGRAM_UINT8,
  kI16 = ENGRAM_INT16,
  kU16 = ENGRAM_UINT16,
  kI32 = ENGRAM_INT32,
  kU32 = ENGRAM_UINT32,
  kI64 = ENGRAM_INT64,
  kU64 = ENGRAM_UINT64,
  kE4M3 = ENGRAM_FLOAT8_E4M3FN,
  kE4M3Fnuz = ENGRAM_FLOAT8_E4M3FNUZ,
  kE5M2 = ENGRAM_FLOAT8_E5M2,
  kE5M2Fnuz = ENGRAM_FLOAT8_E5M2FNUZ,
  kE8M0 = ENGRAM_FLOAT8_E8M0,
  kI4 = ENGRAM_INT4,
  kU4 = ENGRAM_UINT4,
  kE2M1 = ENGRAM_FLOAT4_E2M1,
};

ENGRAM_HD constexpr int bits_of(DType dtype) {
  switch (dtype) {
    case DType::kNone: return 0;
    case DType::kI4:
    case DType::kU4:
    case DType::kE2M1: return 4;
    case DType::kF16:
    case DType::kBf16:
    case DType::kI16:
    case DType::kU16: return 16;
    case DType::kF32:
    case DType::kI32:
    case DType::kU32: return 32;
    case DType::kF64:
    case DType::kI64:
    case DType::kU64: return 64;
    default: return 8;
  }
}

ENGRAM_HD constexpr int64_t bytes_of(DType dtype, int64_t count = 1) {
  return ceil_div(count * bits_of(dtype), 8);
}

}  // namespace engram
