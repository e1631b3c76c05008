// A batched GEMV for up to 32 tokens, whose time is that of reading the weights once.
//
// Weights go straight from DRAM into the A fragments of mma.sync, 16 outputs (M) by 8 tokens (N).
// The order of K is free, so a lane loads 16 consecutive bytes of a row and pairs them with the
// same inputs of a token, instead of the scattered pairs of the instruction's layout. The warps of
// a block split K. The first loads do not depend on the fetch kernel, so under programmatic
// dependent launch megabytes of weights are in flight while that still hashes.
#include "backends/cuda/common/codes.cuh"
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/common/warming.hpp"
#include "backends/cuda/gemm/kernels.hpp"
#include "backends/cuda/ptx/mma.cuh"

namespace engram::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kMmaM = 16;  // outputs
constexpr int kMmaN = 8;   // tokens
static_assert(kMmaM == kScaleRows);

struct Args : WeightMatrix {
  const void* activations;
  void* out;
  int tokens;
  unsigned stagger;  // nanoseconds from the first block's first loads to the last one's
};

/// Accumulates a lane's eight inputs `x`. `upper` and `lower` are of outputs eight apart.
template <class T>
__device__ __forceinline__ void mma_eight(float (&acc)[4], uint4 upper, uint4 lower, uint4 x) {
  mma_m16n8k16<T>(acc, {upper.x, lower.x, upper.y, lower.y}, {x.x, x.y});
  mma_m16n8k16<T>(acc, {upper.z, lower.z, upper.w, lower.w}, {x.z, x.w});
}

/// A block makes kTilesM * 16 outputs for up to kTilesN * 8 tokens. A step of K is 64 bytes of each
/// row, and a warp loads kSteps of them together.
template <class T, bool kFp8, int kTilesM, int kTilesN, int kSteps, int kBlocksPerSm>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksPerSm)
    gemv_kernel(const __grid_constant__ Args args) {
  constexpr int kLaneInputs = kFp8 ? 16 : 8;
  constexpr int kStepInputs = 4 * kLaneInputs;
  constexpr int kBytes = kFp8 ? 1 : 2;
  __shared__ float partial[kWarps][kTilesN * kMmaN][kTilesM * kMmaM + 4];

  const int warp = threadIdx.x / kWarp;
  const int quad = threadIdx.x % kWarp / 4;  // the lane's output and token within a tile
  const int quad_lane = threadIdx.x % 4;
  const int64_t first_output = int64_t{blockIdx.x} * kTilesM * kMmaM;
  const int64_t row_bytes = int64_t{args.inputs} * kBytes;
  const auto* weights = static_cast<const uint8_t*>(args.data) + (first_output + quad) * row_bytes;
  const int scale_stride = args.inputs / kScaleColumns;
  const float* scales = args.scales_of(first_output);

  float acc[kTilesM][kTilesN][4] = {};
  uint4 bits[kSteps][kTilesM][2];
  float scale[kSteps][kTilesM];
  const auto load = [&](int start) {
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      const int input = start + s * kStepInputs;
#pragma unroll
      for (int m = 0; m < kTilesM; ++m) {
        bits[s][m][0] = load_streaming(weights + m * kMmaM * row_bytes + input * kBytes);
        bits[s][m][1] = load_streaming(weights + (m * kMmaM + 8) * row_bytes + input * kBytes);
        if (kFp8) scale[s][m] = scales[m * scale_stride + input / kScaleColumns];
      }
    }
  };
  const auto dequantized = [&](int s, int m, int half, int part) {
    const uint4 codes = bits[s][m][half];
    if (!kFp8) return codes;
    const uint2 eight = part == 0 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w};
    return Pack<T>::of((decode_e4m3(eight) * scale[s][m]).at).bits;
  };
  const auto multiply = [&](int start) {
#pragma unroll
    for (int eight = 0; eight < kSteps * kLaneInputs / 8; ++eight) {
      const int s = eight / (kLaneInputs / 8);
      const int part = eight % (kLaneInputs / 8);
      uint4 x[kTilesN];
#pragma unroll
      for (int n = 0; n < kTilesN; ++n) {
        const int token = min(n * kMmaN + quad, args.tokens - 1);
        x[n] = Pack<T>::read(static_cast<const T*>(args.activations) + token * args.inputs + start +
                             s * kStepInputs + part * 8)
                   .bits;
      }
#pragma unroll
      for (int m = 0; m < kTilesM; ++m) {
        const uint4 upper = dequantized(s, m, 0, part);
        const uint4 lower = dequantized(s, m, 1, part);
#pragma unroll
        for (int n = 0; n < kTilesN; ++n) mma_eight<T>(acc[m][n], upper, lower, x[n]);
      }
    }
  };

  // 1. Prologue: load the first weights while the fetch kernel runs, and then wait for it.
  constexpr int kStride = kWarps * kSteps * kStepInputs;
  int start = warp * kSteps * kStepInputs + quad_lane * kLaneInputs;
  if (args.stagger != 0) __nanosleep(blockIdx.x * args.stagger / gridDim.x);
  if (start < args.inputs) load(start);
  pdl_wait();

  // 2. Mainloop over the warp's part of K.
