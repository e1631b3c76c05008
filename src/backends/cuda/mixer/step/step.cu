// The whole tail in one launch, for sequences of one token. Longer ones work too, but slowly.
//
// The time is a chain of dependent loads: a token's plan, then its rows and history, then the word
// that lets its slot be written. A block takes one stream of a few tokens, and each thread one pack
// of columns, whose weights stay in registers. The first warp finds the rows for all, and judges
// the tokens while those are on their way. The last blocks write the slots; see keep_slot.cuh.
//
// A token whose convolution reaches other tokens of the call needs their scales. It gets only its
// gate in the first round, which never waits, and is done again in a second.
#include "backends/cuda/mixer/step/columns.cuh"
#include "backends/cuda/mixer/step/keep_slot.cuh"

namespace engram::cuda {
namespace {

constexpr int kMostThreads = 640;  // on a multiprocessor too, for their registers
constexpr int kLongestRing = 32;   // one warp writes a slot, an entry at a time

template <class T>
__device__ __forceinline__ void finish_tokens(const StepArgs& args, uint32_t ticket) {
  using P = Pack<T>;
  __shared__ Notes notes;
  __shared__ WarpSums shared[2];
  const uint32_t stream = ticket % args.streams;
  const int32_t first = ticket / args.streams * args.block_tokens;
  const int32_t count = min(args.block_tokens, int32_t(args.batch.tokens) - first);
  const Leader leader{args, notes, stream, first, count};
  const bool leads = threadIdx.x < kWarp;
  Columns<T> columns{args, notes, stream};

  prefetch(columns.query(first));
  if (leads) leader.find_history();
  columns.read_weights();
  __syncthreads();

  const auto waits = [&](int i) { return notes.plans[i].position >= args.dilation; };
  bool second_round = false;
#pragma unroll 1
  for (int visit = 0, parity = 0; visit < (second_round ? 2 : 1) * count; ++visit) {
    const bool again = visit >= count;
    const int i = again ? visit - count : visit;
    const int32_t token = first + i;
    if (visit == count) {
      if (leads) leader.await_scales();
      __syncthreads();
    }
    if (again && !waits(i)) continue;

    const auto old = columns.read_history(i);
    const P hidden = P::stream(columns.query(token));
    P key = P::stream(columns.key(token));
    P value = P::stream(columns.value(token));
    if (visit + 1 < count) {
      prefetch(columns.query(token + 1));
      columns.prefetch_history(i + 1);
    }
    if (visit == 0 && leads) leader.judge();
    const auto older = columns.convolve(old);
    if (visit == 0 && args.overlaps_gemm) {  // then these two were not there yet
      pdl_wait();
      key = P::stream(columns.key(token));
      value = P::stream(columns.value(token));
    }

    Sums sums;
    if (columns.inside) sums.add(key.floats(), hidden.floats(), value.floats(), columns.weight);
    Gate gate = gate_from(args, Term::kConvolved, sums.over_block(shared[parity ^= 1]));
    if (notes.plans[i].masked) gate = {};
    const bool done = again || !waits(i);
    second_round |= !done;
    if (threadIdx.x == 0) {
      set_mark(args.marks + columns.item(token), done ? Progress::kDone : Progress::kGated,
               gate.scale);
    }
    if (done && columns.inside) {
      columns.write(token, hidden, value.floats(), older, gate, notes.verdicts[i]);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kMostThreads, 1)
    step_kernel(const __grid_constant__ StepArgs args) {
  if (!args.overlaps_gemm) pdl_wait();
  const uint32_t ticket = draw_ticket(args.tickets);
  if (ticket < args.first_keeper) return finish_tokens<T>(args, ticket);
  const unsigned b = (ticket - args.first_keeper) * (blockDim.x / kWarp) + threadIdx.x / kWarp;
  // The projection touches neither the batch nor the slots, so only the values wait for it.
  if (args.overlaps_gemm) empty_l1();
  if (b < args.batch.sequences) keep_slot(args, b, read_past_l1(args.sequences + b));
  pdl_wait();
}

}  // namespace

bool supports_step(const TailArgs& args) {
  const Batch& batch = args.batch;
  const StateView& state = batch.state;
  // Rows are counted in 32 bits.
  return batch.tokens + batch.sequences <= UINT16_MAX && args.is_wide() && args.taps > 0 &&
         args.taps <= kTaps && args.streams <= kWarp && args.row_threads() <= kMostThreads &&
         args.has_wide_slots() && (!state || state.layout.length <= kLongestRing);
}

void step(const TailArgs& args, const Stream& stream) {
  const Batch& batch = args.batch;
  const unsigned threads = args.row_threads();
  const SlotLayout& layout = batch.state.layout;
  // One wave of blocks, if the tokens allow. A keeper that starts late costs less than a token
  // more.
  const int64_t groups =
      std::max<int64_t>(kMostThreads / threads * stream.multiprocessors / args.streams, 1);
  const int32_t block_tokens = clamp(ceil_div(batch.tokens, groups), 1, kBlockTokens);
  const StepArgs all{args,
                     block_tokens,
                     uint32_t(ceil_div(batch.tokens, block_tokens) * args.streams),
                     uint32_t(bytes_of(args.dtype, args.width)),
                     uint32_t(layout.value_at(0)),
                     uint32_t(layout.scales_at(0))};
  const int64_t keepers = batch.state ? ceil_div(batch.sequences, threads / kWarp) : 0;
  const unsigned blocks = all.first_keeper + keepers;
  with_activation(args.dtype, [&]<class T>(T) {
    launch(step_kernel<T>, {blocks, threads}, stream, all);
  });
}

}  // namespace engram::cuda
