// Checks, hash, fetch and dequantization in one launch.
//
// The first blocks check the batch, the next ones fetch rows, and the last ones prefetch the GEMM's
// weights into L2. The rows of a sequence that turns out to be at fault are fetched like any
// others, and never used.
#include "backends/cuda/hash/check_batch.cuh"
#include "backends/cuda/mixer/fold_rows.cuh"
#include "backends/cuda/mixer/kernels.hpp"
#include "backends/cuda/mixer/normalize_rows.cuh"

namespace engram::cuda {
namespace {

constexpr int kThreads = kCheckThreads;
static_assert(kThreads == kRowThreads);

using FoldedRows = formats::Rows<Encoding::kFp8Blocks>;

struct Args : FetchArgs {
  int check_blocks;
  int block_rows;
  unsigned first_warmer;
  float warm_delay;  // nanoseconds from one row to the next
  bool by_eight;
};

/// While decoding, token t is sequence t. Trying that first saves a binary search's chain of loads.
__device__ __forceinline__ Sequence find_sequence(const Batch& batch, int32_t token) {
  if (batch.sequences == 0) return {};
  Sequence s = sequence_span(batch, token);
  if (token < s.begin || token >= s.end) s = sequence_span(batch, sequence_index_of(batch, token));
  s.live = s.live && token >= s.begin && token < s.end;
  return s;
}

__device__ TokenPlan plan_token(const Batch& batch, const Sequence& s, int64_t token) {
  TokenPlan plan{nullptr, int32_t(token), int32_t(s.index)};
  if (!s.live) return plan;
  plan.position = token - s.begin;
  plan.length = s.length();
  plan.masked = is_masked(batch, token);
  if (!batch.state) return plan;
  const SlotLayout& layout = batch.state.layout;
  plan.slot = batch.state.slot(s.slot);
  plan.index = layout.index(s.header.head, plan.position);
  plan.has_history = s.history != nullptr;
  plan.reads_slot = s.reads_slot;
  if (snapshot_slot(batch, s) >= 0) {
    const int64_t cut = batch.snapshot_offsets[s.index];
    plan.in_snapshot = plan.position < cut && plan.position + layout.length >= cut;
  }
  return plan;
}

/// Two threads in different warps look at each row: one finds it, and for a token's first row the
/// other plans the token. They run the same code as far as they can, since code comes from memory
/// too.
__device__ __forceinline__ void find_rows(const Args& args, int64_t first, int count,
                                          int64_t* rows) {
  const Batch& batch = args.check.batch;
  const HashParams& hash = args.check.hash;
  const int row = threadIdx.x % kMostRows;
  const bool finds = threadIdx.x < kMostRows;
  if (row >= count) return;
  const int64_t i = first + row;
  const int32_t token = i / args.heads;
  const int32_t head = i % args.heads;
  const bool hashes = finds && args.rows.out != nullptr && !args.rows.ids && !args.rows.gathered;
  const bool plans = !finds && head == 0;
  int64_t id = kNoRow;
  if (hashes || plans) {
    const auto touch_hash = [&](Touches& touches) {
      touches.add(hash.multipliers);
      touches.add(&hash.heads[head].size);
      touches.add(&hash.heads[head].offset);
      touches.add(batch.input_ids, token);
      touches.add(batch.mask, token);
    };
    Touches touches;
    touch_hash(touches);
    touches.add_entries(batch, token);
    touches.settle();
    touch_hash(touches);  // the projection starts about now, which was seen to empty L1
    Sequence s = find_sequence(batch, token);
    const Fault fault = read_history(batch, s);
    if (hashes && s.live && hash.token_map != nullptr) {
      // A token's threads share out its n-gram's entries, which each would read one after another.
      touches.add(hash.token_map +
                  max(token_at(batch, hash, s, token - s.begin - head % hash.order), int64_t{0}));
    }
    touches.settle();
    if (hashes && s.live) id = row_id_of(batch, hash, s, token, head);
    if (plans) args.tokens[token] = plan_token(batch, s, token);
    for (int c = 0; plans && c < args.streams; ++c)
      args.marks[int64_t{token} * args.streams + c] = 0;
    if (plans && s.live && token == s.begin) {
      SequencePlan& plan = args.check.sequences[s.index];
      plan.sequence = s;
      plan.bad_header = report(args.check.faults, fault);
    }
  }
  if (!finds) return;
  if (args.rows.ids) id = args.rows.ids[i];
  const int64_t place = args.rows.gathered && !args.rows.ids ? i : args.rows.place_of(i, id);
  // A masked token's gate is zero, which would not cancel a NaN in its rows.
  rows[row] = is_masked(batch, token) ? kNoRow : place;
}

__device__ __forceinline__ void warm_weights(const Args& args) {
  const int32_t row = (blockIdx.x - args.first_warmer) * kThreads + threadIdx.x;
  if (row >= args.warming.rows) return;
  __nanosleep((row - row % kWarp) * args.warm_delay);  // one time for a whole warp
  prefetch_bytes(args.warming.data + row * args.warming.stride, args.warming.bytes);
}

template <class Traits, bool kFolds = false>
__global__ void __launch_bounds__(kThreads, kRowBlocksEach)
    fetch_kernel(const __grid_constant__ Args args) {
  __shared__ int64_t rows[kMostRows];
  if (threadIdx.x == 0) prefetch(args.check.hash.multipliers);
  if (threadIdx.x < args.heads) prefetch(args.check.hash.heads + threadIdx.x);
  if (args.norm.weights != nullptr)
    prefetch(args.norm.weights + threadIdx.x * 8 % (args.norm.heads * args.norm.width));
  pdl_wait();
  if (blockIdx.x == 0 && threadIdx.x == 0) *args.tickets = 0;
  if (blockIdx.x < args.check_blocks) return check_sequences(args.check, blockIdx.x);
  if (blockIdx.x >= args.first_warmer) return warm_weights(args);

  const int64_t first = int64_t{blockIdx.x - args.check_blocks} * args.block_rows;
  const int count = clamp(args.rows.count - first, 0, args.block_rows);
  const uint64_t overlay = load_overlay(args.rows);
  find_rows(args, first, count, rows);
  if (args.rows.out == nullptr) return;
  if constexpr (kFolds) {
    const int32_t token = (blockIdx.x - args.check_blocks) * (args.block_rows / args.heads);
    fold_tokens(args.rows, args.heads, rows, token, count / args.heads, args.token_scales);
  } else {
    dequantize_block<Traits, false>(args.rows, args.by_eight, rows, first, count, overlay);
    if (args.norm.weights != nullptr) normalize_block(args.norm, args.rows, first, count);
  }
}

}  // namespace

bool folds(const RowFormat& format, int32_t heads) {
  return format.encoding == Encoding::kFp8Blocks && format.scale_type == DType::kE8M0 &&
         heads <= kMostRows && int64_t{heads} * format.width <= kFoldedPieces * 8 * kThreads;
}

bool supports_folding(const RowArgs& rows, int32_t heads) {
  return folds(rows.format, heads) && supports_eights<FoldedRows>(rows);
}

void fetch(const FetchArgs& args, const Stream& stream) {
  const int check_blocks = check_blocks_for(args.check.batch);
  int block_rows = rows_in_block(args.rows.count, stream);
  if (args.token_scales != nullptr) {
    block_rows =
        std::min<int>(round_up(block_rows, args.heads), kMostRows / args.heads * args.heads);
  }
  const unsigned first_warmer = check_blocks + ceil_div(args.rows.count, block_rows);
  const unsigned blocks = first_warmer + ceil_div(args.warming.rows, kThreads);
  const float warm_delay = float(args.warming.nanoseconds) / std::max(args.warming.rows, 1);
  const auto run = [&](void (*kernel)(Args), bool by_eight) {
    launch(kernel, {blocks, kThreads, 0, args.max_shared_carveout}, stream,
           Args{args, check_blocks, block_rows, first_warmer, warm_delay, by_eight});
  };
  if (args.token_scales != nullptr) return run(fetch_kernel<FoldedRows, true>, true);
  formats::with_table_rows(args.rows.format.encoding, [&]<class Traits>(Traits) {
    run(fetch_kernel<Traits>, supports_eights<Traits>(args.rows));
  });
}

}  // namespace engram::cuda
