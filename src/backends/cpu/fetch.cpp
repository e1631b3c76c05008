#include "backends/cpu/fetch.hpp"

#include <algorithm>

#include "backends/cpu/decode.hpp"
#include "backends/cpu/prefetch.hpp"

namespace engram::cpu {

// Each row is a miss in every cache and in the TLB, so this many are on their way at any time.
constexpr int64_t kRowsAhead = 16;

// Of a longer row, the hardware reads the rest ahead by itself.
constexpr int64_t kBytesAhead = 512;

void fetch_rows(Isa isa, const RowRequest& request, int64_t begin, int64_t end, DType dtype,
                void* out, float* buffer) {
  const RowView& view = *request.view;
  const RowFormat& format = view.format;
  const DecodeRow decode = row_decoder(isa, format.encoding);
  const Convert narrow = converter(isa, DType::kF32, dtype);
  const int64_t out_bytes = bytes_of(dtype, format.width);
  std::array<int64_t, kPlanes> bytes_ahead{};
  for (int p = 0; p < kPlanes; ++p) bytes_ahead[p] = std::min(plane_bytes(format, p), kBytesAhead);

  std::array<RowBytes, kRowsAhead> coming;  // null codes for a row that the view does not hold
  const auto start = [&](int64_t i) {
    const int64_t id = request.gathered ? i : request.ids[i];
    RowBytes& row = coming[i % kRowsAhead];
    row = view.holds(id) ? view.row(id) : RowBytes{};
    for (int p = 0; p < kPlanes && row.plane[p] != nullptr && bytes_ahead[p] > 0; ++p) {
      prefetch_bytes(row.plane[p], bytes_ahead[p]);
    }
  };

  for (int64_t i = begin; i < std::min(begin + kRowsAhead, end); ++i) start(i);
  auto* to = static_cast<uint8_t*>(out);
  for (int64_t i = begin; i < end; ++i, to += out_bytes) {
    const RowBytes row = coming[i % kRowsAhead];
    if (i + kRowsAhead < end) start(i + kRowsAhead);
    if (row.plane[kCodes] == nullptr) {
      memset(to, 0, out_bytes);
    } else if (dtype == DType::kF32) {
      decode(format, row, reinterpret_cast<float*>(to));
    } else {
      decode(format, row, buffer);
      narrow(buffer, format.width, to);
    }
  }
}

}  // namespace engram::cpu
