#include "table/copy_rows.hpp"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "table/layout.hpp"

namespace engram {
namespace {

/// Rows between a prefetch and its use: enough to fill a core's miss buffers.
constexpr int64_t kLookAhead = 16;

#ifdef __SSE2__
/// Writes past the caches. The old lines then need not be read first, and a GPU copies from memory
/// about twice as fast as from lines that many cores hold.
void stream_row(const RowView& to, int64_t index, const RowBytes& from) {
  constexpr int64_t kVector = sizeof(__m128i);
  const RowBytes row = to.row(index);
  for (int p = 0; p < kPlanes && to.strides[p] > 0; ++p) {
    auto* target = const_cast<uint8_t*>(row.plane[p]);
    const int64_t bytes = to.strides[p];
    if (bytes % kVector != 0) {  // otherwise each row is as aligned as its plane
      memcpy(target, from.plane[p], bytes);
      continue;
    }
    for (int64_t at = 0; at < bytes; at += kVector) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(target + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from.plane[p] + at)));
    }
  }
}
void end_streaming() { _mm_sfence(); }
#else
constexpr auto stream_row = copy_row;
void end_streaming() {}
#endif

}  // namespace

int64_t copy_rows(const RowView& from, IntArray ids, const RowView& to, int64_t begin, int64_t end,
                  bool for_bus) {
  const auto prefetch = [&](int64_t i) {
    if (i < end && from.holds(ids[i])) prefetch_row(from, ids[i]);
  };
  int64_t held = 0;
  for (int64_t i = begin; i < begin + kLookAhead; ++i) prefetch(i);
  for (int64_t i = begin; i < end; ++i) {
    prefetch(i + kLookAhead);
    const int64_t id = ids[i];
    if (!from.holds(id)) continue;
    for_bus ? stream_row(to, i, from.row(id)) : copy_row(to, i, from.row(id));
    ++held;
  }
  if (for_bus) end_streaming();
  return held;
}

}  // namespace engram
