// What a consumer warp of sm90_gemm does with its 16 tokens of a tile: it scales them, adds the
// bias, and stores them straight from registers. Or, for GateSumming, it sums a key's tile.
#pragma once

#include "backends/cuda/common/pack.cuh"
#include "backends/cuda/gemm/kernels.hpp"
#include "backends/cuda/gemm/tensor_map.hpp"
#include "backends/cuda/gemm/transpose.cuh"

namespace engram::cuda {

struct Sm90GemmArgs {
  Operands operands;
  WeightMatrix matrix;
  ProjectionInput input;
  GateSumming gates;
  void* out;
};

/// A thread has a pair of each eight outputs, for two tokens that are eight apart. Accumulator
/// 4 * eight + 2 * lower is the first of such a pair.
template <class T, int kN, bool kFp8, bool kSumsGates>
class Epilogue {
 public:
  using Accumulators = float[kN / 2];

  /// Before the mainloop, so that what it needs from memory is there afterwards.
  __device__ __forceinline__ Epilogue(const Sm90GemmArgs& args, Tile tile, int warp)
      : args_(args), tile_(tile), first_token_(tile.token + 16 * warp) {
    const int32_t output = min(tile.output + 8 * lane(), tile.end - 8);
    const int32_t token = min(first_token_ + lane() % 16, tokens() - 1);
    if (args.matrix.bias != nullptr) prefetch(static_cast<const T*>(args.matrix.bias) + output);
    if (kFp8) output_scale_ = __ldg(args.matrix.scales_of(output));
    if (kFp8)
      token_scale_ =
          args.input.scales != nullptr ? __ldcg(args.input.scales + token) : args.input.scale;
  }

  // What needs no accumulators is done while the tensor cores are busy.
  __device__ __forceinline__ void during_first_wgmmas() {
    if (kSumsGates) read_gate_inputs();
  }
  __device__ __forceinline__ void during_last_wgmmas() {
    if (sums_key()) sum_queries();
  }

  __device__ __forceinline__ void run(Accumulators& acc) {
    if (first_token_ >= tokens() || tile_.output >= tile_.end) return;
    if (kFp8) scale(acc);
    if (args_.matrix.bias != nullptr) add_bias(acc);
    if (!sums_key()) return store(acc);
    sum_key(acc);
  }

 private:
  static constexpr int kEights = kN / 8;

  static __device__ int lane() { return threadIdx.x % kWarp; }
  static __device__ int quad_lane() { return threadIdx.x % 4; }
  __device__ int32_t tokens() const { return args_.input.tokens; }
  __device__ int32_t token_of(int lower) const { return first_token_ + 8 * lower + lane() / 4; }
  __device__ bool sums_key() const { return kSumsGates && tile_.part < args_.gates.streams; }

  /// Memory is read and written 16 bytes at a time: by a quad's lanes, four eights side by side.
  /// This many outputs of the tile lie from this lane's first on.
  __device__ int32_t outputs_left(int lower) const {
    return token_of(lower) < tokens() ? tile_.end - tile_.output - 8 * quad_lane() : 0;
  }

  __device__ const T* hidden_of(int64_t token) const {
    const GateSumming& gates = args_.gates;
    return static_cast<const T*>(gates.hidden) + token * (gates.streams * gates.width) +
           tile_.output;
  }

  __device__ __forceinline__ void scale(Accumulators& acc) const {
    const float of_token[] = {__shfl_sync(kWholeWarp, token_scale_, lane() / 4),
                              __shfl_sync(kWholeWarp, token_scale_, lane() / 4 + 8)};
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      const float of_output = __shfl_sync(kWholeWarp, output_scale_, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) acc[4 * i + j] = acc[4 * i + j] * of_output * of_token[j / 2];
    }
  }

  __device__ __forceinline__ void add_bias(Accumulators& acc) const {
    const auto* pairs =
        static_cast<const uint32_t*>(args_.matrix.bias) + tile_.output / 2 + quad_lane();
    const int32_t eights = (tile_.end - tile_.output) / 8;
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      const float2 bias = unpack_pair<T>(i < eights ? __ldg(pairs + 4 * i) : 0);
#pragma unroll
      for (int j = 0; j < 4; ++j) acc[4 * i + j] += j % 2 == 0 ? bias.x : bias.y;
    }
  }

  __device__ __forceinline__ void store(const Accumulators& acc) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      if (first_token_ + 8 * lower >= tokens()) return;
      const int32_t left = outputs_left(lower);
      T* out = static_cast<T*>(args_.out) + token_of(lower) * args_.matrix.outputs + tile_.output +
               8 * quad_lane();
      float squares = 0;  // of the value as it is stored
