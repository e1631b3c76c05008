// The second half of the tail: out = hidden + gate * value + silu(convolution), and the new
// entries of the slots. Nothing is summed here, so warps are independent and any shape works.
//
// A warp keeps one stream's 32 packs of columns for all of its tokens, with their newest taps in
// registers: the taps of a token are three times the bytes of everything else that it needs. The
// warps of a block are the streams of the same columns, and share the values through L1. All the
// loads of a token are started before any is looked at.
#include "backends/cuda/mixer/slots.cuh"
#include "backends/cuda/mixer/term.cuh"

namespace engram::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kBlocksEach = 5;  // for each multiprocessor
constexpr int kGroup = 4;       // taps that are loaded together

/// Rows of values, and of a scale for each stream, by their distances in bytes.
struct Rows {
  const uint8_t* values;
  const uint8_t* scales;
  uint32_t value_stride;
  uint32_t scale_stride;
  uint32_t stream_stride;
};

struct Args : TailArgs {
  Rows fresh;  // this call's tokens
  Rows saved;
  int64_t ring_values;  // from a slot's start
  int64_t ring_scales;
  uint32_t channels;
};

/// One input of the convolution: *scale * values[column]. Null stands for zeros.
struct Source {
  const uint8_t* values = nullptr;
  const uint8_t* scale = nullptr;
};

template <class P, class T>
struct Columns {
  using Row = Floats<P::kSize>;
  static constexpr bool kWide = P::kSize > 1;

  const Args& args;
  uint32_t stream;
  uint32_t column;
  bool inside;  // the lanes past the width only take part in shuffles

  /// Slots may lie at any alignment, and then the narrow form of this kernel runs.
  template <class Bits>
  static __device__ Bits get(const void* from) {
    __builtin_assume(__isGlobal(from));
    return kWide ? *static_cast<const Bits*>(from) : load<Bits>(from);
  }

  template <class Bits>
  static __device__ void put(const void* place, Bits bits) {
    void* to = const_cast<void*>(place);
    __builtin_assume(__isGlobal(to));
    if (kWide) *static_cast<Bits*>(to) = bits;
    if (!kWide) store(to, bits);
  }

  __device__ uint32_t channel() const { return stream * args.width + column; }

  /// Taps are counted from the newest here.
  __device__ void read_taps(int first, Row (&taps)[kGroup]) const {
#pragma unroll
    for (int j = 0; j < kGroup; ++j) {
      const int64_t tap = args.taps - 1 - first - j;
      taps[j] = tap < 0 ? Row{} : Row::read(args.tap_weights + tap * args.channels + channel());
    }
  }

  __device__ Source row_of(const Rows& rows, uint32_t row) const {
    return {rows.values + uint64_t{row} * rows.value_stride,
            rows.scales + uint64_t{row} * rows.scale_stride + stream * rows.stream_stride};
  }

  __device__ Source entry_of(const uint8_t* slot, uint32_t index) const {
    return row_of({slot + args.ring_values, slot + args.ring_scales, args.saved.value_stride,
                   args.saved.scale_stride, sizeof(float)},
                  index);
  }

  __device__ Source source(const TokenPlan& plan, int tap) const {
    const SlotLayout& layout = args.batch.state.layout;
    const int32_t back = tap * args.dilation;
    const int32_t position = plan.position - back;
    if (back > args.history || (position < 0 && !plan.has_history)) return {};
    if (position >= 0) return row_of(args.fresh, plan.token - back);
    if (is_overwritten(layout, position, plan.length)) {
      return row_of(args.saved, plan.token - back + args.history);
    }
    return entry_of(plan.slot, layout.before(plan.index, back));
  }

