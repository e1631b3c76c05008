#include "backends/cpu/table/fetch.hpp"

#include "backends/cpu/simd/prefetch.hpp"
#include "backends/cpu/table/decode.hpp"

namespace engram::cpu {

void fetch_rows(Isa isa, const RowRequest& request, int64_t begin, int64_t end, DType dtype,
                void* out, float* buffer) {
  const RowView& view = *request.view;
  const RowFormat& format = view.format;
  const DecodeRow decode = row_decoder(isa, format.encoding);
  const Convert narrow = converter(isa, DType::kF32, dtype);
  const int64_t out_bytes = bytes_of(dtype, format.width);
  std::array<int64_t, kPlanes> bytes{};
  for (int p = 0; p < kPlanes; ++p) bytes[p] = plane_bytes(format, p);

  const auto start = [&](int64_t i) -> RowBytes {
    const int64_t id = request.gathered ? i : request.ids[i];
    if (!view.holds(id)) return {};
    const RowBytes row = view.row(id);
    for (int p = 0; p < kPlanes && bytes[p] > 0; ++p) prefetch_row(row.plane[p], bytes[p]);
    return row;
  };
  read_ahead(begin, end, start, [&](int64_t i, const RowBytes& row) {
    void* to = static_cast<uint8_t*>(out) + (i - begin) * out_bytes;
    if (row.plane[kCodes] == nullptr) {
      memset(to, 0, out_bytes);
    } else if (dtype == DType::kF32) {
      decode(format, row, static_cast<float*>(to));
    } else {
      decode(format, row, buffer);
      narrow(buffer, format.width, to);
    }
  });
}

}  // namespace engram::cpu
