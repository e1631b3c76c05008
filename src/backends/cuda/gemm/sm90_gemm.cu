// Hopper's GEMM for up to 128 tokens, whose time is that of reading the weights once.
//
// Each multiprocessor runs one block, with an equal share of the outputs (N), and a consumer
// warpgroup for each 64 tokens (M). TMA loads both operands, and wgmma reads both from shared
// memory. The instruction always takes 64 tokens by 128 outputs: past a smaller tile it reads the
// next stage, into accumulators that the epilogue drops.
#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/gemm/kernels.hpp"
#include "backends/cuda/gemm/pipeline.cuh"
#include "backends/cuda/ptx/wgmma.cuh"

namespace engram::cuda {
namespace {

constexpr int kWgmmaM = 64;                                    // tokens
constexpr int kWgmmaN = 128;                                   // outputs
constexpr int kAccumulators = kWgmmaM * kWgmmaN / kWarpgroup;  // of a thread
constexpr int kMaxThreads = kSm90GemmMaxTokens / kWgmmaM * kWarpgroup + kProducerWarps * kWarp;
constexpr int kSharedBytes = 208 << 10;  // leaves room for a block of the fetch kernel
constexpr int kInFlight = 4;

// The activations get as many stages as hold kActivationRows rows in all, but no fewer than the
// minimum. The weights get the rest of the shared memory.
constexpr int kActivationRows = 96;
constexpr int kMinActivationStages = 4;

struct Args {
  Operands operands;
  const void* bias;
  void* out;
  float scale;
  int32_t tokens;
  int32_t outputs;
  int32_t block_outputs;
};

/// One k-block's wgmmas run while the next one's are issued, so a stage is released one turn late.
template <class Operand>
__device__ __forceinline__ void mainloop(const Args& args, Pipeline weights, Pipeline activations,
                                         float (&acc)[kAccumulators]) {
  const uint32_t warpgroup_offset = threadIdx.x / kWarpgroup * kWgmmaM * kBlockKBytes;
  Pipeline used_weights = weights;
  Pipeline used_activations = activations;
  pdl_wait();
  fence_operand(acc);
  __builtin_assume(args.operands.activations.k_blocks > 0);
#pragma unroll 1
  for (int32_t k_block = 0; k_block < args.operands.activations.k_blocks;
       ++k_block, weights.advance(), activations.advance()) {
    weights.wait_full();
    activations.wait_full();
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < kBlockKBytes; k += kWgmmaKBytes) {
      wgmma_m64n128_ss<Operand>(acc, activations.address() + warpgroup_offset + k,
                                weights.address() + k);
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (k_block == 0) continue;
    used_weights.consumer_release();
    used_activations.consumer_release();
  }
  wgmma_wait<0>();
  fence_operand(acc);
}

/// A thread's accumulators are pairs of outputs, eight apart, of two tokens that are eight apart.
template <class T>
__device__ __forceinline__ void epilogue(const Args& args, float (&acc)[kAccumulators]) {
  const int32_t token = threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4;
  const int32_t first = blockIdx.x * args.block_outputs + threadIdx.x % 4 * 2;
  const int32_t left = min(int32_t(blockIdx.x + 1) * args.block_outputs, args.outputs) - first;
  if (args.scale != 1) {
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) acc[i] *= args.scale;
  }
  if (args.bias != nullptr) {
    const T* bias = static_cast<const T*>(args.bias);
#pragma unroll
    for (int i = 0; i < kAccumulators; ++i) {
      acc[i] += to_float(bias[min(first + i / 4 * 8 + i % 2, args.outputs - 1)]);
    }
  }
#pragma unroll
  for (int lower = 0; lower < 2; ++lower) {
    if (token + 8 * lower >= args.tokens) return;
    T* out = static_cast<T*>(args.out) + int64_t{token + 8 * lower} * args.outputs + first;
#pragma unroll
    for (int i = 0; i < kWgmmaN / 8; ++i) {
      // Predicated: a branch around each store costs the kernel a microsecond in all.
      st_global_if_less(out + 8 * i,
                        pack_pair<T>(acc[4 * i + 2 * lower], acc[4 * i + 2 * lower + 1]), 8 * i,
                        left);
    }
  }
}

template <class Operand, class T>
__global__ void __launch_bounds__(kMaxThreads, 2)
    sm90_gemm_kernel(const __grid_constant__ Args args) {
  extern __shared__ __align__(1024) uint8_t memory[];
  // 1. Prologue: initialize the mbarriers.
  const BlockPipelines pipelines(args.operands, memory, blockDim.x / kWarp - kProducerWarps);

  // 2. Producer warps: issue the TMA loads, and end.
  if (!pipelines.is_consumer()) return pipelines.produce(blockIdx.x * args.block_outputs, 0);

  // 3. Consumer warpgroups: the mainloop over K.
  float acc[kAccumulators] = {};
  mainloop<Operand>(args, pipelines.weights(), pipelines.activations(), acc);

  // 4. Epilogue: scale, add the bias, and store straight from registers.
  epilogue<T>(args, acc);
}

}  // namespace

bool supports_sm90_gemm(const WeightMatrix& weights, Target target) {
  return target.has_wgmma() && weights.dtype != DType::kF32 && weights.outputs % 2 == 0 &&
         weights.outputs <= INT32_MAX / 2 && weights.inputs % 16 == 0;
}

void sm90_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
               const Stream& stream) {
  const int warpgroups = ceil_div(input.tokens, kWgmmaM);
  const int64_t waves = ceil_div(weights.outputs, kWgmmaN * stream.multiprocessors);
  const int block_outputs = round_up(ceil_div(weights.outputs, waves * stream.multiprocessors), 8);
  const int64_t row_bytes = bytes_of(input.dtype, weights.inputs);
  const int overhang = (kWgmmaN - block_outputs) * kBlockKBytes;  // read past the last stage
  const TmaOperand a(
      input.rows, input.tokens, row_bytes, input.tokens,
      std::max<int>(kMinActivationStages, kActivationRows / round_up(input.tokens, 8)));
  const int room = kSharedBytes - overhang - a.stages * a.stage_bytes;
  const TmaOperand b(weights.data, weights.outputs, row_bytes, block_outputs,
                     room / (block_outputs * kBlockKBytes));
  const Args args{.operands = {.weights = b, .activations = a, .in_flight = kInFlight},
                  .bias = weights.bias,
                  .out = out,
                  .scale = input.scale,
                  .tokens = int32_t(input.tokens),
                  .outputs = int32_t(weights.outputs),
                  .block_outputs = block_outputs};
  const Grid grid{unsigned(ceil_div(weights.outputs, block_outputs)),
                  unsigned(warpgroups * kWarpgroup + kProducerWarps * kWarp),
                  args.operands.shared_bytes() + overhang};
  with_half(weights.dtype, [&]<class T>(T) {
    launch(input.dtype == DType::kE4M3 ? sm90_gemm_kernel<E4M3, T> : sm90_gemm_kernel<T, T>, grid,
           stream, args);
  });
}

}  // namespace engram::cuda
