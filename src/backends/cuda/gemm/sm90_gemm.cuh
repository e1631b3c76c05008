// Hopper's GEMM of two operands of one type, 16-bit or FP8.
//
// A tile is 64 tokens (M) for each consumer warpgroup by up to kN outputs. TMA loads both operands,
// and wgmma reads both from shared memory. The instruction always takes 64 by kN: past a smaller
// tile it reads the next stage, into accumulators that the epilogue drops. So with few tokens,
// where the time is that of reading the weights once, each multiprocessor can take an equal share.
//
// FP8 tensor cores add with about 13 bits and truncate. So the sums start from zero every few
// k-blocks, and are then promoted: added to a second set of accumulators by ordinary float32
// arithmetic.
#pragma once

#include "backends/cuda/gemm/pipeline.cuh"
#include "backends/cuda/gemm/sm90_epilogue.cuh"

namespace engram::cuda {

/// The k-blocks from one promotion to the next. With one, promoting takes a tenth of the time. Two
/// keep even sums of one sign within bfloat16's bounds. A pipeline needs more stages than this.
constexpr int kPromotedBlocks = 2;

/// A consumer has kN / 2 accumulators and 32 more registers; for FP8 or to sum gates, up to twice
/// the accumulators. A launch must have room for one instruction's.
template <class Operand, int kN, int kWarpgroups, bool kSumsGates>
constexpr auto sm90_gemm_roles() {
  if constexpr (!std::is_same_v<Operand, E4M3> && !kSumsGates) {
    return Roles<kWarpgroups, round_up(kN / 2 + 32, 8)>{};
  } else if constexpr (kN == 128) {
    return Roles < kWarpgroups, kWarpgroups == 1 ? 96 : 120, 160 > {};
  } else {
    return Roles<2, 168, 232>{};
  }
}

/// A consumer thread.
template <class Operand, class T, int kN, bool kSumsGates, int kWarpgroups>
class Sm90GemmConsumer {
 public:
  __device__ Sm90GemmConsumer(const Sm90GemmArgs& args, Pipeline weights, Pipeline activations)
      : args_(args), weights_(weights), activations_(activations) {
    if (kFp8 && warpgroup() == 1) pass_turn();
  }

  __device__ __forceinline__ void make(Tile tile) {
    TileEpilogue epilogue(args_, tile, warp_);
    Accumulators acc;
    if constexpr (kFp8) {
      promoting_mainloop(acc);
    } else {
      mainloop(acc, epilogue);
    }
    epilogue.run(acc);
  }

 private:
  static constexpr bool kFp8 = std::is_same_v<Operand, E4M3>;
  using TileEpilogue = Epilogue<T, kN, kFp8, kSumsGates>;
  using Accumulators = float[kN / 2];

  __device__ int warpgroup() const { return warp_ / 4; }
  __device__ int32_t k_blocks() const { return args_.operands.activations.k_blocks; }

  // Two warpgroups take turns at the tensor cores, so that one multiplies while the other promotes.
  // Left alone, they would do each at the same time.
  __device__ void await_turn() const {
    if (kWarpgroups == 2) named_barrier_sync<2 * kWarpgroup>(1 + warpgroup());
  }
  __device__ void pass_turn() const {
    if (kWarpgroups == 2) named_barrier_arrive<2 * kWarpgroup>(2 - warpgroup());
  }

  __device__ __forceinline__ void wait_full() const {
    weights_.wait_full();
    activations_.wait_full();
  }

  /// Issues the wgmmas of a full stage, and advances.
  __device__ __forceinline__ void multiply(Accumulators& acc, bool accumulates) {
    const uint64_t a =
        smem_descriptor(activations_.address() + warpgroup() * kWgmmaM * kBlockKBytes);
    const uint64_t b = smem_descriptor(weights_.address());
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBlockKBytes; k += kWgmmaKBytes) {
      wgmma_ss<Operand, kN>(acc, a + k / kDescriptorBytes, b + k / kDescriptorBytes,
                            accumulates || k > 0);
    }
    wgmma_commit();
    weights_.advance();
    activations_.advance();
  }

  /// The oldest stages that this warp has not yet released.
  __device__ __forceinline__ void release() {
    used_weights_.consumer_release();
    used_activations_.consumer_release();
  }

  /// One k-block's wgmmas run while the next one's are issued, so a stage is released one turn
  /// late.
  __device__ __forceinline__ void mainloop(Accumulators& acc, TileEpilogue& epilogue) {
    fence_operand(acc);
    wait_full();
    multiply(acc, false);
    epilogue.during_first_wgmmas();
#pragma unroll 1
    for (int32_t k_block = 1; k_block < k_blocks(); ++k_block) {
      wait_full();
      multiply(acc, true);
      wgmma_wait<1>();
      release();
    }
    epilogue.during_last_wgmmas();
    wgmma_wait<0>();
    fence_operand(acc);
    release();
  }

  __device__ __forceinline__ void promoting_mainloop(Accumulators& acc) {
    Accumulators partial = {};  // or its registers would count as in use during the epilogue too
#pragma unroll
    for (float& sum : acc) sum = 0;
    wait_full();
#pragma unroll 1
    for (int32_t k_block = 0; k_block < k_blocks();) {
      const int32_t end = min(k_block + kPromotedBlocks, k_blocks());
      fence_operand(partial);
      if (kWarpgroups == 1) wait_full();
      await_turn();
      multiply(partial, false);
#pragma unroll 1
      while (++k_block < end) {
        wait_full();
        multiply(partial, true);
        wgmma_wait<1>();
        release();
      }
      pass_turn();
      // Not after the promotion, where the other warpgroup's turn would be too short to hide it.
      if (kWarpgroups == 2 && k_block < k_blocks()) wait_full();
      wgmma_wait<0>();
      fence_operand(partial);
      release();
#pragma unroll
      for (int i = 0; i < kN / 2; ++i) acc[i] += partial[i];
    }
  }

  const Sm90GemmArgs& args_;
  Pipeline weights_;
  Pipeline activations_;
  Pipeline used_weights_ = weights_;
  Pipeline used_activations_ = activations_;
  int warp_ = warp_index();
};

template <class Operand, class T, int kN, bool kSumsGates, class Roles>
__global__ void __maxnreg__(Roles::kRegisters)
    sm90_gemm_kernel(const __grid_constant__ Sm90GemmArgs args) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // 1. Prologue: initialize the mbarriers.
  const BlockPipelines<Roles> pipelines(args.operands, memory);

  // 2. Producer warps: issue the TMA loads, and end.
  if (!pipelines.is_consumer()) return pipelines.produce();

  // 3. Consumer warpgroups: for each tile, the mainloop over K, and the epilogue.
  pipelines.take_registers();
  Sm90GemmConsumer<Operand, T, kN, kSumsGates, Roles::kConsumers> consumer(
      args, pipelines.weights(), pipelines.activations());
  pdl_wait();
  pipelines.for_each_tile([&](Tile tile) { consumer.make(tile); });
}

}  // namespace engram::cuda
