// Hopper's mixed-input GEMM (W8A16): FP8 weights, dequantized in registers, by 16-bit activations.
//
// wgmma takes only its A operand from registers, so A and B are swapped: the weights are A, and a
// block makes 256 outputs (M) for up to 128 tokens (N). While the tensor cores work on one half of
// a k-block, the four consumer warpgroups dequantize the other. A fifth warpgroup has the producer
// warps, and gives most of its registers to the consumers.
#include "backends/cuda/common/codes.cuh"
#include "backends/cuda/gemm/kernels.hpp"
#include "backends/cuda/gemm/pipeline.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace engram::cuda {
namespace {

constexpr int kConsumerWarps = 16;
constexpr int kThreads = kConsumerWarps * kWarp + kWarpgroup;
constexpr int kBlockOutputs = kConsumerWarps * kScaleRows;
constexpr int kWgmmaN = 64;  // tokens
constexpr int kStages = 4;
constexpr int kInFlight = 2;
constexpr int kProducerRegisters = 32;
constexpr int kConsumerRegisters = 112;

struct Args {
  Operands operands;
  WeightMatrix matrix;
  void* out;
  int64_t tokens;
};

/// A consumer thread, whose warp has 16 outputs of kTiles * 64 tokens.
template <class T, int kTiles>
struct Consumer {
  static constexpr int kTokens = kTiles * kWgmmaN;

  const Args& args;
  int32_t first_output;
  int32_t first_token;
  int warp = threadIdx.x / kWarp;
  int quad = threadIdx.x % kWarp / 4;  // its outputs are this one and the one 8 further
  int quad_lane = threadIdx.x % 4;
  float acc[kTiles][32] = {};

  /// The thread's A fragment for one swizzled chunk of a stage: 16 codes of each of 16 outputs.
  __device__ void dequantize(uint32_t stage, int chunk, float scale,
                             uint32_t (&fragment)[4]) const {
    const uint32_t start =
        (stage + (warp * kScaleRows + quad) * kBlockKBytes + quad * 16 + quad_lane * 2) ^
        chunk * 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 pair =
          decode_e4m3_pair(ld_shared_u16(start + i % 2 * 8 * kBlockKBytes + i / 2 * 8));
      fragment[i] = pack_pair<T>(pair.x * scale, pair.y * scale);
      fence_operand(fragment[i]);
    }
  }

  /// Counts in the activations' k-blocks, of 64 inputs and so of two scales. A stage of weights
  /// holds 128 inputs, and lasts for two of them.
  __device__ void mainloop(Pipeline weights, Pipeline activations) {
    const int32_t k_blocks = args.operands.activations.k_blocks;
    const auto* scales = reinterpret_cast<const float2*>(args.matrix.scales) +
                         int64_t{first_output / kScaleRows + warp} * k_blocks;
    // The lanes hold the scales of 32 k-blocks, while those of the next 32 are being loaded.
    const auto scales_from = [&](int32_t k_block) {
      return __ldg(scales + min(k_block + int(threadIdx.x % kWarp), k_blocks - 1));
    };
    Pipeline used_activations = activations;
    float2 held{};
    float2 next = scales_from(0);
    pdl_wait();
    for (auto& tile : acc) fence_operand(tile);
    __builtin_assume(k_blocks > 0);
#pragma unroll 1
    for (int32_t k_block = 0; k_block < k_blocks; ++k_block) {
      if (k_block % kWarp == 0) held = next, next = scales_from(k_block + kWarp);
      const float2 scale{__shfl_sync(kWholeWarp, held.x, k_block),
                         __shfl_sync(kWholeWarp, held.y, k_block)};
      if (k_block % 2 == 0) weights.wait_full();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t fragments[2][4];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          dequantize(weights.address(), k_block % 2 * 4 + half * 2 + i,
                     half == 0 ? scale.x : scale.y, fragments[i]);
        }
        if (half == 0) activations.wait_full();
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          const int at =
              i % kTiles * kWgmmaN * kBlockKBytes + (half * 2 + i / kTiles) * kWgmmaKBytes;
          wgmma_m64n64_rs<T>(acc[i % kTiles], fragments[i / kTiles], activations.address() + at);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (half == 0 && k_block > 0) used_activations.consumer_release();
      }
      if (k_block % 2 == 1) weights.consumer_release();
      activations.advance();
    }
    wgmma_wait<0>();
    for (auto& tile : acc) fence_operand(tile);
  }

  /// A thread has two outputs of many tokens. For coalesced stores the tile is transposed through
  /// the shared memory that the stages had.
  __device__ void epilogue(uint8_t* memory) const {
    const auto sync_consumers = [] { named_barrier_sync<1, kConsumerWarps * kWarp>(); };
    auto* tile = reinterpret_cast<T(*)[kBlockOutputs + 8]>(memory);
    const auto* biases = static_cast<const T*>(args.matrix.bias);
    sync_consumers();
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int output = warp * kScaleRows + lower * 8 + quad;
      const float bias = biases != nullptr ? to_float(biases[first_output + output]) : 0;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const float sum = acc[i / 16][i % 16 / 2 * 4 + lower * 2 + i % 2];
        tile[i / 2 * 8 + quad_lane * 2 + i % 2][output] = from_float<T>(sum + bias);
      }
    }
    sync_consumers();
    const int column = threadIdx.x % kWarp * 8;
    for (int t = warp; t < kTokens && first_token + t < args.tokens; t += kConsumerWarps) {
      T* out =
          static_cast<T*>(args.out) + int64_t{first_token + t} * args.matrix.outputs + first_output;
      Pack<T>::read(&tile[t][column]).write(out + column);
    }
  }
};

