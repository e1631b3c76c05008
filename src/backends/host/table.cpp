#include "backends/host/table.hpp"

#include "base/threads.hpp"

namespace engram {
namespace {

void copy_stored(const RowSource& source, int64_t begin, int64_t end, uint8_t* out) {
  const RowView& view = *source.view;
  std::array<int64_t, kPlanes> bytes{};
  for (int p = 0; p < kPlanes; ++p) bytes[p] = plane_bytes(view.format, p);
  constexpr int64_t kRowsAhead = 8;
  for (int64_t i = begin; i < end; ++i) {
    if (const int64_t ahead = source.find(std::min(i + kRowsAhead, end - 1)); ahead >= 0) {
      __builtin_prefetch(view.row(ahead).plane[kCodes]);
    }
    const int64_t row = source.find(i);
    for (int p = 0; p < kPlanes && bytes[p] > 0; out += bytes[p++]) {
      row < 0 ? memset(out, 0, bytes[p]) : memcpy(out, view.row(row).plane[p], bytes[p]);
    }
  }
}

}  // namespace

void HostTableKernels::lookup(const Lookup& lookup, Queue queue) const {
  const RowFormat& format = lookup.source.view->format;
  const bool stored = lookup.dtype == DType::kU8;
  const int64_t bytes = stored ? row_bytes(format) : bytes_of(lookup.dtype, format.width);
  parallel_ranges(queue.threads, lookup.count, 128, [&](int64_t begin, int64_t end) {
    auto* out = (lookup.out + begin * bytes).as<uint8_t>();
    stored ? copy_stored(lookup.source, begin, end, out)
           : dequantize(lookup.source, begin, end, lookup.dtype, out);
  });
}

}  // namespace engram
