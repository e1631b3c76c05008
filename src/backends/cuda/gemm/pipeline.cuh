// The warp-specialized TMA pipelines of the sm90 kernels: producer warps load tiles into stages of
// shared memory, and consumer warpgroups multiply them by wgmma. The kernels are persistent, so the
// next tile's loads are under way during this one's epilogue.
//
// The weights and the activations have a pipeline each. The weights do not depend on the fetch
// kernel, so under programmatic dependent launch their stages fill while that still runs. All
// multiprocessors together hold over 20 MB, which is about what DRAM delivers in that time.
#pragma once

#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/gemm/tensor_map.hpp"
#include "backends/cuda/ptx/barrier.cuh"
#include "backends/cuda/ptx/cluster.cuh"
#include "backends/cuda/ptx/tma.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace engram::cuda {

/// A block's threads and their registers: consumer warpgroups, and then a producer warp for each
/// operand. A block has no more than it needs, which leaves room for blocks of the kernels before
/// and after it.
template <int kConsumerWarpgroups, int kLaunchRegisters, int kEachConsumer = kLaunchRegisters>
struct Roles {
  static constexpr int kConsumers = kConsumerWarpgroups;
  static constexpr int kRegisters = kLaunchRegisters;
  static constexpr int kConsumerRegisters = kEachConsumer;
  // Consumers can take registers from the producers, but only from a whole warpgroup.
  static constexpr bool kMovesRegisters = kConsumerRegisters > kRegisters;
  static constexpr int kProducerRegisters =
      kRegisters - kConsumers * (kConsumerRegisters - kRegisters);
  static constexpr int kThreads =
      kConsumers * kWarpgroup + (kMovesRegisters ? kWarpgroup : 2 * kWarp);
};

/// The shuffle tells the compiler that it is the same in all lanes. One branch that it takes for
/// divergent would move a mainloop's addresses out of the uniform registers that wgmma reads.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kWholeWarp, int(threadIdx.x / kWarp), 0);
}

struct PipelineBarriers {
  uint64_t full[kMaxStages];   // TMA has written the stage
  uint64_t empty[kMaxStages];  // every consumer warp has read it, with multicast in both blocks
};

/// One thread's position in an operand's pipeline: a stage, and the phase of its mbarriers. A copy
/// is a second position, such as one that trails behind to release stages.
class Pipeline {
 public:
  __device__ Pipeline(const TmaOperand& operand, bool multicast, PipelineBarriers& barriers,
                      uint32_t memory)
      : operand_(operand), multicast_(multicast), barriers_(barriers), memory_(memory) {}

  /// By one warp, before the cluster's first barrier.
  __device__ void init_barriers(int consumer_warps) const {
    const int stage = threadIdx.x % kWarp;
    if (stage >= operand_.stages) return;
    tma_prefetch_descriptor(&operand_.map);
    mbarrier_init(barriers_.full + stage, 1);
    mbarrier_init(barriers_.empty + stage, consumer_warps * (multicast_ ? 2 : 1));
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
    wait_empty();
    uint64_t* full = barriers_.full + stage_;
    mbarrier_arrive_expect_tx(full, operand_.tile_bytes);
    if (!multicast_) {
      tma_load_2d(address(), &operand_.map, k_block * kBlockKBytes, row, full, cache_hint);
    } else if (k_block % 2 == cluster_rank()) {  // the two blocks take turns
      tma_multicast_2d(address(), &operand_.map, k_block * kBlockKBytes, row, full, cache_hint);
    }
    advance();
  }

  /// After the last load. A block must outlive the other's arrivals at its mbarriers.
  __device__ void producer_tail() {
#pragma unroll 1
    for (int i = 0; multicast_ && i < operand_.stages; ++i, advance()) wait_empty();
  }

  __device__ void wait_full() const { mbarrier_wait(&barriers_.full[stage_], phase_); }

  /// By each consumer warp, once it has read the stage. It advances.
  __device__ void consumer_release() {
    const uint32_t lane = threadIdx.x % kWarp;
    mbarrier_arrive_if(
        lane <= uint32_t{multicast_},
        cluster_address(barriers_.empty, cluster_rank() ^ lane % 2) + stage_ * sizeof(uint64_t));
    advance();
  }

