// The product of FP8 weights and 16-bit rows on Hopper, with the weights widened in registers.
//
// A warpgroup's product takes its left factor from registers, so the weights are that factor: a
// block makes 256 outputs for up to 128 tokens. Codes, scales and rows reach shared memory several
// stages ahead. While the tensor cores work on one half of a stage, the threads widen the other.
#include <cuda_pipeline_primitives.h>

#include "backends/cuda/common/codes.cuh"
#include "backends/cuda/common/launch.cuh"
#include "backends/cuda/projection/kernels.hpp"

namespace engram::cuda {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarp;
constexpr int kRows = kWarps * kScaleRows;
constexpr int kInputs = 2 * kScaleColumns;  // of a stage
constexpr int kTileTokens = 64;             // of one instruction
constexpr int kGroupBlocks = 8;  // along the tokens; their rows stay in L2 while the weights pass

struct Args : WeightMatrix {
  const void* rows;
  void* out;
  int64_t tokens;
};

template <int kTiles>
struct alignas(1024) Stage {
  static constexpr int kCount = kTiles == 1 ? 7 : 6;

  uint4 rows[kTiles * kTileTokens][8];  // piece p of token t is at p ^ (t % 8), as wgmma reads it
  uint8_t codes[kRows][kInputs + 16];   // padded, so that eight rows are in different banks
  float2 scales[kWarps];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

/// sum[16 outputs of each warp, 64 tokens] += weights * the 16 inputs that start at `rows`.
template <class T>
__device__ __forceinline__ void multiply_add(float (&sum)[32], const uint32_t (&weights)[4],
                                             const void* rows) {
  // Swizzled in 128 bytes, with 1024 bytes from eight tokens to the next eight.
  const uint64_t layout = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | 1 << 16 |
                          (static_cast<uint32_t>(__cvta_generic_to_shared(rows)) & 0x3FFFF) / 16;
#define ENGRAM_FOUR(i) "+f"(sum[i]), "+f"(sum[i + 1]), "+f"(sum[i + 2]), "+f"(sum[i + 3])
#define ENGRAM_WGMMA(type)                                                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type                         \
               " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,"      \
               "%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, {%32,%33,%34,%35}, %36, 1,1,1,0;"    \
               : ENGRAM_FOUR(0), ENGRAM_FOUR(4), ENGRAM_FOUR(8), ENGRAM_FOUR(12), ENGRAM_FOUR(16), \
                 ENGRAM_FOUR(20), ENGRAM_FOUR(24), ENGRAM_FOUR(28)                                 \
               : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "l"(layout))
  if constexpr (std::is_same_v<T, Bf16>) {
    ENGRAM_WGMMA("bf16");
  } else {
    ENGRAM_WGMMA("f16");
  }
#undef ENGRAM_WGMMA
#undef ENGRAM_FOUR
}

template <class T, int kTiles>
struct Block {
  static constexpr int kTokens = kTiles * kTileTokens;
  static constexpr int kStages = Stage<kTiles>::kCount;
  static constexpr int kAhead = kStages - 2;  // the last stage's products may still be reading it

  const Args& args;
  Stage<kTiles>* stages;
  int64_t first_row;
  int64_t first_token;
  int warp = threadIdx.x / kWarp;
  int line = threadIdx.x % kWarp / 4;
  int quarter = threadIdx.x % 4;
  float sums[kTiles][32] = {};

