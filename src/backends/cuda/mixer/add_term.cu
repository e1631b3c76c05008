// The whole tail of a layer without a convolution, for any number of tokens.
//
// Tokens are then independent. A block takes one stream of a few tokens, and each thread several
// packs of columns, whose weights stay in registers. With one pack, the block's reduction would
// make the kernel bound by its instructions. The next token's rows are prefetched into L2.
//
// The slots have only tokens, which the first blocks write. No other block reads a slot, so none
// waits. After a prefetch they would have to, to see whether it is stale: then gate() comes first,
// and does both.
#include "backends/cuda/mixer/slots.cuh"
#include "backends/cuda/mixer/term.cuh"

namespace engram::cuda {
namespace {

constexpr int kMostThreads = 512;  // on a multiprocessor too, for their registers

// Blocks of more tokens would end further apart, and those of fewer load their weights too often.
constexpr int kMostBlockTokens = 8;

/// As many as leave registers for the term's weights.
__host__ __device__ constexpr int packs_for(Term term) { return term == Term::kGated ? 4 : 2; }

struct Args : TailArgs {
  unsigned slot_blocks;
  int32_t block_tokens;
};

/// One thread's columns of one stream, at one token after the other.
template <class T, Term kTerm>
class Columns {
 public:
  __device__ Columns(const Args& args, uint32_t stream, uint32_t token)
      : args_(args), stream_(stream), token_(token) {
    const uint32_t column = (threadIdx.x / kWarp * kPacks * kWarp + threadIdx.x % kWarp) * P::kSize;
    left_ = args.width - column;
    query_ = static_cast<const T*>(args.hidden) + uint64_t{item()} * args.width + column;
    key_ = static_cast<const T*>(args.projected) + uint64_t{item() + token} * args.width + column;
#pragma unroll
    for (int j = 0; j < kPacks; ++j) {
      const uint32_t at = is_inside(j) ? column + j * kPackStep : 0;
      weights_[j] = Row::read(args.gate_weight + (stream * args.width + at));
      gated_[j].read(args, stream, at);
    }
  }

  /// Adds the term to this token, and goes on to the next. Only the keys and the value need the
  /// GEMM, so if it `may_be_early`, the rest is read before waiting for that.
  __device__ __forceinline__ void add(WarpSums& shared, bool may_be_early, bool has_next) {
    const uint32_t channels = args_.streams * args_.width;
    const uint32_t key_to_value = channels - stream_ * args_.width;
    const TokenPlan plan = read_past_l1(args_.tokens + token_);
    const Packs queries = read(query_);
    if (may_be_early) pdl_wait();
    const Packs key = read(key_);
    const Packs value = read(key_ + key_to_value);
    T* out = opaque(static_cast<T*>(args_.out) + (query_ - static_cast<const T*>(args_.hidden)));
    query_ += channels;
    key_ += channels + args_.width;
    if (has_next && threadIdx.x == 0) {
      const int32_t bytes = args_.width * sizeof(T);
      prefetch_bytes(query_, bytes);
      prefetch_bytes(key_, bytes);
      if (stream_ == 0) prefetch_bytes(key_ + key_to_value, bytes);
    }
    const Verdict verdict = args_.stamped ? args_.verdicts[plan.sequence]
                                          : read_past_l1(args_.sequences + plan.sequence).verdict();

    Sums sums;
#pragma unroll
    for (int j = 0; j < kPacks; ++j) {
      sums.add(key.at[j].floats(), queries.at[j].floats(),
               kTerm == Term::kWeighted ? value.at[j].floats() : Row{}, weights_[j]);
    }
    Gate gate = gate_from(args_, kTerm, sums.over_block(shared));
    if (plan.masked) gate = {};

#pragma unroll
    for (int j = 0; j < kPacks; ++j) {
      const Row values = value.at[j].floats();
      Row sum = queries.at[j].floats();
#pragma unroll
      for (int i = 0; i < P::kSize; ++i) sum[i] += gated_[j](gate, values[i], i);
      const P result = output_for(verdict, P::of(sum.at), queries.at[j]);
      if (is_inside(j)) result.write(out + j * kPackStep);
    }
    if (threadIdx.x == 0 && args_.out_gates != nullptr)
      args_.out_gates[item()] = gate_for(verdict, gate.gate);
    ++token_;
  }