#pragma unroll
      for (int i = 0; i < kEights; i += 4) {
        uint32_t words[4] = {};
#pragma unroll
        for (int j = 0; j < 4 && i + j < kEights; ++j) {
          words[j] = pack_pair<T>(acc[4 * (i + j) + 2 * lower], acc[4 * (i + j) + 2 * lower + 1]);
        }
        transpose_in_quad(words);
        // Predicated: a branch around each store costs the kernel a microsecond in all.
        st_global_if(8 * i < left, out + 8 * i, words);
#pragma unroll
        for (const uint32_t word : words) {
          const float2 pair = unpack_pair<T>(8 * i < left ? word : 0);
          squares = squares + pair.x * pair.x + pair.y * pair.y;
        }
      }
      if constexpr (kSumsGates) store_sums(lower, {squares});
    }
  }

  __device__ __forceinline__ void read_gate_inputs() {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int32_t left = sums_key() ? outputs_left(lower) : 0;
      const T* hidden = hidden_of(token_of(lower)) + 8 * quad_lane();
#pragma unroll
      for (int i = 0; i < kEights; i += 4)
        ld_global_if(8 * i < left, hidden + 8 * i, queries_[lower][i / 4]);
    }
#pragma unroll
    for (int i = 0; i < kN; i += 2 * kWarp) {
      const int32_t output = sums_key() ? min(tile_.output + i + 2 * lane(), tile_.end - 2) : 0;
      weights_[i / (2 * kWarp)] =
          __ldg(reinterpret_cast<const float2*>(args_.gates.weight + output));
    }
  }

  /// Also gives each thread the queries of its own accumulators.
  __device__ __forceinline__ void sum_queries() {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
#pragma unroll
      for (auto& words : queries_[lower]) {
#pragma unroll
        for (const uint32_t word : words) {
          const float2 query = unpack_pair<T>(word);
          query_squares_[lower] = query_squares_[lower] + query.x * query.x + query.y * query.y;
        }
        transpose_in_quad(words);
      }
    }
  }

  __device__ __forceinline__ void sum_key(const Accumulators& acc) {
    const int32_t eights = (tile_.end - tile_.output) / 8;
    float3 sums[] = {{0, query_squares_[0]}, {0, query_squares_[1]}};
#pragma unroll
    for (int i = 0; i < kEights; ++i) {
      if (i >= eights) break;
      const float2 held = weights_[i / 8];
      const float2 weight{__shfl_sync(kWholeWarp, held.x, i % 8 * 4 + quad_lane()),
                          __shfl_sync(kWholeWarp, held.y, i % 8 * 4 + quad_lane())};
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const float2 query = unpack_pair<T>(queries_[lower][i / 4][i % 4]);
        const float2 key{acc[4 * i + 2 * lower], acc[4 * i + 2 * lower + 1]};
        float3& sum = sums[lower];
        sum.x = sum.x + key.x * key.x + key.y * key.y;
        sum.z = sum.z + key.x * weight.x * query.x + key.y * weight.y * query.y;
      }
    }
    store_sums(0, sums[0]);
    store_sums(1, sums[1]);
  }

  __device__ __forceinline__ void store_sums(int lower, float3 sums) const {
    const auto over_quad = [](float sum) {
      for (int bit = 1; bit < 4; bit *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, bit);
      return __float_as_uint(sum);
    };
    const uint32_t words[] = {over_quad(sums.x), over_quad(sums.y), over_quad(sums.z), 0};
    const int64_t token = token_of(lower);
    st_global_if(quad_lane() == 0 && token < tokens(),
                 args_.gates.sums + tile_.column * args_.input.tokens + token, words);
  }

  const Sm90GemmArgs& args_;
  Tile tile_;
  int32_t first_token_;
  float output_scale_;  // of the tile's eight that has the lane's number
  float token_scale_;   // of the warp's token that has it
  float query_squares_[2] = {};
  uint32_t queries_[2][(kEights + 3) / 4][4];
  float2 weights_[(kN + 2 * kWarp - 1) / (2 * kWarp)];  // the warp's lanes have a pair each in turn
};

}  // namespace engram::cuda
