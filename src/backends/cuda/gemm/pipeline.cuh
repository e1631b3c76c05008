// The warp-specialized TMA pipelines of the sm90 kernels: producer warps load tiles into stages of
// shared memory, and consumer warps multiply them by wgmma.
//
// The weights and the activations have a pipeline each. The weights do not depend on the fetch
// kernel, so under programmatic dependent launch their stages fill while that still runs. All
// multiprocessors together hold over 20 MB, which is about what DRAM delivers in that time.
#pragma once

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/gemm/tensor_map.hpp"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/tma.cuh"

namespace engram::cuda {

constexpr int kProducerWarps = 2;  // one for the weights, one for the activations

struct PipelineBarriers {
  uint64_t full[kMaxStages];   // TMA has written the stage
  uint64_t empty[kMaxStages];  // every consumer warp has read it
};

/// One thread's position in an operand's pipeline: a stage, and the phase of its mbarriers. A copy
/// is a second position, such as one that trails behind to release stages.
class Pipeline {
 public:
  __device__ Pipeline(const TmaOperand& operand, PipelineBarriers& barriers, uint32_t memory)
      : operand_(operand), barriers_(barriers), memory_(memory) {}

  /// By one warp, before a __syncthreads().
  __device__ void init_barriers(int consumer_warps) const {
    const int stage = threadIdx.x % kWarp;
    if (stage >= operand_.stages) return;
    tma_prefetch_descriptor(&operand_.map);
    mbarrier_init(barriers_.full + stage, 1);
    mbarrier_init(barriers_.empty + stage, consumer_warps);
    fence_proxy_async();
  }

  /// Of the stage, in shared memory.
  __device__ uint32_t address() const { return memory_ + stage_ * operand_.stage_bytes; }

  __device__ void advance() {
    if (++stage_ < operand_.stages) return;
    stage_ = 0;
    phase_ ^= 1;
  }

  /// Waits until the stage is empty, starts a TMA load into it, and advances.
  __device__ void producer_load(int32_t k_block, int32_t row, uint64_t cache_hint) {
    mbarrier_wait(&barriers_.empty[stage_], phase_ ^ 1);
    uint64_t* full = barriers_.full + stage_;
    mbarrier_arrive_expect_tx(full, operand_.tile_bytes);
    tma_load_2d(address(), &operand_.map, k_block * kBlockKBytes, row, full, cache_hint);
    advance();
  }

  __device__ void wait_full() const { mbarrier_wait(&barriers_.full[stage_], phase_); }

  /// By each consumer warp, once it has read the stage. It advances.
  __device__ void consumer_release() {
    __syncwarp();
    mbarrier_arrive_lane0(barriers_.empty + stage_, threadIdx.x % kWarp);
    advance();
  }

 private:
  const TmaOperand& operand_;
  PipelineBarriers& barriers_;
  uint32_t memory_;
  int32_t stage_ = 0;
  uint32_t phase_ = 0;
};

/// A block's two pipelines. Its first warps are the consumers, and the next kProducerWarps the
/// producers.
class BlockPipelines {
 public:
  /// By the whole block. `memory` is aligned to 1024 bytes; the activations' stages come first.
  __device__ BlockPipelines(const Operands& operands, const uint8_t* memory, int consumer_warps)
      : operands_(operands),
        memory_(shared_address(memory)),
        // The shuffle tells the compiler that the value is warp-uniform.
        producer_(__shfl_sync(kWholeWarp, int(threadIdx.x / kWarp), 0) - consumer_warps) {
    if (producer_ == 0) weights().init_barriers(consumer_warps);
    if (producer_ == 1) activations().init_barriers(consumer_warps);
    __syncthreads();
  }

  __device__ bool is_consumer() const { return producer_ < 0; }

  __device__ Pipeline activations() const {
    return {operands_.activations, barriers()[0], memory_};
  }
  __device__ Pipeline weights() const {
    const TmaOperand& before = operands_.activations;
    return {operands_.weights, barriers()[1], memory_ + before.stages * before.stage_bytes};
  }

  /// By every warp that is no consumer. Loads all k-blocks of the block's tiles.
  __device__ void produce(int32_t first_output, int32_t first_token) const {
    if (threadIdx.x % kWarp != 0) return;
    if (producer_ == 0) produce_weights(first_output);
    if (producer_ == 1) produce_activations(first_token);
  }

 private:
  static __device__ PipelineBarriers* barriers() {
    __shared__ PipelineBarriers both[2];
    return both;
  }

  __device__ void produce_weights(int32_t first_output) const {
    const uint64_t hint = evict_first();
    // Only enough loads are in flight to keep DRAM busy. Any more would queue ahead of each load of
    // the fetch kernel and of the activations, and delay the first wgmma.
    Pipeline pipeline = weights();
    Pipeline oldest = pipeline;
    for (int32_t k_block = 0; k_block < operands_.weights.k_blocks; ++k_block) {
      if (k_block == operands_.weights.stages) pdl_wait();
      if (k_block >= operands_.in_flight) {
        oldest.wait_full();
        oldest.advance();
      }
      pipeline.producer_load(k_block, first_output, hint);
    }
  }

  __device__ void produce_activations(int32_t first_token) const {
    const uint64_t hint = evict_normal();
    pdl_wait();
    Pipeline pipeline = activations();
    for (int32_t k_block = 0; k_block < operands_.activations.k_blocks; ++k_block) {
      pipeline.producer_load(k_block, first_token, hint);
    }
  }

  const Operands& operands_;
  uint32_t memory_;
  int producer_;  // this warp's number among the producers; negative for a consumer
};

}  // namespace engram::cuda
