// The product of FP8 weights and 16-bit rows on Hopper, with the weights widened in registers.
//
// A warpgroup's product takes its left factor from registers, so the weights are that factor: a
// block makes 256 outputs for up to 128 tokens. While the tensor cores work on one half of a step,
// the threads widen the other. A fifth warpgroup feeds the rings, and gives up most of its
// registers.
#include "backends/cuda/common/codes.cuh"
#include "backends/cuda/gemm/pipeline.cuh"

namespace engram::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarp + kWarpgroup;
constexpr int kRows = kWarps * kScaleRows;
constexpr int kTileTokens = 64;  // of one instruction
constexpr int kStages = 4;
constexpr int kInFlight = 2;
constexpr int kGroupBlocks = 8;  // along the tokens; their rows stay in L2 while the weights pass

struct Args {
  Factors factors;
  WeightMatrix matrix;
  void* out;
  int64_t tokens;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// sum[16 outputs of each warp, 64 tokens] += weights * the 16 inputs that start at `rows`.
template <class T>
__device__ __forceinline__ void multiply_add(float (&sum)[32], const uint32_t (&weights)[4],
                                             uint32_t rows) {
#define ENGRAM_WGMMA(type)                                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                      \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,"   \
               "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1,1,1,0;" \
               : ENGRAM_SIXTEEN(sum, 0), ENGRAM_SIXTEEN(sum, 16)                                \
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]),            \
                 "l"(swizzled_factor(rows)))
  if constexpr (std::is_same_v<T, Bf16>) {
    ENGRAM_WGMMA("bf16");
  } else {
    ENGRAM_WGMMA("f16");
  }
#undef ENGRAM_WGMMA
}

template <class T, int kTiles>
struct Block {
  static constexpr int kTokens = kTiles * kTileTokens;

  const Args& args;
  int32_t first_row;
  int32_t first_token;
  int warp = threadIdx.x / kWarp;
  int line = threadIdx.x % kWarp / 4;
  int quarter = threadIdx.x % 4;
  float sums[kTiles][32] = {};

  /// The thread's share of 16 rows by the 16 codes of a piece.
  __device__ void widen(uint32_t codes, int piece, float scale, uint32_t (&weights)[4]) const {
    const uint32_t start =
        (codes + (warp * kScaleRows + line) * kLineBytes + line * 16 + quarter * 2) ^ piece * 16;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint16_t two;
      asm volatile("ld.shared.u16 %0, [%1];"
                   : "=h"(two)
                   : "r"(start + i % 2 * 8 * kLineBytes + i / 2 * 8));
      const float2 pair = decode_e4m3_pair(two);
      weights[i] = pack_pair<T>(pair.x * scale, pair.y * scale);
      asm volatile("" : "+r"(weights[i]));  // before the products begin
    }
  }

  /// A line of codes goes with two lines of the rows, and has four scales.
  __device__ void accumulate(Ring codes, Ring rows) {
    const int32_t steps = args.factors.rows.lines;
    const auto* scales = reinterpret_cast<const float2*>(args.matrix.scales) +
                         int64_t{first_row / kScaleRows + warp} * steps;
    // The lanes hold the scales of 32 steps, and of the next 32 while those are on their way.
    const auto scales_from = [&](int32_t step) {
      return __ldg(scales + min(step + int(threadIdx.x % kWarp), steps - 1));
    };
    Ring used_rows = rows;
    float2 held{};
    float2 next = scales_from(0);
    pdl_wait();
    for (auto& tile : sums) pin(tile);
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int32_t step = 0; step < steps; ++step) {
      if (step % kWarp == 0) held = next, next = scales_from(step + kWarp);
      const float2 scale{__shfl_sync(kWholeWarp, held.x, step),
                         __shfl_sync(kWholeWarp, held.y, step)};
      if (step % 2 == 0) codes.await_full();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t weights[2][4];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          widen(codes.address(), step % 2 * 4 + half * 2 + i, half == 0 ? scale.x : scale.y,
                weights[i]);
        }
        if (half == 0) rows.await_full();
        begin_products();
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i) {
          const int at =
              i % kTiles * kTileTokens * kLineBytes + (half * 2 + i / kTiles) * kDepthBytes;
          multiply_add<T>(sums[i % kTiles], weights[i / kTiles], rows.address() + at);
        }
        end_products();
        await_products<1>();
        if (half == 0 && step > 0) used_rows.release();
      }
      if (step % 2 == 1) codes.release();
      rows.advance();
    }
    await_products<0>();
    for (auto& tile : sums) pin(tile);
  }

  /// A thread has two outputs of many tokens, so the tile turns round in shared memory.
  __device__ void write(uint8_t* memory) const {
    const auto meet = [] { asm volatile("bar.sync 1, %0;" ::"n"(kWarps * kWarp) : "memory"); };
    auto* tile = reinterpret_cast<T(*)[kRows + 8]>(memory);
    const auto* biases = static_cast<const T*>(args.matrix.bias);
    meet();
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = warp * kScaleRows + lower * 8 + line;
      const float bias = biases != nullptr ? to_float(biases[first_row + row]) : 0;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const float sum = sums[i / 16][i % 16 / 2 * 4 + lower * 2 + i % 2];
        tile[i / 2 * 8 + quarter * 2 + i % 2][row] = from_float<T>(sum + bias);
      }
    }
    meet();
    const int column = threadIdx.x % kWarp * 8;
    for (int t = warp; t < kTokens && first_token + t < args.tokens; t += kWarps) {
      T* out =
          static_cast<T*>(args.out) + int64_t{first_token + t} * args.matrix.outputs + first_row;
      Pack<T>::read(&tile[t][column]).write(out + column);
    }
  }
};

