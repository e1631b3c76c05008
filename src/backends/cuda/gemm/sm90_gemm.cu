// The projection of up to 128 tokens on Hopper, which is one read of the weights.
//
// Each multiprocessor has one block, with an equal share of the outputs, and a warpgroup for each
// 64 tokens. The instruction always takes 64 tokens by 128 outputs. Past a smaller tile it reads
// the next stage, for sums that are dropped.
#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/gemm/pipeline.cuh"

namespace engram::cuda {
namespace {

constexpr int kTokens = 64;    // of an instruction
constexpr int kOutputs = 128;  // likewise
constexpr int kMostGroups = 2;
constexpr int kSharedBytes = 208 << 10;  // leaves room for a block of the fetch
constexpr int kInFlight = 4;
constexpr int kFewestRowStages = 4;
constexpr int kRowRingLines = 96;  // in all of its stages, if that makes more of them

struct Args {
  Factors factors;
  const void* bias;
  void* out;
  float scale;
  int32_t tokens;
  int32_t outputs;
  int32_t block_outputs;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

template <class Factor>
__device__ __forceinline__ void multiply_add(float (&sum)[kOutputs / 2], uint32_t rows,
                                             uint32_t weights) {
#define ENGRAM_WGMMA(kind, untransposed)                                                      \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128" kind                                    \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20," \
               "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39," \
               "%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58," \
               "%59,%60,%61,%62,%63}, %64, %65, 1,1,1" untransposed ";"                       \
               : ENGRAM_SIXTEEN(sum, 0), ENGRAM_SIXTEEN(sum, 16), ENGRAM_SIXTEEN(sum, 32),    \
                 ENGRAM_SIXTEEN(sum, 48)                                                      \
               : "l"(swizzled_factor(rows)), "l"(swizzled_factor(weights)))
  if constexpr (std::is_same_v<Factor, Bf16>) {
    ENGRAM_WGMMA("k16.f32.bf16.bf16", ",0,0");
  } else if constexpr (std::is_same_v<Factor, F16>) {
    ENGRAM_WGMMA("k16.f32.f16.f16", ",0,0");
  } else {
    ENGRAM_WGMMA("k32.f32.e4m3.e4m3", "");
  }
#undef ENGRAM_WGMMA
}

/// A thread has pairs of outputs, eight apart, of two tokens that are eight apart.
template <class T>
__device__ __forceinline__ void write(const Args& args, float (&sums)[kOutputs / 2]) {
  const int32_t token = threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4;
  const int32_t first = blockIdx.x * args.block_outputs + threadIdx.x % 4 * 2;
  const int32_t left = min(int32_t(blockIdx.x + 1) * args.block_outputs, args.outputs) - first;
  if (args.scale != 1) {
#pragma unroll
    for (int i = 0; i < kOutputs / 2; ++i) sums[i] *= args.scale;
  }
  if (args.bias != nullptr) {
    const T* bias = static_cast<const T*>(args.bias);
#pragma unroll
    for (int i = 0; i < kOutputs / 2; ++i) {
      sums[i] += to_float(bias[min(first + i / 4 * 8 + i % 2, args.outputs - 1)]);
    }
  }
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (token + 8 * lower >= args.tokens) return;
    T* out = static_cast<T*>(args.out) + int64_t{token + 8 * lower} * args.outputs + first;
#pragma unroll
    for (int i = 0; i < kOutputs / 8; ++i) {
      // As one instruction, since a branch around each store took a microsecond in all.
      asm volatile(
          "{ .reg .pred p; setp.gt.s32 p, %2, %3; @p st.global.b32 [%0], %1; }" ::"l"(out + 8 * i),
          "r"(pack_pair<T>(sums[4 * i + 2 * lower], sums[4 * i + 2 * lower + 1])), "r"(left),
          "r"(8 * i));
    }
  }
}

template <class Factor, class T>
__device__ __forceinline__ void multiply(const Args& args, Ring weights, Ring rows) {
  const uint32_t group_offset = threadIdx.x / kWarpgroup * kTokens * kLineBytes;
  Ring used_weights = weights;
  Ring used_rows = rows;
  float sums[kOutputs / 2] = {};
  pdl_wait();
  pin(sums);
  __builtin_assume(args.factors.rows.lines > 0);
#pragma unroll 1
  for (int32_t line = 0; line < args.factors.rows.lines;
       ++line, weights.advance(), rows.advance()) {
    weights.await_full();
    rows.await_full();
    begin_products();
#pragma unroll
    for (int at = 0; at < kLineBytes; at += kDepthBytes) {
      multiply_add<Factor>(sums, rows.address() + group_offset + at, weights.address() + at);
    }
    end_products();
    await_products<1>();
    if (line == 0) continue;
    used_weights.release();
    used_rows.release();
  }
  await_products<0>();
  pin(sums);
  write<T>(args, sums);
}

#endif

template <class Factor, class T>
__global__ void __launch_bounds__(if_warpgroups(kMostGroups* kWarpgroup + kFeeders * kWarp), 2)
    stage_kernel(const __grid_constant__ Args args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  const Rings rings(args.factors, memory, blockDim.x / kWarp - kFeeders);
  if (!rings.reads()) return rings.feed(blockIdx.x * args.block_outputs, 0);
  multiply<Factor, T>(args, rings.weights(), rings.rows());
#endif
}

}  // namespace

int most_staged_tokens(const WeightMatrix& weights) {
  const bool fits = weights.dtype != DType::kF32 && weights.outputs % 2 == 0 &&
                    weights.outputs <= INT32_MAX / 2 && weights.inputs % 16 == 0;
  return fits && has_warpgroups(stage_kernel<Bf16, Bf16>) ? kMostGroups * kTokens : 0;
}

void sm90_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
               const Stream& stream) {
  const int groups = ceil_div(input.tokens, kTokens);
  const int64_t waves = ceil_div(weights.outputs, kOutputs * stream.multiprocessors);
  const int block_outputs = round_up(ceil_div(weights.outputs, waves * stream.multiprocessors), 8);
  const int64_t row_bytes = bytes_of(input.dtype, weights.inputs);
  const int overhang = (kOutputs - block_outputs) * kLineBytes;
  const Tiles rows(input.rows, input.tokens, row_bytes, input.tokens,
                   std::max<int>(kFewestRowStages, kRowRingLines / round_up(input.tokens, 8)));
  const int room = kSharedBytes - overhang - rows.stages * rows.stage_bytes;
  const Tiles tiles(weights.data, weights.outputs, row_bytes, block_outputs,
                    room / (block_outputs * kLineBytes));
  const Args args{{tiles, rows, kInFlight}, weights.bias, out, input.scale, int32_t(input.tokens),
                  int32_t(weights.outputs), block_outputs};
  const Grid grid{unsigned(ceil_div(weights.outputs, block_outputs)),
                  unsigned(groups * kWarpgroup + kFeeders * kWarp),
                  args.factors.bytes() + overhang};
  with_half(weights.dtype, [&]<class T>(T) {
    launch(input.dtype == DType::kE4M3 ? stage_kernel<E4M3, T> : stage_kernel<T, T>, grid, stream,
           args);
  });
}

}  // namespace engram::cuda
