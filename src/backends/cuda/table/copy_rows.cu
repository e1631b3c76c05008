// Rows of a table as they are stored, for sending to another rank.
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/table/kernels.hpp"

namespace engram::cuda {
namespace {

struct Args : LookupArgs {
  int64_t sizes[kPlanes];
  bool marks_bad_ids;
};

// One thread for each unit of the result, so that a row's reads and all writes are coalesced.
template <class Unit>
__global__ void copy_rows_kernel(const __grid_constant__ Args args) {
  pdl_wait();
  const int64_t units =
      (args.sizes[kCodes] + args.sizes[kScales] + args.sizes[kBiases]) / int64_t{sizeof(Unit)};
  for_each_item(args.count * units, [&](int64_t item) {
    const int64_t i = item / units;
    int64_t at = item % units * int64_t{sizeof(Unit)};
    const int64_t row = args.find(i, at == 0);
    int plane = kCodes;
    while (at >= args.sizes[plane]) at -= args.sizes[plane++];
    Unit unit{};
    if (row >= 0) {
      unit = *reinterpret_cast<const Unit*>(args.planes[plane] + row * args.strides[plane] + at);
    } else if (row == kBadRow && (args.marks_bad_ids || args.held.holds(args.ids[i]))) {
      memset(&unit, 0xFF, sizeof unit);
    }
    static_cast<Unit*>(args.out)[item] = unit;
  });
}

}  // namespace

void copy_rows(const LookupArgs& lookup, bool marks_bad_ids, const Stream& stream) {
  Args args{lookup, {}, marks_bad_ids};
  bool wide = all_aligned(16, args.out);
  for (int p = 0; p < kPlanes; ++p) {
    args.sizes[p] = plane_bytes(args.format, p);
    wide = wide && all_aligned(16, args.planes[p], args.sizes[p]);
  }
  const int64_t bytes = args.count * row_bytes(args.format);
  launch(wide ? copy_rows_kernel<uint4> : copy_rows_kernel<uint8_t>,
         grid_over(wide ? bytes / 16 : bytes, stream), stream, args);
}

}  // namespace engram::cuda