#endif

template <class T, int kTiles>
__global__ void __launch_bounds__(if_warpgroups(kThreads), 1)
    widen_kernel(const __grid_constant__ Args args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  const int32_t first_token = (blockIdx.z * gridDim.x + blockIdx.x) * kTiles * kTileTokens;
  if (first_token >= args.tokens) return pdl_wait();
  const int32_t first_row = blockIdx.y * kRows;
  const Rings rings(args.factors, memory, kWarps);
  if (!rings.reads()) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    return rings.feed(first_row, first_token);
  }
  asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
  Block<T, kTiles> block{args, first_row, first_token};
  block.accumulate(rings.weights(), rings.rows());
  block.write(memory);
#endif
}

template <class T, int kTiles>
void run(const WeightMatrix& weights, const ProjectionInput& input, void* out,
         const Stream& stream) {
  constexpr int kTokens = kTiles * kTileTokens;
  // Past fewer tokens, a product reads the next stage, for sums that are dropped.
  const Tiles rows(input.rows, input.tokens, bytes_of(input.dtype, weights.inputs),
                   std::min<int64_t>(input.tokens, kTokens), kStages);
  const Tiles codes(weights.data, weights.outputs, weights.inputs, kRows, kStages);
  const Args args{{codes, rows, kInFlight}, weights, out, input.tokens};
  const int64_t across = ceil_div(input.tokens, kTokens);
  const int64_t groups = ceil_div(across, kGroupBlocks);
  const dim3 blocks(ceil_div(across, groups), weights.outputs / kRows, groups);
  launch(widen_kernel<T, kTiles>, {blocks, kThreads, args.factors.bytes()}, stream, args);
}

}  // namespace

bool can_widen_weights(const WeightMatrix& weights) {
  return weights.scales != nullptr && weights.dtype != DType::kF32 &&
         weights.outputs % kRows == 0 && weights.outputs / kRows <= UINT16_MAX &&
         weights.inputs % kLineBytes == 0 && has_warpgroups(widen_kernel<Bf16, 1>);
}

void sm90_fp8_weight_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
                          const Stream& stream) {
  with_half(weights.dtype, [&]<class T>(T) {
    (input.tokens <= kTileTokens ? run<T, 1> : run<T, 2>)(weights, input, out, stream);
  });
}

}  // namespace engram::cuda
