// The search of formats/trellis_search.hpp. Costs are float16, two rows to a word, so that an edge
// takes three instructions for both; its value takes three more, for all of the block's rows. They
// stay exact enough because each row's least cost is taken off every few steps.
#include "backends/cuda/table/trellis_sweeps.hpp"

#include <cuda_fp16.h>

#include "backends/cuda/common/launch.cuh"

namespace engram::cuda {
namespace {

using trellis::kStates;
using trellis::Sweep;

constexpr int kLevelEvery = 4;  // steps

template <int kPairs>
struct alignas(4 * kPairs) Halves {
  __half2 pair[kPairs];

  static __device__ Halves all(float x) {
    Halves halves;
    for (__half2& two : halves.pair) two = __float2half2_rn(x);
    return halves;
  }

  __device__ __half& of(int row) { return reinterpret_cast<__half*>(pair)[row]; }

  __device__ void lower_to(const Halves& other) {
    for (int p = 0; p < kPairs; ++p) pair[p] = __hmin2(pair[p], other.pair[p]);
  }

  __device__ void lower_across_warp() {
    for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) {
      for (__half2& two : pair) two = __hmin2(two, __shfl_xor_sync(kWholeWarp, two, lanes));
    }
  }
};

/// trellis::value_of() in both halves, from its product. 0x6400 + n is the float16 of 1024 + n.
__device__ __forceinline__ __half2 value_twice(uint32_t product) {
  const __half sum = __ushort_as_half(__dp4a(product, 0x01010101U, 0x6400U));
  return __hfma2(__half2half2(sum), __float2half2_rn(trellis::kStep),
                 __float2half2_rn(trellis::kLeast - 1024 * trellis::kStep));
}

/// The index that came with the warp's least cost. Costs are not negative, so their bits order
/// them.
__device__ __forceinline__ uint32_t index_of_least(float cost, uint32_t index) {
  const uint32_t least = __reduce_min_sync(kWholeWarp, __float_as_uint(cost));
  return __reduce_min_sync(kWholeWarp, __float_as_uint(cost) == least ? index : UINT32_MAX);
}

template <int kBits, int kRows, int kThreads>
struct Block {
  static constexpr int kPairs = kRows / 2;
  static constexpr int kNodes = kStates >> kBits;
  static constexpr int kCodes = 1 << kBits;
  // A thread takes this many nodes that come from the same ones. They are kApart from each other,
  // which is at least 2, so that a warp writes whole sectors.
  static constexpr int kTaken = std::min({4, kCodes / 2, kNodes / kThreads});
  static constexpr int kApart = kCodes / kTaken;

  using Costs = Halves<kPairs>;

  Costs targets[trellis::kMostSteps];
  Costs warp_least[kThreads / kWarp];
  uint32_t starts[kRows];

  /// Gives the least of the costs that this thread wrote.
  static __device__ __forceinline__ Costs step(const Costs* before, Costs* after,
                                               const Costs& target, const Costs& level) {
    Costs least = Costs::all(INFINITY);
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < kNodes / kTaken; item += kThreads) {
      const uint32_t low = item / kApart;
      const uint32_t node = low * kCodes + item % kApart;
      Costs best[kTaken];
      for (Costs& costs : best) costs = Costs::all(INFINITY);
#pragma unroll 8
      for (uint32_t high = 0; high < kCodes; ++high) {
        const Costs from = before[high * (kNodes / kCodes) + low];
#pragma unroll
        for (uint32_t k = 0; k < kTaken; ++k) {
          const __half2 value =
              value_twice((high * kNodes + node + k * kApart) * trellis::kMultiplier);
          for (int p = 0; p < kPairs; ++p) {
            const __half2 error = __hsub2(value, target.pair[p]);
            best[k].pair[p] = __hmin2(best[k].pair[p], __hfma2(error, error, from.pair[p]));
          }
        }
      }
#pragma unroll
      for (int k = 0; k < kTaken; ++k) {
        for (int p = 0; p < kPairs; ++p) best[k].pair[p] = __hsub2(best[k].pair[p], level.pair[p]);
        after[node + k * kApart] = best[k];
        least.lower_to(best[k]);
      }
    }
    return least;
  }

