#pragma once

#include "backends/cpu/simd/isa.hpp"
#include "formats/rows.hpp"

namespace engram::cpu {

/// Dequantizes rows `begin` to `end` of a request that has ids or is gathered, into `out`:
/// [end - begin, width] of `dtype`. `buffer` has room for one row.
void fetch_rows(Isa isa, const RowRequest& request, int64_t begin, int64_t end, DType dtype,
                void* out, float* buffer);

}  // namespace engram::cpu
