// Rings of tiles in shared memory, which Hopper's copy engine fills and products drain.
//
// The weights need nothing from the fetch, so their ring fills while that still runs. All
// multiprocessors together hold over 20 MB, which is about what the memory delivers in that time.
#pragma once

#include "backends/cuda/gemm/kernels.hpp"
#include "backends/cuda/ptx/wgmma.cuh"

namespace engram::cuda {

constexpr int kFeeders = 2;  // warps: one for the weights, one for the rows

struct RingBarriers {
  uint64_t full[kMostStages];
  uint64_t free[kMostStages];
};

/// One thread's place in a ring.
class Ring {
 public:
  __device__ Ring(const Tiles& tiles, RingBarriers& barriers, uint32_t memory)
      : tiles_(tiles), barriers_(barriers), memory_(memory) {}

  /// By one warp, before a barrier of the block.
  __device__ void open(int readers) const {
    const int stage = threadIdx.x % kWarp;
    if (stage >= tiles_.stages) return;
    asm volatile("prefetch.tensormap [%0];" ::"l"(&tiles_.map));
    asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(shared_address(barriers_.full + stage)));
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barriers_.free + stage)),
                 "r"(readers));
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }

  __device__ uint32_t address() const { return memory_ + stage_ * tiles_.stage_bytes; }

  __device__ void advance() {
    if (++stage_ < tiles_.stages) return;
    stage_ = 0;
    round_ ^= 1;
  }

  /// Waits until the stage is free, starts a copy into it, and advances.
  __device__ void fill(int32_t line, int32_t row, uint64_t cache_policy) {
    await(barriers_.free[stage_], round_ ^ 1);
    const uint32_t full = shared_address(barriers_.full + stage_);
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(full),
                 "r"(tiles_.tile_bytes)
                 : "memory");
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(address()),
        "l"(&tiles_.map), "r"(line * kLineBytes), "r"(row), "r"(full), "l"(cache_policy)
        : "memory");
    advance();
  }

  __device__ void await_full() const { await(barriers_.full[stage_], round_); }

  /// By each warp that reads, once it is through with the stage. It advances.
  __device__ void release() {
    __syncwarp();
    asm volatile(
        "{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
            shared_address(barriers_.free + stage_)),
        "r"(threadIdx.x % kWarp)
        : "memory");
    advance();
  }

 private:
  /// A new barrier counts as having ended a round 1.
  static __device__ void await(const uint64_t& barrier, uint32_t round) {
    // NOLINTNEXTLINE(bugprone-infinite-loop): the instruction sets it
    for (uint32_t ended = 0; ended == 0;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(ended)
          : "r"(shared_address(&barrier)), "r"(round)
          : "memory");
    }
  }

  const Tiles& tiles_;
  RingBarriers& barriers_;
  uint32_t memory_;
  int32_t stage_ = 0;
  uint32_t round_ = 0;
};

/// A block's two rings. Its first warps read them, and the next kFeeders feed them.
class Rings {
 public:
  /// By the whole block. `memory` is aligned to eight lines; the rows' ring comes first in it.
  __device__ Rings(const Factors& factors, const uint8_t* memory, int readers)
      : factors_(factors),
        memory_(shared_address(memory)),
        // The shuffle tells the compiler that a warp's lanes agree.
        feeder_(__shfl_sync(kWholeWarp, int(threadIdx.x / kWarp), 0) - readers) {
    if (feeder_ == 0) weights().open(readers);
    if (feeder_ == 1) rows().open(readers);
    __syncthreads();
  }

  __device__ bool reads() const { return feeder_ < 0; }

  __device__ Ring rows() const { return {factors_.rows, barriers()[0], memory_}; }
  __device__ Ring weights() const {
    const Tiles& before = factors_.rows;
    return {factors_.weights, barriers()[1], memory_ + before.stages * before.stage_bytes};
  }

  /// By every warp that does not read.
  __device__ void feed(int32_t first_row, int32_t first_token) const {
    if (threadIdx.x % kWarp != 0) return;
    if (feeder_ == 0) feed_weights(first_row);
    if (feeder_ == 1) feed_rows(first_token);
  }

 private:
  static __device__ RingBarriers* barriers() {
    __shared__ RingBarriers both[2];
    return both;
  }

  __device__ void feed_weights(int32_t first_row) const {
    const uint64_t policy = evict_first();
    // Only enough tiles are under way to keep the memory busy. Any more would stand in front of
    // each load of the fetch and of the rows.
    Ring ring = weights();
    Ring oldest = ring;
    for (int32_t line = 0; line < factors_.weights.lines; ++line) {
      if (line == factors_.weights.stages) pdl_wait();
      if (line >= factors_.in_flight) {
        oldest.await_full();
        oldest.advance();
      }
      ring.fill(line, first_row, policy);
    }
  }

  __device__ void feed_rows(int32_t first_token) const {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    pdl_wait();
    Ring ring = rows();
    for (int32_t line = 0; line < factors_.rows.lines; ++line) ring.fill(line, first_token, policy);
  }

  const Factors& factors_;
  uint32_t memory_;
  int feeder_;
};

}  // namespace engram::cuda