  __device__ void go_forward(const Sweep& sweep, Costs* costs) {
    for (uint32_t node = threadIdx.x; node < kNodes; node += kThreads) {
      Costs first;
      for (int row = 0; row < kRows; ++row) {
        first.of(row) = __float2half(sweep.is_trial || node == starts[row] ? 0 : INFINITY);
      }
      costs[node] = first;
    }
    __syncthreads();
    Costs level = Costs::all(0);
    for (int t = 0; t < sweep.steps; ++t, costs += kNodes) {
      Costs least = step(costs, costs + kNodes, targets[t], level);
      const bool levels = t % kLevelEvery == 0;
      if (levels) {
        least.lower_across_warp();
        if (threadIdx.x % kWarp == 0) warp_least[threadIdx.x / kWarp] = least;
      }
      __syncthreads();
      level = levels ? warp_least[threadIdx.x % (kThreads / kWarp)] : Costs::all(0);
      if (levels) level.lower_across_warp();
    }
  }

  /// By one warp, for one row. Gives the node at the cut.
  __device__ uint32_t go_back(const Sweep& sweep, Costs* costs, int row, uint32_t seam,
                              uint8_t* codes) {
    const uint32_t lane = threadIdx.x % kWarp;
    costs += sweep.steps * kNodes;
    float least = INFINITY;
    uint32_t best = 0;
    const auto consider = [&](float cost, uint32_t node) {
      if (cost < least) least = cost, best = node;
    };
    for (uint32_t node = lane; node < kNodes && !sweep.closes_ring; node += kWarp) {
      consider(__half2float(costs[node].of(row)), node);
    }
    uint32_t node = sweep.closes_ring ? seam : index_of_least(least, best);
    uint32_t at_cut = node;
    for (int t = sweep.steps - 1; t >= (sweep.is_trial ? sweep.cut : 0); --t) {
      costs -= kNodes;
      if (t < sweep.cut && lane == 0 && codes != nullptr) codes[sweep.first + t] = node % kCodes;
      least = INFINITY;
      for (uint32_t state = lane * kNodes + node; state < kStates; state += kWarp * kNodes) {
        const float error = trellis::value_of(state) - __half2float(targets[t].of(row));
        consider(fmaf(error, error, __half2float(costs[state / kCodes].of(row))), state / kCodes);
      }
      node = index_of_least(least, best);
      if (t == sweep.cut) at_cut = node;
    }
    return at_cut;
  }

  __device__ void search(const SweepArgs& args, int64_t first_row) {
    const int width = args.ring.width();
    Costs* costs = static_cast<Costs*>(args.costs) +
                   int64_t{blockIdx.x} * (args.ring.most_steps() + 1) * kNodes;
    const int row = threadIdx.x / kWarp;
    const int64_t at = (first_row + row) * width;
    const bool exists = first_row + row < args.rows;
    uint32_t seam = 0;
    for (Sweep sweep = args.ring.trial();; sweep = args.ring.after(sweep)) {
      for (int t = threadIdx.x % kWarp; t < sweep.steps && row < kRows; t += kWarp) {
        targets[t].of(row) = __float2half(exists ? args.values[at + (sweep.first + t) % width] : 0);
      }
      go_forward(sweep, costs);
      if (row < kRows) {
        const uint32_t node = go_back(sweep, costs, row, seam, exists ? args.codes + at : nullptr);
        if (threadIdx.x % kWarp == 0) starts[row] = node;
        if (sweep.is_trial) seam = node;
      }
      __syncthreads();
      if (sweep.closes_ring) return;
    }
  }
};

template <int kBits, int kRows = sweep_shape(kBits).rows, int kThreads = sweep_shape(kBits).threads,
          int kBlocksEach = sweep_shape(kBits).blocks_each>
__global__ void __launch_bounds__(kThreads, kBlocksEach)
    sweep_kernel(const __grid_constant__ SweepArgs args) {
  __shared__ Block<kBits, kRows, kThreads> block;
  pdl_wait();
  for (int64_t row = blockIdx.x * kRows; row < args.rows; row += gridDim.x * kRows) {
    block.search(args, row);
  }
}

}  // namespace

void sweep_rings(const SweepArgs& args, int blocks, const Stream& stream) {
  constexpr void (*kKernels[])(SweepArgs) = {sweep_kernel<2>, sweep_kernel<3>, sweep_kernel<4>,
                                             sweep_kernel<5>, sweep_kernel<6>, sweep_kernel<7>,
                                             sweep_kernel<8>};
  launch(kKernels[args.bits - 2], {unsigned(blocks), unsigned(sweep_shape(args.bits).threads)},
         stream, args);
}

}  // namespace engram::cuda
