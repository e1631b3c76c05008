// Hopper's mixed-input GEMM (W8A16): FP8 weights, dequantized in registers, by 16-bit activations.
//
// wgmma takes only its A operand from registers, so A and B are swapped: the weights are A, and a
// tile is 64 outputs (M) for each consumer warpgroup by up to kN tokens. While the tensor cores
// work on one half of a k-block, the consumers dequantize the other.
#include "backends/cuda/common/codes.cuh"
#include "backends/cuda/gemm/kernels.hpp"
#include "backends/cuda/gemm/pipeline.cuh"
#include "backends/cuda/gemm/transpose.cuh"
#include "backends/cuda/ptx/mma.cuh"

namespace engram::cuda {
namespace {

constexpr int kStages = 4;
constexpr int kInFlight = 2;

struct Args {
  Operands operands;
  WeightMatrix matrix;
  void* out;
  int32_t tokens;
};

/// A consumer thread, whose warp has 16 outputs of kN tokens.
template <class T, int kN>
struct Consumer {
  const Args& args;
  Pipeline weights;
  Pipeline activations;
  int warp = warp_index();
  int quad = threadIdx.x % kWarp / 4;  // its outputs are this one and the one 8 further
  int quad_lane = threadIdx.x % 4;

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
  /// holds 128 inputs, and lasts for two of them. `output` is the warp's first.
  __device__ __forceinline__ void mainloop(float (&acc)[kN / 2], int32_t output) {
    const int32_t k_blocks = args.operands.activations.k_blocks;
    const auto* scales = reinterpret_cast<const float2*>(args.matrix.scales_of(output));
    // The lanes hold the scales of 32 k-blocks, while those of the next 32 are being loaded.
    const auto scales_from = [&](int32_t k_block) {
      return __ldg(scales + min(k_block + int(threadIdx.x % kWarp), k_blocks - 1));
    };
    Pipeline used_activations = activations;
    float2 held{};
    float2 next = scales_from(0);
    pdl_wait();
    fence_operand(acc);
    __builtin_assume(k_blocks > 0);
#pragma unroll 1
    for (int32_t k_block = 0; k_block < k_blocks; ++k_block) {
      if (k_block % kWarp == 0) held = next, next = scales_from(k_block + kWarp);
      const float2 scale{__shfl_sync(kWholeWarp, held.x, k_block),
                         __shfl_sync(kWholeWarp, held.y, k_block)};
      const uint64_t b = smem_descriptor(activations.address());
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
        for (int i = 0; i < 2; ++i) {
          wgmma_rs<T, kN>(acc, fragments[i], b + (half * 2 + i) * kWgmmaKBytes / kDescriptorBytes,
                          half + i > 0 || k_block > 0);
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (half == 0 && k_block > 0) used_activations.consumer_release();
      }
      if (k_block % 2 == 1) weights.consumer_release();
      activations.advance();
    }
    wgmma_wait<0>();
    fence_operand(acc);
    used_activations.consumer_release();
  }

  /// A thread has two outputs of many tokens. Two transposes give it eight outputs of one.
  __device__ __forceinline__ void epilogue(const float (&acc)[kN / 2], int32_t output,
                                           int32_t first_token) const {
    float biases[2] = {};
    if (const auto* bias = static_cast<const T*>(args.matrix.bias)) {
      biases[0] = to_float(bias[output + quad]);
      biases[1] = to_float(bias[output + quad + 8]);
    }
    const int32_t token = first_token + quad_lane / 2 * 8 + quad;
    T* out = static_cast<T*>(args.out) + token * args.matrix.outputs + output + quad_lane % 2 * 8;
#pragma unroll
    for (int t = 0; t < kN; t += 16, out += 16 * args.matrix.outputs) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float* pair = acc + t / 2 + 2 * j;
        words[j] =
            movmatrix_transposed(pack_pair<T>(pair[0] + biases[j % 2], pair[1] + biases[j % 2]));
      }
      transpose_in_quad(words);
      st_global_if(token + t < args.tokens, out, words);
    }
  }
};

template <class T, int kN, class Roles>
__global__ void __maxnreg__(Roles::kRegisters)
    sm90_fp8_weight_gemm_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // 1. Prologue: initialize the mbarriers.
  const BlockPipelines<Roles> pipelines(args.operands, memory);

  // 2. Producer warps: issue the TMA loads, and end.
  if (!pipelines.is_consumer()) return pipelines.produce();

  // 3. Consumer warpgroups: for each tile, the mainloop over K, and an epilogue that adds the bias,
  // transposes and stores.
  pipelines.take_registers();
  Consumer<T, kN> consumer{args, pipelines.weights(), pipelines.activations()};
  pipelines.for_each_tile([&](Tile tile) {
    const int32_t output = tile.output + consumer.warp * kScaleRows;
    const bool inside = output < tile.end;
    float acc[kN / 2];
    consumer.mainloop(acc, inside ? output : 0);
    if (inside) consumer.epilogue(acc, output, tile.token);
  });
}

template <class T, int kN, class Roles>
void run(const WeightMatrix& weights, const ProjectionInput& input, void* out,
         const Stream& stream) {
  const Tiles tiles(input.tokens, {1, int32_t(weights.outputs)},
                    std::min<int64_t>(input.tokens, kN), Roles::kConsumers * kWgmmaM,
                    Multicast::kNone, kN);
  const TmaOperand a(weights.data, weights.outputs, weights.inputs, tiles.block_outputs, kStages);
  // Past fewer tokens wgmma reads the next stage, into accumulators that the epilogue drops.
  const TmaOperand b(input.rows, input.tokens, bytes_of(input.dtype, weights.inputs),
                     tiles.block_tokens, kStages);
  const Args args{{a, b, tiles, kInFlight, kInFlight}, weights, out, int32_t(input.tokens)};
  launch(sm90_fp8_weight_gemm_kernel<T, kN, Roles>,
         {.blocks = tiles.blocks(stream.multiprocessors),
          .threads = Roles::kThreads,
          .shared_bytes = args.operands.shared_bytes()},
         stream, args);
}

}  // namespace

bool supports_sm90_fp8_weight_gemm(const WeightMatrix& weights, Target target) {
  return target.has_wgmma() && weights.scales != nullptr && weights.dtype != DType::kF32 &&
         weights.outputs <= INT32_MAX / 2 && weights.inputs % kBlockKBytes == 0;
}

void sm90_fp8_weight_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
                          const Stream& stream) {
  with_half(weights.dtype, [&]<class T>(T) {
    if (input.tokens <= 64) return run<T, 64, Roles<4, 80>>(weights, input, out, stream);
    run<T, 128, Roles<4, 96, 112>>(weights, input, out, stream);
  });
}

}  // namespace engram::cuda
