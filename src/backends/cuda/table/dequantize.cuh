// A block's dequantization of some rows of a table.
//
// Rows are random, so this is bound by latency. A block first finds its rows, a thread for each,
// and then all of its threads read them, several pieces at a time.
#pragma once

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/table/kernels.hpp"
#include "backends/cuda/table/read_rows.cuh"
#include "table/overlay_index.hpp"

namespace engram::cuda {

constexpr int kRowThreads = 256;
constexpr int kMostRows = kRowThreads / 2;  // of a block
constexpr int kRowBlocksEach = 4;           // for each multiprocessor, before blocks take more rows

/// Three places are left for the blocks that check the batch.
inline int rows_in_block(int64_t count, const Stream& stream) {
  constexpr int kFewestRows = 8;
  return clamp(ceil_div(count, kRowBlocksEach * stream.multiprocessors - 3), kFewestRows,
               kMostRows);
}

template <class Traits>
bool supports_eights(const RowArgs& args) {
  return args.view_rows > 0 && all_aligned(8, args.format.width, args.format.group) &&
         all_aligned(Traits::kAlignment, args.planes[kCodes], args.strides[kCodes]) &&
         all_aligned(16, args.out);
}

/// For a missing row it gives bytes that may be read, with an id that the table has.
__device__ __forceinline__ RowBytes bytes_of_row(const RowArgs& table, int64_t place) {
  const int64_t row = place >= 0 ? place : 0;
  RowBytes bytes;
  bytes.id = place >= 0 ? table.id_at(place) : 0;
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) bytes.plane[p] = table.planes[p] + row * table.strides[p];
  return bytes;
}

__device__ __forceinline__ void write_piece(const RowArgs& args, int64_t piece,
                                            const Floats<8>& x) {
  switch (args.dtype) {
    case DType::kBf16: return write_eight(static_cast<Bf16*>(args.out) + 8 * piece, x);
    case DType::kF16: return write_eight(static_cast<F16*>(args.out) + 8 * piece, x);
    case DType::kF32: return write_eight(static_cast<float*>(args.out) + 8 * piece, x);
    default: static_cast<uint2*>(args.out)[piece] = encode_e4m3(x);
  }
}

template <class Traits, int kInFlight, bool kMayBeBad>
__device__ void copy_by_eight(const RowArgs& args, const int64_t* rows, int64_t first, int count) {
  const RowFormat& format = args.format;
  const unsigned row_pieces = format.width / 8;
  const unsigned pieces = count * row_pieces;
  for (unsigned start = threadIdx.x; start < pieces; start += kInFlight * kRowThreads) {
    Floats<8> x[kInFlight];
    bool held[kInFlight];
    // Pieces past the end and missing rows read something valid, so that no branch parts the loads.
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const unsigned piece = min(start + j * kRowThreads, pieces - 1);
      const int64_t row = rows[piece / row_pieces];
      held[j] = row >= 0;
      x[j] = read_eight<Traits>(format, bytes_of_row(args, row), piece % row_pieces * 8);
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const unsigned piece = start + j * kRowThreads;
      if (piece >= pieces) break;
      Floats<8> values = held[j] ? x[j] * format.scale : Floats<8>{};
      if (kMayBeBad && !held[j] && rows[piece / row_pieces] == kBadRow) values = values * NAN;
      write_piece(args, first * row_pieces + piece, values);
    }
  }
}

template <class Traits>
__device__ void copy_by_one(const RowArgs& args, const int64_t* rows, int64_t first, int count) {
  const RowFormat& format = args.format;
#pragma unroll 1
  for (int i = threadIdx.x; i < count * format.width; i += kRowThreads) {
    const int64_t row = rows[i / format.width];
    const float x = row < 0 ? (row == kBadRow ? NAN : 0.0F)
                            : formats::decode_element<Traits>(format, bytes_of_row(args, row),
                                                              i % format.width);
    write_float(args.dtype, args.out, first * format.width + i, x);
  }
}

/// The sum is rounded by itself, as on every backend, and not fused with the decoder's product.
__device__ __forceinline__ float patched(const RowPatch& patch, float base, float value) {
  return patch.replaces ? value : __fadd_rn(base, value);
}

