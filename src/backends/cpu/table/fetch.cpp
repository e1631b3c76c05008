#include "backends/cpu/table/fetch.hpp"

#include "backends/cpu/simd/prefetch.hpp"
#include "backends/cpu/table/decode.hpp"

namespace engram::cpu {

void CpuTable::dequantize(const RowSource& source, int64_t begin, int64_t end, DType dtype,
                          void* out) const {
  // One row in float32, on its way to a 16-bit type. Only an unusually wide one needs the heap.
  constexpr int32_t kWidestOnStack = 4096;
  const RowView& view = *source.view;
  alignas(kCacheLine) std::array<float, kWidestOnStack> on_stack;
  std::vector<float> on_heap(view.format.width > kWidestOnStack ? view.format.width : 0);
  float* buffer = on_heap.empty() ? on_stack.data() : on_heap.data();
  const RowFormat& format = view.format;
  const RowDecoder decode = row_decoder(isa_, format.encoding);
  const Convert narrow = converter(isa_, DType::kF32, dtype);
  const int64_t out_bytes = bytes_of(dtype, format.width);
  std::array<int64_t, kPlanes> bytes{};
  for (int p = 0; p < kPlanes; ++p) bytes[p] = plane_bytes(format, p);

  const OverlayIndex& overlay = source.overlay.index;
  const auto start = [&](int64_t i) -> RowBytes {
    const RowBytes row = source.row(i);
    if (row.plane[kCodes] == nullptr) return row;
    for (int p = 0; p < kPlanes && bytes[p] > 0; ++p) prefetch_row(row.plane[p], bytes[p]);
    if (overlay) __builtin_prefetch(overlay.filter_word(row.id));
    return row;
  };
  read_ahead(begin, end, start, [&](int64_t i, const RowBytes& row) {
    void* to = static_cast<uint8_t*>(out) + (i - begin) * out_bytes;
    if (row.plane[kCodes] == nullptr) {
      memset(to, 0, out_bytes);
      return;
    }
    float* values = dtype == DType::kF32 ? static_cast<float*>(to) : buffer;
    decode(format, row, values);
    if (overlay) overlay.apply(row.id, format.width, values);
    if (dtype != DType::kF32) narrow(buffer, format.width, to);
  });
}

}  // namespace engram::cpu