  __device__ void load_weights(int step, Stage<kTiles>& stage) const {
    const auto* codes = static_cast<const uint8_t*>(args.data) + step * kInputs + quarter * 16;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = warp * kScaleRows + i * 8 + line;
      const uint32_t to = __cvta_generic_to_shared(&stage.codes[row][quarter * 16]);
      asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16;" ::"r"(to),
                   "l"(codes + (first_row + row) * args.inputs));
    }
    if (threadIdx.x % kWarp != 0) return;
    const float* scales =
        args.scales + (first_row / kScaleRows + warp) * (args.inputs / kScaleColumns);
    __pipeline_memcpy_async(&stage.scales[warp], scales + 2 * step, sizeof(float2));
  }

  __device__ void load_rows(int step, Stage<kTiles>& stage) const {
#pragma unroll
    for (int i = 0; i < kTiles; ++i) {
      const int t = i * kTileTokens + threadIdx.x / 8;
      const int piece = threadIdx.x % 8;
      const int64_t token = min(first_token + t, args.tokens - 1);
      const T* row = static_cast<const T*>(args.rows) + token * args.inputs;
      __pipeline_memcpy_async(&stage.rows[t][piece ^ t % 8], row + step * kInputs + piece * 8, 16);
    }
  }

  __device__ void multiply(const Stage<kTiles>& stage) {
    const float2 scales = stage.scales[warp];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float scale = half == 0 ? scales.x : scales.y;
      uint32_t weights[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const uint8_t* row = stage.codes[warp * kScaleRows + i % 2 * 8 + line];
        const float2 pair = decode_e4m3_pair(*reinterpret_cast<const uint16_t*>(
            row + half * kScaleColumns + i / 2 * 8 + quarter * 2));
        weights[i / 4][i % 4] = pack_pair<T>(pair.x * scale, pair.y * scale);
        asm volatile("" : "+r"(weights[i / 4][i % 4]));  // before the fence
      }
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        multiply_add<T>(sums[i % kTiles], weights[i / kTiles],
                        &stage.rows[i % kTiles * kTileTokens][half * 4 + i / kTiles * 2]);
      }
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::
                       : "memory");
    }
  }

  /// Keeps the compiler from moving a use of the sums in among the products, which run on their
  /// own.
  __device__ void pin_sums() {
#pragma unroll
    for (int i = 0; i < kTiles * 32; ++i) asm volatile("" : "+f"(sums[i / 32][i % 32]));
  }

  __device__ void accumulate() {
    const int steps = args.inputs / kInputs;
    for (int step = 0; step < min(kAhead, steps); ++step) load_weights(step, stages[step]);
    await_previous();
    for (int step = 0; step < kAhead; ++step) {
      if (step < steps) load_rows(step, stages[step]);
      __pipeline_commit();
    }
    pin_sums();
    __builtin_assume(steps > 0);
#pragma unroll 1
    for (int step = 0, now = 0, next = kAhead; step < steps; ++step) {
      __pipeline_wait_prior(kAhead - 1);
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      __syncthreads();
      if (step + kAhead < steps) {
        load_weights(step + kAhead, stages[next]);
        load_rows(step + kAhead, stages[next]);
      }
      __pipeline_commit();
      multiply(stages[now]);
      now = now + 1 == kStages ? 0 : now + 1;
      next = next + 1 == kStages ? 0 : next + 1;
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin_sums();
  }

  /// A thread has two outputs of many tokens, so the tile turns round in shared memory.
  __device__ void write() const {
    auto* tile = reinterpret_cast<T(*)[kRows + 8]>(stages);
    __syncthreads();
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = warp * kScaleRows + lower * 8 + line;
      const float bias =
          args.bias ? to_float(static_cast<const T*>(args.bias)[first_row + row]) : 0;
#pragma unroll
      for (int i = 0; i < kTokens / 4; ++i) {
        const float sum = sums[i / 16][i % 16 / 2 * 4 + lower * 2 + i % 2];
        tile[i / 2 * 8 + quarter * 2 + i % 2][row] = from_float<T>(sum + bias);
      }
    }
    __syncthreads();
    const int column = threadIdx.x % kWarp * 8;
    for (int t = warp; t < kTokens && first_token + t < args.tokens; t += kWarps) {
      T* out = static_cast<T*>(args.out) + (first_token + t) * args.outputs + first_row;
      Pack<T>::read(&tile[t][column]).write(out + column);
    }
  }
};

constexpr int kThreadLimit = kThreads;
#else
constexpr int kThreadLimit = 1;  // tells the host that the driver has loaded the empty form
#endif

template <class T, int kTiles>
__global__ void __launch_bounds__(kThreadLimit, 1) widen_kernel(const __grid_constant__ Args args) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) uint8_t memory[];
  const int64_t first_token = (int64_t{blockIdx.z} * gridDim.x + blockIdx.x) * kTiles * kTileTokens;
  if (first_token >= args.tokens) return await_previous();
  Block<T, kTiles> block{args, reinterpret_cast<Stage<kTiles>*>(memory),
                         int64_t{blockIdx.y} * kRows, first_token};
  block.accumulate();
  block.write();
#endif
}

template <class T, int kTiles>
void run(const Args& args, const Stream& stream) {
  const int64_t across = ceil_div(args.tokens, kTiles * kTileTokens);
  const int64_t groups = ceil_div(across, kGroupBlocks);
  const dim3 blocks(ceil_div(across, groups), args.outputs / kRows, groups);
  launch(widen_kernel<T, kTiles>, {blocks, kThreads, Stage<kTiles>::kCount * sizeof(Stage<kTiles>)},
         stream, args);
}

}  // namespace

bool can_widen_weights(const WeightMatrix& weights) {
  if (weights.scales == nullptr || weights.dtype == DType::kF32 || weights.outputs % kRows != 0 ||
      weights.outputs / kRows > UINT16_MAX || weights.inputs % kInputs != 0) {
    return false;
  }
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, widen_kernel<Bf16, 1>), "loading a kernel");
  return attributes.maxThreadsPerBlock == kThreads;
}

void widen_weights(const WeightMatrix& weights, const void* rows, int64_t tokens, void* out,
                   const Stream& stream) {
  const Args args{weights, rows, out, tokens};
  const auto with_type = [&]<class T>(T) {
    tokens <= kTileTokens ? run<T, 1>(args, stream) : run<T, 2>(args, stream);
  };
  weights.dtype == DType::kBf16 ? with_type(Bf16{}) : with_type(F16{});
}

}  // namespace engram::cuda