  /// Each lane finds one tap's source for the warp. Returns the values of the group's newest tap.
  __device__ P add_taps(const TokenPlan& plan, int first, const Row (&taps)[kGroup],
                        Row& sum) const {
    const Source mine = source(plan, first + threadIdx.x % kGroup);
    float scale = 0;
    if (mine.scale != nullptr) scale = get<float>(mine.scale);
    P values[kGroup] = {};
#pragma unroll
    for (int j = 0; j < kGroup; ++j) {
      const uintptr_t row = __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(mine.values), j);
      if (row != 0) values[j].bits = get<typename P::Bits>(reinterpret_cast<T*>(row) + column);
    }
    __syncwarp();  // keeps the compiler from saving registers by loading the last tap later
#pragma unroll
    for (int j = 0; j < kGroup; ++j) {
      const Row input = values[j].floats() * __shfl_sync(kWholeWarp, scale, j);
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) sum[i] += taps[j][i] * input[i];
    }
    return values[0];
  }

  __device__ void write_entry(uint8_t* slot, int32_t index, float scale, P value) const {
    const Source entry = entry_of(slot, index);
    if (column == 0) put(entry.scale, scale);
    if (stream == 0) put(entry.values + sizeof(T) * column, value.bits);
  }

  __device__ void prefetch_token(uint32_t token) const {
    prefetch(static_cast<const T*>(args.hidden) + uint64_t{token} * args.channels + channel());
    prefetch(row_of(args.fresh, token).values + sizeof(T) * column);
  }

  __device__ void finish(const TokenPlan& plan, const Row (&taps)[kGroup]) const {
    const uint64_t at = uint64_t{uint32_t(plan.token)} * args.channels + channel();
    const uint64_t item = uint64_t{uint32_t(plan.token)} * uint32_t(args.streams) + stream;
    P hidden = P::stream(static_cast<const T*>(args.hidden) + at);
    const Verdict verdict = args.verdicts[plan.sequence];
    const Gate gate = args.gates[item];
    Row sum{};
    const P value = add_taps(plan, 0, taps, sum);
#pragma unroll 1
    for (int first = kGroup; !kWide && first < args.taps; first += kGroup) {
      Row older[kGroup];
      read_taps(first, older);
      add_taps(plan, first, older, sum);
    }
    if (!inside) return;

    if (!args.is_swept(plan)) {
      Row out = hidden.floats();
      const Row values = value.floats();
      if (args.term() == Term::kWeighted) {
        GatedValue<Term::kWeighted, P::kSize> gated;
        gated.read(args, stream, column);
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) out[i] += gated(gate, values[i], i);
      } else {
#pragma unroll
        for (int i = 0; i < P::kSize; ++i) out[i] += gate.gate * values[i] + quick_silu(sum[i]);
      }
      output_for(verdict, P::of(out.at), hidden).write(static_cast<T*>(args.out) + at);
      if (args.out_gates != nullptr && column == 0)
        args.out_gates[item] = gate_for(verdict, gate.gate);
    }

    const StateView& state = args.batch.state;
    if (verdict != Verdict::kRuns || plan.slot == nullptr || args.history == 0) return;
    if (stream != 0 && column != 0) return;
    if (plan.position + state.layout.length >= plan.length) {
      write_entry(plan.slot, plan.index, gate.scale, value);
    }
    if (plan.in_snapshot) {
      write_entry(state.slot(args.batch.snapshot_targets[plan.sequence]), plan.index, gate.scale,
                  value);
    }
  }
};

template <class P, class T>
__global__ void __launch_bounds__(kWarps* kWarp, kBlocksEach)
    convolve_kernel(const __grid_constant__ Args args) {
  const unsigned unit = blockIdx.x * kWarps + threadIdx.y;
  const unsigned column = (unit / args.streams * kWarp + threadIdx.x) * P::kSize;
  const bool inside = column < args.width;
  const Columns<P, T> columns{args, unit % args.streams, inside ? column : 0, inside};
  Floats<P::kSize> taps[kGroup];
  columns.read_taps(0, taps);

  // The fetch wrote the tokens' plans long ago, but the sweep's list is new.
  const bool listed = args.tile > 0;
  const TokenPlan* plans = listed ? args.left : args.tokens;
  TokenPlan plan = read_past_l1(args.tokens + blockIdx.y);
  pdl_wait();
  if (listed) plan = plans[blockIdx.y];
  const int32_t count = listed ? *args.left_count : args.batch.tokens;
  // Reading a later plan's token brings that plan into L1, and tells which rows to prefetch.
  const auto token_at = [&](int32_t i) { return i < count ? plans[i].token : -1; };
  int32_t next = token_at(blockIdx.y + gridDim.y);
  for (int32_t i = blockIdx.y; i < count;) {
    i += gridDim.y;
    if (listed && next >= 0) columns.prefetch_token(next);
    next = token_at(i + gridDim.y);
    columns.finish(plan, taps);
    if (i < count) plan = plans[i];
  }
}

Args args_of(const TailArgs& tail) {
  const SlotLayout& layout = tail.batch.state.layout;
  const uint32_t streams = tail.streams;
  const uint32_t row = bytes_of(tail.dtype, tail.width);
  const auto bytes = [](const void* array) { return static_cast<const uint8_t*>(array); };
  return {tail,
          {bytes(tail.projected) + streams * row, bytes(&tail.gates->scale), (streams + 1) * row,
           streams * uint32_t{sizeof(Gate)}, sizeof(Gate)},
          {tail.saved_values, bytes(tail.saved_scales), row, streams * uint32_t{sizeof(float)},
           sizeof(float)},
          layout.value_at(0),
          layout.scales_at(0),
          streams * tail.width};
}

}  // namespace

void convolve(const TailArgs& args, const Stream& stream) {
  const bool wide = args.is_wide() && args.has_wide_slots() && args.taps <= kGroup;
  with_pack(args.dtype, wide, [&]<class P, class T>(P, T) {
    const unsigned across = ceil_div(ceil_div(args.width, kWarp * P::kSize) * args.streams, kWarps);
    // One wave of blocks, each with the same number of tokens.
    const int64_t resident = std::max<int64_t>(kBlocksEach * stream.multiprocessors / across, 1);
    const unsigned down = ceil_div(args.batch.tokens, ceil_div(args.batch.tokens, resident));
    launch(convolve_kernel<P, T>, {{across, down}, {kWarp, kWarps}}, stream, args_of(args));
  });
}

}  // namespace engram::cuda