#pragma unroll 1
  while (start < args.inputs) {
    multiply(start);
    start += kStride;
    if (start < args.inputs) load(start);
  }

  // 3. Split-K: bring the warps' accumulators together in shared memory.
#pragma unroll
  for (int m = 0; m < kTilesM; ++m) {
#pragma unroll
    for (int n = 0; n < kTilesN; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        partial[warp][n * kMmaN + quad_lane * 2 + i % 2][m * kMmaM + i / 2 * 8 + quad] =
            acc[m][n][i];
      }
    }
  }
  __syncthreads();

  // 4. Epilogue: reduce them onto the bias, and store.
  constexpr int kOutputs = kTilesM * kMmaM;
  for (int i = threadIdx.x; i < args.tokens * kOutputs; i += kWarps * kWarp) {
    const int64_t output = first_output + i % kOutputs;
    float sum = args.bias != nullptr ? to_float(static_cast<const T*>(args.bias)[output]) : 0.0F;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += partial[w][i / kOutputs][i % kOutputs];
    static_cast<T*>(args.out)[i / kOutputs * args.outputs + output] = from_float<T>(sum);
  }
}

template <class T, bool kFp8, int kTilesM, int kTilesN, int kSteps, int kBlocksPerSm>
void run(Args args, const Stream& stream) {
  const unsigned blocks = args.outputs / (kTilesM * kMmaM);
  // Staggered loads leave DRAM to the fetch kernel. The blocks of a second wave start long after
  // that has ended, and would only lose the time.
  if (stream.overlaps && blocks <= kBlocksPerSm * stream.multiprocessors) {
    args.stagger = kL2PrefetchNanoseconds;
  }
  launch(gemv_kernel<T, kFp8, kTilesM, kTilesN, kSteps, kBlocksPerSm>, {blocks, kWarps * kWarp},
         stream, args);
}

/// With more tokens a block takes more outputs, so that the activations are read fewer times.
template <class T, bool kFp8>
void run_for_tokens(const Args& args, const Stream& stream) {
  if (args.tokens <= 8) return run<T, kFp8, 1, 1, 4, 7>(args, stream);
  if (args.tokens <= 16) return run<T, kFp8, 2, 2, 4, 4>(args, stream);
  run<T, kFp8, 2, kGemvMaxTokens / kMmaN, 2, 4>(args, stream);
}

}  // namespace

bool supports_gemv(const WeightMatrix& weights) {
  const bool fp8 = weights.scales != nullptr;
  return weights.dtype != DType::kF32 && weights.outputs % (2 * kMmaM) == 0 &&
         weights.inputs % (fp8 ? 256 : 128) == 0;
}

void gemv(const WeightMatrix& weights, const ProjectionInput& input, void* out,
          const Stream& stream) {
  const Args args{weights, input.rows, out, int(input.tokens), 0};
  with_half(weights.dtype, [&]<class T>(T) {
    if (weights.scales != nullptr) return run_for_tokens<T, true>(args, stream);
    run_for_tokens<T, false>(args, stream);
  });
}

}  // namespace engram::cuda
