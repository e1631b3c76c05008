// Rows of a table as they are stored, for sending to another rank.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/table/copy_rows.hpp"

namespace engram::cuda {
namespace {

// One thread for each unit of the result, so that a row's reads and all writes are coalesced.
template <class Unit>
__global__ void copy_rows_kernel(const __grid_constant__ CopyRowsArgs args) {
  pdl_wait();
  const int64_t units =
      (args.sizes[kCodes] + args.sizes[kScales] + args.sizes[kBiases]) / int64_t{sizeof(Unit)};
  for_each_item(args.count * units, [&](int64_t item) {
    const int64_t id = args.ids[item / units];
    int64_t at = item % units * int64_t{sizeof(Unit)};
    int plane = kCodes;
    while (at >= args.sizes[plane]) at -= args.sizes[plane++];
    Unit unit{};
    if (id >= args.first_row && id - args.first_row < args.rows) {
      const uint8_t* row = args.planes[plane] + (id - args.first_row) * args.sizes[plane];
      unit = *reinterpret_cast<const Unit*>(row + at);
    }
    reinterpret_cast<Unit*>(args.to)[item] = unit;
  });
}

}  // namespace

void copy_rows(const CopyRowsArgs& args, const Stream& stream) {
  int64_t bytes = 0;
  bool wide = all_aligned(16, args.to);
  for (int p = 0; p < kPlanes; ++p) {
    bytes += args.count * args.sizes[p];
    wide = wide && all_aligned(16, args.planes[p], args.sizes[p]);
  }
  launch(wide ? copy_rows_kernel<uint4> : copy_rows_kernel<uint8_t>,
         grid_over(wide ? bytes / 16 : bytes, stream), stream, args);
}

}  // namespace engram::cuda
