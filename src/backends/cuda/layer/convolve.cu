// The second half of the tail: out = hidden + gate * value + silu(convolution), and the new
// entries of the slots. Nothing is summed here, so warps are independent and any shape works.
//
// A warp keeps one stream's 32 packs of columns for all of its tokens, with their newest taps in
// registers: the taps of a token are three times the bytes of everything else that it needs. The
// warps of a block are the streams of the same columns, and share the values through L1.
#include "backends/cuda/common/gate_sums.cuh"
#include "backends/cuda/layer/slots.cuh"

namespace engram::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kBlocksEach = 5;  // for each multiprocessor
constexpr int kConvolveBlocksEach = 5;
constexpr int kGroup = 4;  // taps that are loaded together

/// One input of the convolution: scale * values[column].
struct Source {
  const uint8_t* values = nullptr;  // null for zeros
  float scale = 0;
};

template <class P, class T>
struct Columns {
  using Row = Floats<P::kSize>;

  const TailArgs& args;
  int32_t stream;
  int32_t column;
  bool inside;  // the lanes past the width only take part in shuffles

  static constexpr bool kWide = P::kSize > 1;

  /// Slots may lie at any alignment, and then the narrow form of this kernel runs.
  template <class Bits>
  static __device__ Bits get(const void* from) {
    return kWide ? *static_cast<const Bits*>(from) : load<Bits>(from);
  }

  template <class Bits>
  static __device__ void put(void* to, Bits bits) {
    if (kWide) *static_cast<Bits*>(to) = bits;
    if (!kWide) store(to, bits);
  }

  __device__ int64_t channel() const { return int64_t{stream} * args.width + column; }

  /// Taps are counted from the newest here.
  __device__ void read_taps(int first, Row (&taps)[kGroup]) const {
#pragma unroll
    for (int j = 0; j < kGroup; ++j) {
      const int64_t tap = args.taps - 1 - first - j;
      taps[j] = tap < 0 ? Row{}
                        : Row::read(args.tap_weights + tap * args.streams * args.width + channel());
    }
  }

  __device__ Source source(int32_t token, const TokenPlan& plan, int tap) const {
    const int32_t back = tap * args.dilation;
    const int32_t position = plan.position - back;
    if (back > args.history || (position < 0 && !plan.has_history)) return {};
    if (position >= 0) {
      const int64_t t = token - back;
      const float scale = args.gates[t * args.streams + stream].scale;
      const T* value = static_cast<const T*>(args.projected) +
                       (t * (args.streams + 1) + args.streams) * args.width;
      const bool silent = args.tokens[t].masked || args.taps == 0;
      return {reinterpret_cast<const uint8_t*>(value), silent ? 0.0F : scale};
    }
    const SlotLayout& layout = args.batch.state.layout;
    if (is_overwritten(layout, position, plan.length)) {
      const int64_t row = token - back + args.history;
      return {args.saved_values + row * layout.value_bytes,
              args.saved_scales[row * args.streams + stream]};
    }
    const int32_t index = plan.index - back + (plan.index < back ? layout.length : 0);
    return {plan.slot + layout.value_at(index),
            get<float>(plan.slot + layout.scales_at(index) + sizeof(float) * stream)};
  }

