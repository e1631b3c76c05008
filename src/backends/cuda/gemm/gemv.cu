// The projection of a few tokens, which is one read of the weights and little else.
//
// Weights go straight from memory into the registers of a tensor-core product, 16 outputs by 8
// tokens. A sum's order is free, so a lane loads 16 consecutive bytes of a row and pairs them with
// the same inputs of a token, instead of the scattered pairs that the instruction describes. The
// warps of a block split the inputs. The first loads need nothing from the fetch, so megabytes of
// weights are on their way while it still hashes.
#include "backends/cuda/common/codes.cuh"
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/common/warming.hpp"
#include "backends/cuda/gemm/kernels.hpp"

namespace engram::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kTileRows = 16;
constexpr int kTileTokens = 8;
constexpr int kMostTokens = 32;
static_assert(kTileRows == kScaleRows);

struct Args : WeightMatrix {
  const void* rows;
  void* out;
  int tokens;
  unsigned spread;  // nanoseconds from the first block's first loads to the last one's
};

__device__ __forceinline__ uint4 read_once(const uint8_t* from) {
  uint4 bits;
  asm volatile(
      "ld.global.nc.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0,%1,%2,%3}, [%4], %5;"
      : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
      : "l"(from), "l"(evict_first()));
  return bits;
}

/// Adds the products of eight inputs: `upper` and `lower` are outputs eight apart.
template <class T>
__device__ __forceinline__ void multiply_add(float (&sum)[4], uint4 upper, uint4 lower, uint4 x) {
#define ENGRAM_MMA(type, first, second)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                    \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                              \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                  \
      : "r"(upper.first), "r"(lower.first), "r"(upper.second), "r"(lower.second), "r"(x.first), \
        "r"(x.second))
  if constexpr (std::is_same_v<T, Bf16>) {
    ENGRAM_MMA("bf16", x, y);
    ENGRAM_MMA("bf16", z, w);
  } else {
    ENGRAM_MMA("f16", x, y);
    ENGRAM_MMA("f16", z, w);
  }
#undef ENGRAM_MMA
}

/// A block makes kRowTiles * 16 outputs for up to kTokenTiles * 8 tokens. A step is 64 bytes of
/// each row, and kSteps of them are loaded together.
template <class T, bool kFp8, int kRowTiles, int kTokenTiles, int kSteps, int kBlocksEach>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksEach)
    stream_kernel(const __grid_constant__ Args args) {
  constexpr int kLaneInputs = kFp8 ? 16 : 8;
  constexpr int kStepInputs = 4 * kLaneInputs;
  constexpr int kBytes = kFp8 ? 1 : 2;
  __shared__ float partial[kWarps][kTokenTiles * kTileTokens][kRowTiles * kTileRows + 4];

  const int warp = threadIdx.x / kWarp;
  const int line = threadIdx.x % kWarp / 4;  // the lane's row and token within a tile
  const int quarter = threadIdx.x % 4;
  const int64_t first_row = int64_t{blockIdx.x} * kRowTiles * kTileRows;
  const int64_t row_bytes = int64_t{args.inputs} * kBytes;
  const auto* weights = static_cast<const uint8_t*>(args.data) + (first_row + line) * row_bytes;
  const int scale_stride = args.inputs / kScaleColumns;
  const float* scales = args.scales + first_row / kScaleRows * scale_stride;

  float sums[kRowTiles][kTokenTiles][4] = {};
  uint4 bits[kSteps][kRowTiles][2];
  float scale[kSteps][kRowTiles];
  const auto load = [&](int start) {
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      const int input = start + s * kStepInputs;
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        bits[s][r][0] = read_once(weights + r * kTileRows * row_bytes + input * kBytes);
        bits[s][r][1] = read_once(weights + (r * kTileRows + 8) * row_bytes + input * kBytes);
        if (kFp8) scale[s][r] = scales[r * scale_stride + input / kScaleColumns];
      }
    }
  };
  const auto widened = [&](int s, int r, int half, int part) {
    const uint4 codes = bits[s][r][half];
    if (!kFp8) return codes;
    const uint2 eight = part == 0 ? uint2{codes.x, codes.y} : uint2{codes.z, codes.w};
    return Pack<T>::of((decode_e4m3(eight) * scale[s][r]).at).bits;
  };
  const auto multiply = [&](int start) {
#pragma unroll
    for (int piece = 0; piece < kSteps * kLaneInputs / 8; ++piece) {
      const int s = piece / (kLaneInputs / 8);
      const int part = piece % (kLaneInputs / 8);
      uint4 x[kTokenTiles];
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        const int token = min(t * kTileTokens + line, args.tokens - 1);
        x[t] = Pack<T>::read(static_cast<const T*>(args.rows) + token * args.inputs + start +
                             s * kStepInputs + part * 8)
                   .bits;
      }
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        const uint4 upper = widened(s, r, 0, part);
        const uint4 lower = widened(s, r, 1, part);
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t) multiply_add<T>(sums[r][t], upper, lower, x[t]);
      }
    }
  };

  constexpr int kStride = kWarps * kSteps * kStepInputs;
  int start = warp * kSteps * kStepInputs + quarter * kLaneInputs;
  if (args.spread != 0) __nanosleep(blockIdx.x * args.spread / gridDim.x);
  if (start < args.inputs) load(start);
  pdl_wait();