 private:
  using P = Pack<T>;
  using Row = Floats<P::kSize>;
  static constexpr int kPacks = packs_for(kTerm);
  static constexpr int kPackStep = kWarp * P::kSize;

  struct Packs {
    P at[kPacks];
  };

  __device__ bool is_inside(int j) const { return j * kPackStep < left_; }
  __device__ uint32_t item() const { return token_ * args_.streams + stream_; }

  /// Past the row's end they are zeros.
  __device__ Packs read(const T* row) const {
    const T* first = opaque(row);
    Packs packs;
#pragma unroll
    for (int j = 0; j < kPacks; ++j)
      packs.at[j] = is_inside(j) ? P::stream(first + j * kPackStep) : P{};
    return packs;
  }

  const Args& args_;
  uint32_t stream_;
  uint32_t token_;
  int32_t left_;  // columns of the row from the thread's first on
  const T* query_;
  const T* key_;
  Row weights_[kPacks];
  GatedValue<kTerm, P::kSize> gated_[kPacks];
};

template <class T, Term kTerm>
__global__ void __launch_bounds__(kMostThreads, 1)
    add_term_kernel(const __grid_constant__ Args args) {
  __shared__ WarpSums shared[2];
  if (blockIdx.x < args.slot_blocks) {
    // The GEMM touches neither the batch nor the slots.
    args.overlaps_gemm ? empty_l1() : pdl_wait();
    const int64_t b = int64_t{blockIdx.x} * (blockDim.x / kWarp) + threadIdx.x / kWarp;
    if (b < args.batch.sequences) open_slot(args, b);
    return pdl_wait();
  }
  const uint32_t block = blockIdx.x - args.slot_blocks;
  const int32_t first = block / args.streams * args.block_tokens;
  const int32_t count = min(args.block_tokens, int32_t(args.batch.tokens) - first);
  Columns<T, kTerm> columns(args, block % args.streams, first);
  if (!args.overlaps_gemm) pdl_wait();
#pragma unroll 1
  for (int i = 0; i < count; ++i)
    columns.add(shared[i % 2], i == 0 && args.overlaps_gemm, i + 1 < count);
}

int threads_of(const TailArgs& args) {
  return round_up(ceil_div(args.row_threads(), packs_for(args.term())), kWarp);
}

}  // namespace

bool supports_add_term(const TailArgs& args) {
  return args.taps == 0 && args.is_wide() && threads_of(args) <= kMostThreads &&
         args.batch.tokens * (args.streams + 1) <= INT32_MAX;
}

void add_term(const TailArgs& args, const Stream& stream) {
  const Batch& batch = args.batch;
  const unsigned threads = threads_of(args);
  const unsigned slot_blocks =
      batch.state && !args.stamped ? ceil_div(batch.sequences, threads / kWarp) : 0;
  // One wave of blocks, if the tokens allow.
  const int64_t resident = kMostThreads / threads * stream.multiprocessors;
  const int32_t block_tokens =
      clamp(ceil_div(batch.tokens * args.streams, resident), 1, kMostBlockTokens);
  const unsigned blocks = slot_blocks + ceil_div(batch.tokens, block_tokens) * args.streams;
  with_activation(args.dtype, [&]<class T>(T) {
    launch(args.term() == Term::kGated ? add_term_kernel<T, Term::kGated>
                                       : add_term_kernel<T, Term::kWeighted>,
           {blocks, threads}, stream, Args{args, slot_blocks, block_tokens});
  });
}

}  // namespace engram::cuda