  /// Each lane finds one tap's source for the warp. Returns the values of the group's newest tap.
  __device__ P add_taps(int32_t token, const TokenPlan& plan, int first, const Row (&taps)[kGroup],
                        Row& sum) const {
    const Source mine = source(token, plan, first + threadIdx.x % kGroup);
    P values[kGroup] = {};
#pragma unroll
    for (int j = 0; j < kGroup; ++j) {
      const uintptr_t row = __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(mine.values), j);
      if (row == 0) continue;
      values[j].bits = get<typename P::Bits>(reinterpret_cast<const T*>(row) + column);
    }
#pragma unroll
    for (int j = 0; j < kGroup; ++j) {
      const float scale = __shfl_sync(kWholeWarp, mine.scale, j);
      const Row value = values[j].floats();
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) sum[i] += taps[j][i] * (scale * value[i]);
    }
    return values[0];
  }

  __device__ void write_entry(uint8_t* slot, int32_t index, float scale, P value) const {
    const SlotLayout& layout = args.batch.state.layout;
    if (column == 0) put(slot + layout.scales_at(index) + sizeof(float) * stream, scale);
    if (stream == 0) put(slot + layout.value_at(index) + sizeof(T) * column, value.bits);
  }

  /// The verdict is looked at last, so that no load waits for it.
  __device__ void finish(int32_t token, const TokenPlan& plan, const Row (&taps)[kGroup]) const {
    const int64_t item = int64_t{token} * args.streams + stream;
    P hidden = P::stream(static_cast<const T*>(args.hidden) + item * args.width + column);
    const int32_t verdict = plan.sequence < 0 ? 0 : args.runs[plan.sequence];
    const Gate gate = plan.masked ? Gate{} : args.gates[item];
    Row sum{};
    const P value = add_taps(token, plan, 0, taps, sum);
#pragma unroll 1
    for (int first = kGroup; !kWide && first < args.taps; first += kGroup) {
      Row older[kGroup];
      read_taps(first, older);
      add_taps(token, plan, first, older, sum);
    }
    if (!inside) return;

    if (verdict != 0) {
      Row out = hidden.floats();
      const Row values = value.floats();
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) out[i] += gate.gate * values[i] + quick_silu(sum[i]);
      hidden = P::of(out.at);
    }
    if (!args.is_swept(token, plan)) {
      hidden.write(static_cast<T*>(args.out) + item * args.width + column);
      if (args.out_gates != nullptr && column == 0) args.out_gates[item] = verdict ? gate.gate : 0;
    }

    const StateView& state = args.batch.state;
    if (verdict == 0 || plan.slot == nullptr || args.history == 0) return;
    if (plan.position + state.layout.length >= plan.length) {
      write_entry(plan.slot, plan.index, gate.scale, value);
    }
    if (plan.in_snapshot) {
      write_entry(state.slot(args.batch.snapshot_targets[plan.sequence]), plan.index, gate.scale,
                  value);
    }
  }
};

__device__ TokenPlan read_plan(const TokenPlan* plan) {
  static_assert(sizeof(TokenPlan) == 32);
  const auto* halves = reinterpret_cast<const uint4*>(plan);
  const uint4 bits[] = {__ldcg(halves), __ldcg(halves + 1)};
  return load<TokenPlan>(bits);
}

template <class P, class T>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksEach)
    convolve_kernel(const __grid_constant__ TailArgs args) {
  const unsigned unit = blockIdx.x * kWarps + threadIdx.y;
  const int32_t column = (unit / args.streams * kWarp + threadIdx.x) * P::kSize;
  const bool inside = column < args.width;
  const Columns<P, T> columns{args, int32_t(unit % args.streams), inside ? column : 0, inside};
  Floats<P::kSize> taps[kGroup];
  columns.read_taps(0, taps);

  int32_t token = blockIdx.y;
  TokenPlan plan = read_plan(args.tokens + token);
  await_previous();
  const bool listed = args.tile > 0;
  const int32_t count = listed ? *args.left_count : args.batch.tokens;
  for (int32_t i = blockIdx.y; i < count; i += gridDim.y) {
    if (listed || i != blockIdx.y) {
      token = listed ? args.left[i] : i;
      plan = read_plan(args.tokens + token);
    }
    columns.finish(token, plan, taps);
  }
}

}  // namespace

void convolve(const TailArgs& args, const Stream& stream) {
  const StateView& state = args.batch.state;
  const bool wide =
      args.is_wide() && args.taps <= kGroup && all_aligned(16, state.data.as<void>(), state.stride);
  with_pack(args.dtype, wide, [&]<class P, class T>(P, T) {
    const unsigned across = ceil_div(ceil_div(args.width, kWarp * P::kSize) * args.streams, kWarps);
    // One wave of blocks, each with the same number of tokens.
    const int64_t resident =
        std::max<int64_t>(kConvolveBlocksEach * stream.multiprocessors / across, 1);
    const unsigned down = ceil_div(args.batch.tokens, ceil_div(args.batch.tokens, resident));
    launch(convolve_kernel<P, T>, {{across, down}, {kWarp, kWarps}}, stream, args);
  });
}

}  // namespace engram::cuda