#pragma unroll 1
  while (start < args.inputs) {
    multiply(start);
    start += kStride;
    if (start < args.inputs) load(start);
  }

#pragma unroll
  for (int r = 0; r < kRowTiles; ++r) {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        partial[warp][t * kTileTokens + quarter * 2 + i % 2][r * kTileRows + i / 2 * 8 + line] =
            sums[r][t][i];
      }
    }
  }
  __syncthreads();
  constexpr int kRows = kRowTiles * kTileRows;
  for (int i = threadIdx.x; i < args.tokens * kRows; i += kWarps * kWarp) {
    const int64_t output = first_row + i % kRows;
    float sum = args.bias != nullptr ? to_float(static_cast<const T*>(args.bias)[output]) : 0.0F;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) sum += partial[w][i / kRows][i % kRows];
    static_cast<T*>(args.out)[i / kRows * args.outputs + output] = from_float<T>(sum);
  }
}

template <class T, bool kFp8, int kRowTiles, int kTokenTiles, int kSteps, int kBlocksEach>
void run(Args args, const Stream& stream) {
  const unsigned blocks = args.outputs / (kRowTiles * kTileRows);
  // The blocks of a second wave start long after the fetch, and would only lose the time.
  if (stream.overlaps && blocks <= kBlocksEach * stream.multiprocessors) {
    args.spread = kL2PrefetchNanoseconds;
  }
  launch(stream_kernel<T, kFp8, kRowTiles, kTokenTiles, kSteps, kBlocksEach>,
         {blocks, kWarps * kWarp}, stream, args);
}

/// More tokens take more rows to a block, so that each token's inputs are read fewer times.
template <class T, bool kFp8>
void run_for_tokens(const Args& args, const Stream& stream) {
  if (args.tokens <= 8) return run<T, kFp8, 1, 1, 4, 7>(args, stream);
  if (args.tokens <= 16) return run<T, kFp8, 2, 2, 4, 4>(args, stream);
  run<T, kFp8, 2, 4, 2, 4>(args, stream);
}

}  // namespace

int most_streamed_tokens(const WeightMatrix& weights) {
  const bool fp8 = weights.scales != nullptr;
  if (weights.dtype == DType::kF32 || weights.outputs % (2 * kTileRows) != 0 ||
      weights.inputs % (fp8 ? 256 : 128) != 0) {
    return 0;
  }
  return kMostTokens;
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