template <class T, int kTiles>
__global__ void __launch_bounds__(kThreads, 1)
    sm90_fp8_weight_gemm_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // 1. Prologue: find the block's tile, and initialize the mbarriers.
  const int32_t first_token = blockIdx.x * kTiles * kWgmmaN;
  const int32_t first_output = blockIdx.y * kBlockOutputs;
  const BlockPipelines pipelines(args.operands, memory, kConsumerWarps);

  // 2. Producer warpgroup: issue the TMA loads, and end.
  if (!pipelines.is_consumer()) {
    setmaxnreg_dec<kProducerRegisters>();
    return pipelines.produce(first_output, first_token);
  }

  // 3. Consumer warpgroups: the mainloop over K.
  setmaxnreg_inc<kConsumerRegisters>();
  Consumer<T, kTiles> consumer{args, first_output, first_token};
  consumer.mainloop(pipelines.weights(), pipelines.activations());

  // 4. Epilogue: add the bias, transpose and store.
  consumer.epilogue(memory);
}

template <class T, int kTiles>
void run(const WeightMatrix& weights, const ProjectionInput& input, void* out,
         const Stream& stream) {
  constexpr int kTokens = kTiles * kWgmmaN;
  const TmaOperand a(weights.data, weights.outputs, weights.inputs, kBlockOutputs, kStages);
  // Past fewer tokens wgmma reads the next stage, into accumulators that the epilogue drops.
  const TmaOperand b(input.rows, input.tokens, bytes_of(input.dtype, weights.inputs),
                     std::min<int64_t>(input.tokens, kTokens), kStages);
  const Args args{
      {.weights = a, .activations = b, .in_flight = kInFlight}, weights, out, input.tokens};
  // Tokens vary fastest, so the blocks that read the same weights run together and share L2.
  const dim3 blocks(ceil_div(input.tokens, kTokens), weights.outputs / kBlockOutputs);
  launch(sm90_fp8_weight_gemm_kernel<T, kTiles>, {blocks, kThreads, args.operands.shared_bytes()},
         stream, args);
}

}  // namespace

bool supports_sm90_fp8_weight_gemm(const WeightMatrix& weights, Target target) {
  return target.has_wgmma() && weights.scales != nullptr && weights.dtype != DType::kF32 &&
         weights.outputs % kBlockOutputs == 0 && weights.outputs / kBlockOutputs <= UINT16_MAX &&
         weights.inputs % kBlockKBytes == 0;
}

void sm90_fp8_weight_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
                          const Stream& stream) {
  with_half(weights.dtype, [&]<class T>(T) {
    (input.tokens <= kWgmmaN ? run<T, 1> : run<T, 2>)(weights, input, out, stream);
  });
}

}  // namespace engram::cuda