/// A warp writes one row again, as the overlay changes it. `at` is its first element in the output.
template <class Traits>
__device__ void patch_row(const RowArgs& args, bool by_eight, int64_t place, int64_t at,
                          RowPatch patch) {
  const RowFormat& format = args.format;
  const RowBytes bytes = bytes_of_row(args, place);
  const int step = by_eight ? 8 : 1;
#pragma unroll 1
  for (int i = threadIdx.x % kWarp * step; i < format.width; i += kWarp * step) {
    if (!by_eight) {
      const float base = formats::decode_element<Traits>(format, bytes, i);
      write_float(args.dtype, args.out, at + i, patched(patch, base, patch.values[i]));
      continue;
    }
    const Floats<8> values = Floats<8>::read(patch.values + i);
    Floats<8> x = read_eight<Traits>(format, bytes, i) * format.scale;
#pragma unroll
    for (int j = 0; j < 8; ++j) x[j] = patched(patch, x[j], values[j]);
    write_piece(args, (at + i) / 8, x);
  }
}

/// The last threads have the least to copy, so they look in the overlay: the very last for row 0.
__device__ __forceinline__ int probed_row() { return kRowThreads - 1 - threadIdx.x; }

/// The table's overlay as it is now. A kernel loads it first, beside its ids. Only one thread does,
/// so that the block agrees on it.
__device__ __forceinline__ uint64_t load_overlay(const RowArgs& args) {
  return args.overlay != nullptr && probed_row() == 0 ? *args.overlay : 0;
}

/// Writes rows `first` to `first + count` of the call. `rows` is in shared memory, and is read
/// after a barrier. It has their places in the view, kNoRow for zeros, and if kMayBeBad, kBadRow
/// for NaN.
///
/// An overlay has few of a call's rows. So all are written as the table has them, while the values
/// of those few are on their way to L2, and then those are written again.
template <class Traits, bool kMayBeBad>
__device__ __forceinline__ void dequantize_block(const RowArgs& args, bool by_eight,
                                                 const int64_t* rows, int64_t first, int count,
                                                 uint64_t loaded_overlay) {
  __shared__ uint64_t overlay;
  if (probed_row() == 0) overlay = loaded_overlay;
  __syncthreads();

  const int width = args.format.width;
  __shared__ const float* patch_values[kMostRows];
  __shared__ bool patch_replaces[kMostRows];
  if (const int row = probed_row(); overlay != 0 && row < count) {
    RowPatch patch;
    if (rows[row] >= 0) {
      const OverlayIndex index = OverlayIndex::unpack(overlay);
      const int64_t id = args.id_at(rows[row]);
      patch = index.find(id, *index.filter_word(id), width);
    }
    patch_values[row] = patch.values;
    patch_replaces[row] = patch.replaces;
    constexpr int kInSector = 8;
#pragma unroll 1
    for (int i = 0; patch.values != nullptr && i < min(width, 8 * kWarp); i += kInSector)
      prefetch(patch.values + i);
  }

  constexpr int kInFlight = Traits::kInFlight;
  if (kInFlight > 1 && by_eight && count * width <= 8 * kRowThreads) {
    copy_by_eight<Traits, 1, kMayBeBad>(args, rows, first, count);
  } else if (by_eight) {
    copy_by_eight<Traits, kInFlight, kMayBeBad>(args, rows, first, count);
  } else {
    copy_by_one<Traits>(args, rows, first, count);
  }

  if (overlay == 0) return;
  __syncthreads();
  // Neighbouring rows go to different warps.
  constexpr int kWarps = kRowThreads / kWarp;
  const auto row_of = [](int lane) {
    return lane * kWarps + static_cast<int>(threadIdx.x / kWarp);
  };
  const int own = row_of(threadIdx.x % kWarp);
  unsigned lanes = __ballot_sync(kWholeWarp, own < count && patch_values[own] != nullptr);
  for (; lanes != 0; lanes &= lanes - 1) {
    const int row = row_of(__ffs(lanes) - 1);
    patch_row<Traits>(args, by_eight, rows[row], (first + row) * width,
                      {patch_values[row], patch_replaces[row]});
  }
}

}  // namespace engram::cuda
