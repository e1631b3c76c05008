// The shapes of sm90_gemm.cuh's tiles and pipelines for a call.
#include "backends/cuda/gemm/sm90_gemm.cuh"

namespace engram::cuda {
namespace {

constexpr int kSharedBytes = 208 << 10;  // leaves room for blocks of the kernels before and after
constexpr int kMostBlockTokens = 2 * kWgmmaM;
constexpr int kMulticastTokens = 32;  // with fewer, a cluster's start costs more than it saves
constexpr int kBandTokens = 2048;

// The bytes of 16-bit weights that a block has in flight, where they bound the time. The first
// figure keeps DRAM busy. The second is for while the fetch kernel runs, each of whose loads queues
// behind them. Folded rows take more such loads, and do best with two thirds of both.
constexpr int kInFlightBytes = 80 << 10;
constexpr int kFirstInFlightBytes = 40 << 10;

struct Call {
  const WeightMatrix& weights;
  const ProjectionInput& input;
  GateSumming gates;
  void* out;
  const Stream& stream;

  Tiles tiles_of(int block_outputs) const {
    Multicast multicast = Multicast::kNone;
    if (input.tokens > kMulticastTokens) multicast = Multicast::kActivations;
    // An odd number of tiles down would leave half of each last cluster idle. GateSumming numbers
    // the tiles across, and so has none there that is empty.
    if (ceil_div(input.tokens, kMostBlockTokens) % 2 == 0 || gates.sums != nullptr)
      multicast = Multicast::kWeights;
    const Parts parts = gates.sums != nullptr ? Parts{gates.streams + 1, gates.width}
                                              : Parts{1, int32_t(weights.outputs)};
    return {input.tokens,  parts,     int(std::min<int64_t>(input.tokens, kMostBlockTokens)),
            block_outputs, multicast, kBandTokens};
  }

  /// Tiles of up to n outputs. Where the weights are read once, all multiprocessors share that.
  Tiles tiles(int n) const {
    const Tiles widest = tiles_of(n);
    if (widest.down > 1 || gates.sums != nullptr) return widest;
    const int blocks = widest.waves(stream.multiprocessors) *
                       (stream.multiprocessors / widest.cluster() * widest.cluster());
    const int columns = widest.multicast == Multicast::kWeights ? blocks / 2 : blocks;
    return tiles_of(round_up(ceil_div(weights.outputs, columns), 8));
  }
};

template <class Operand, class T, int kN, int kWarpgroups, bool kSumsGates>
Tiles run(const Call& call) {
  using Roles = decltype(sm90_gemm_roles<Operand, kN, kWarpgroups, kSumsGates>());
  const auto& [weights, input, gates, out, stream] = call;
  const Tiles tiles = call.tiles(kN);
  const int64_t row_bytes = bytes_of(input.dtype, weights.inputs);
  const int weight_bytes = tiles.block_outputs * kBlockKBytes;
  const int overhang = kN * kBlockKBytes - weight_bytes;  // read past the last stage
  // With many tokens both operands get as many stages. With few, the activations get enough for 96
  // rows in all, but no fewer than 4, and the weights get the rest of the shared memory.
  const bool many = input.tokens > kMostBlockTokens;
  const int rows = round_up(tiles.block_tokens, 8);
  const int even = (kSharedBytes - overhang) / (rows * kBlockKBytes + weight_bytes);
  const TmaOperand a(input.rows, input.tokens, row_bytes, tiles.block_tokens,
                     many ? even : std::max(4, 96 / rows));
  const TmaOperand b(weights.data, weights.outputs, row_bytes, tiles.block_outputs,
                     (kSharedBytes - overhang - a.stages * a.stage_bytes) / weight_bytes);
  const auto loads_of = [&](int bytes) {
    if (input.scales != nullptr) bytes = bytes * 2 / 3;
    return many ? b.stages : int32_t(clamp(bytes / weight_bytes, 1, b.stages));
  };
  const Sm90GemmArgs args{{b, a, tiles, loads_of(kFirstInFlightBytes), loads_of(kInFlightBytes)},
                          weights,
                          input,
                          gates,
                          out};
  launch(sm90_gemm_kernel<Operand, T, kN, kSumsGates, Roles>,
         {.blocks = tiles.blocks(stream.multiprocessors),
          .threads = Roles::kThreads,
          .shared_bytes = args.operands.shared_bytes() + overhang,
          .cluster = tiles.cluster()},
         stream, args);
  return tiles;
}

/// With the instruction whose waves take the least time. Each has a start and an end, which count
/// as a few more outputs.
template <class Operand, class T, int kWarpgroups, bool kSumsGates, int... kN>
Tiles run_best(const Call& call) {
  const auto cost = [&](int n) {
    return int64_t{call.tiles_of(n).waves(call.stream.multiprocessors)} * (n + 32);
  };
  using Choice = std::pair<int64_t, Tiles (*)(const Call&)>;
  return std::min({Choice{cost(kN), run<Operand, T, kN, kWarpgroups, kSumsGates>}...},
                  [](const Choice& a, const Choice& b) { return a.first < b.first; })
      .second(call);
}

}  // namespace

bool supports_sm90_gemm(const WeightMatrix& weights, Target target) {
  return target.has_wgmma() && weights.dtype != DType::kF32 && weights.outputs % 8 == 0 &&
         weights.outputs <= INT32_MAX / 2 && weights.inputs % 16 == 0;
}

void sm90_gemm(const WeightMatrix& weights, const ProjectionInput& input, void* out,
               const Stream& stream) {
  const Call call{weights, input, {}, out, stream};
  const bool few = input.tokens <= kWgmmaM;
  with_half(weights.dtype, [&]<class T>(T) {
    if (input.dtype == DType::kE4M3) {
      few ? run<E4M3, T, 128, 1, false>(call) : run_best<E4M3, T, 2, false, 128, 200>(call);
    } else {
      few ? run<T, T, 128, 1, false>(call) : run_best<T, T, 2, false, 128, 160, 200, 256>(call);
    }
  });
}

int sm90_gemm(const WeightMatrix& weights, const ProjectionInput& input, const GateSumming& gates,
              void* out, const Stream& stream) {
  const Call call{weights, input, gates, out, stream};
  int part_tiles = 0;
  with_half(weights.dtype,
            [&]<class T>(T) { part_tiles = run_best<T, T, 2, true, 200, 256>(call).part_tiles; });
  return part_tiles;
}

}  // namespace engram::cuda