 private:
  __device__ void wait_empty() const { mbarrier_wait(&barriers_.empty[stage_], phase_ ^ 1); }

  const TmaOperand& operand_;
  bool multicast_;
  PipelineBarriers& barriers_;
  uint32_t memory_;
  int32_t stage_ = 0;
  uint32_t phase_ = 0;
};

/// A block's two pipelines, and its tiles.
template <class Roles>
class BlockPipelines {
 public:
  /// By the whole block. `memory` is aligned to 1024 bytes; the activations' stages come first.
  __device__ BlockPipelines(const Operands& operands, const uint8_t* memory)
      : operands_(operands),
        memory_(shared_address(memory)),
        producer_(warp_index() - kConsumerWarps) {
    if (producer_ == 0) weights().init_barriers(kConsumerWarps);
    if (producer_ == 1) activations().init_barriers(kConsumerWarps);
    operands.tiles.cluster() > 1 ? cluster_sync_barriers() : __syncthreads();
  }

  __device__ bool is_consumer() const { return producer_ < 0; }

  __device__ Pipeline activations() const {
    return {operands_.activations, operands_.tiles.multicast == Multicast::kActivations,
            barriers()[0], memory_};
  }
  __device__ Pipeline weights() const {
    const TmaOperand& before = operands_.activations;
    return {operands_.weights, operands_.tiles.multicast == Multicast::kWeights, barriers()[1],
            memory_ + before.stages * before.stage_bytes};
  }

  template <class Body>
  __device__ __forceinline__ void for_each_tile(const Body& body) const {
    const Tiles& tiles = operands_.tiles;
    const int shift = tiles.cluster() - 1;
#pragma unroll 1
    for (int32_t i = blockIdx.x >> shift; i < tiles.count(); i += gridDim.x >> shift) {
      body(tiles.at(i, cluster_rank()));
    }
  }

  /// By the consumers, first of all.
  __device__ void take_registers() const {
    if constexpr (Roles::kMovesRegisters) setmaxnreg_inc<Roles::kConsumerRegisters>();
  }

  /// By every warp that is no consumer. Loads all k-blocks of the block's tiles.
  __device__ void produce() const {
    if constexpr (Roles::kMovesRegisters) setmaxnreg_dec<Roles::kProducerRegisters>();
    if (threadIdx.x % kWarp != 0) return;
    if (producer_ == 0) produce_weights();
    if (producer_ == 1) produce_activations();
  }

 private:
  static constexpr int kConsumerWarps = Roles::kConsumers * kWarpgroup / kWarp;

  static __device__ PipelineBarriers* barriers() {
    __shared__ PipelineBarriers both[2];
    return both;
  }

  __device__ void produce_weights() const {
    const TmaOperand& operand = operands_.weights;
    const uint64_t hint = operands_.tiles.down == 1 ? evict_first() : evict_normal();
    // Only enough loads are in flight to keep DRAM busy. Any more would queue ahead of each load of
    // the fetch kernel and of the activations, and delay the first wgmma.
    Pipeline pipeline = weights();
    Pipeline oldest = pipeline;
    uint32_t loads = 0;
    int32_t under_way = 0;
    for_each_tile([&](Tile tile) {
#pragma unroll 1
      for (int32_t k_block = 0; k_block < operand.k_blocks; ++k_block, ++loads) {
        const int32_t most =
            loads < operand.stages ? operands_.first_in_flight : operands_.in_flight;
        if (under_way < most) {
          ++under_way;
        } else {
          oldest.wait_full();
          oldest.advance();
        }
        if (loads == operand.stages) pdl_wait();
        pipeline.producer_load(k_block, tile.output, hint);
      }
    });
    pipeline.producer_tail();
  }

  __device__ void produce_activations() const {
    const uint64_t hint = evict_normal();
    Pipeline pipeline = activations();
    pdl_wait();
    for_each_tile([&](Tile tile) {
#pragma unroll 1
      for (int32_t k_block = 0; k_block < operands_.activations.k_blocks; ++k_block) {
        pipeline.producer_load(k_block, tile.token, hint);
      }
    });
    pipeline.producer_tail();
  }

  const Operands& operands_;
  uint32_t memory_;
  int producer_;  // this warp's number among the producers; negative for a consumer
};

}  // namespace engram::cuda
