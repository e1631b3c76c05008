// Checks, hash, fetch and dequantization in one launch.
//
// Rows are random, so this is bound by latency. A block first finds its rows, a thread for each,
// and then all of its threads read them, several pieces at a time. The rows of a sequence that
// turns out to be at fault are fetched like any others, and never used.
#include "backends/cuda/hash/check_batch.cuh"
#include "backends/cuda/table/read_rows.cuh"

namespace engram::cuda {
namespace {

constexpr int kThreads = kCheckThreads;
constexpr int kFewestRows = 8;
constexpr int kMostRows = kThreads / 2;
constexpr int kFetchBlocksEach = 4;  // for each multiprocessor, before blocks take more rows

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
  s = with_history(batch, s);
  s.live = s.live && token >= s.begin && token < s.end;
  return s;
}

__device__ TokenPlan plan_token(const Batch& batch, const Sequence& s, int64_t token) {
  TokenPlan plan{nullptr, int32_t(token), -1};
  if (!s.live) return plan;
  plan.sequence = s.index;
  plan.position = token - s.begin;
  plan.length = s.length();
  plan.masked = is_masked(batch, token);
  if (!batch.state) return plan;
  const SlotLayout& layout = batch.state.layout;
  plan.slot = batch.state.slot(s.slot);
  plan.index = layout.index(s.header.head, plan.position);
  plan.has_history = s.history != nullptr;
  if (snapshot_slot(batch, s) >= 0) {
    const int64_t cut = batch.snapshot_offsets[s.index];
    plan.in_snapshot = plan.position < cut && plan.position + layout.length >= cut;
  }
  return plan;
}

/// Where row i of the call is in the view, or -1 for zeros. `id` is its hash, if it has one.
__device__ __forceinline__ int64_t place_of_row(const Args& args, int64_t i, int64_t id) {
  if (args.ids) {
    id = args.ids[i];
    if (args.table_rows != 0) report(args.check.fault, check_row_id(i, id, args.table_rows));
  }
  if (args.gathered) return i;
  const TableArgs& table = args.table;
  return id >= table.first_row && id - table.first_row < table.rows ? id - table.first_row : -1;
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
  const bool hashes = finds && args.out != nullptr && !args.ids && !args.gathered;
  const bool plans = !finds && args.tokens != nullptr && head == 0;
  int64_t id = kNoRow;
  if (hashes || plans) {
    const auto touch_hash = [&](Touches& touches) {
      touches.add(hash.multipliers);
      touches.add(&hash.heads[head].size);
      touches.add(&hash.heads[head].offset);
      touches.add(batch.ids, token);
      touches.add(batch.mask, token);
    };
    Touches touches;
    touch_hash(touches);
    touches.add_entries(batch, token);
    touches.settle();
    touch_hash(touches);  // the projection starts about now, which was seen to empty L1
    const Sequence s = find_sequence(batch, token);
    touches.settle();
    if (hashes && s.live) id = row_id_of(batch, hash, s, token, head);
    if (plans) args.tokens[token] = plan_token(batch, s, token);
    for (int c = 0; plans && c < args.streams; ++c)
      args.marks[int64_t{token} * args.streams + c] = 0;
    if (plans && s.live && token == s.begin) args.check.sequences[s.index].sequence = s;
  }
  if (finds) rows[row] = place_of_row(args, i, id);
}

__device__ RowBytes bytes_of_row(const TableArgs& table, int64_t row) {
  RowBytes bytes;
#pragma unroll
  for (int p = 0; p < kPlanes; ++p) bytes.plane[p] = table.planes[p] + row * table.strides[p];
  return bytes;
}

__device__ __forceinline__ void write_piece(const Args& args, int64_t piece, const Floats<8>& x) {
  switch (args.dtype) {
    case DType::kBf16: return write_eight(static_cast<Bf16*>(args.out) + 8 * piece, x);
    case DType::kF16: return write_eight(static_cast<F16*>(args.out) + 8 * piece, x);
    case DType::kF32: return write_eight(static_cast<float*>(args.out) + 8 * piece, x);
    default: static_cast<uint2*>(args.out)[piece] = encode_e4m3(x);
  }
}

template <class Traits, int kInFlight>
__device__ void copy_by_eight(const Args& args, const int64_t* rows, int64_t first, int count) {
  const RowFormat& format = args.table.format;
  const unsigned row_pieces = format.width / 8;
  const unsigned pieces = count * row_pieces;
  for (unsigned start = threadIdx.x; start < pieces; start += kInFlight * kThreads) {
    Floats<8> x[kInFlight];
    bool held[kInFlight];
    // Pieces past the end and missing rows read something valid, so that no branch parts the loads.
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const unsigned piece = min(start + j * kThreads, pieces - 1);
      const int64_t row = rows[piece / row_pieces];
      held[j] = row >= 0;
      x[j] = Eight<Traits>::read(format, bytes_of_row(args.table, held[j] ? row : 0),
                                 piece % row_pieces * 8);
    }
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const unsigned piece = start + j * kThreads;
      if (piece >= pieces) break;
      write_piece(args, first * row_pieces + piece, held[j] ? x[j] * format.scale : Floats<8>{});
    }
  }
}

template <class Traits>
__device__ void copy_by_one(const Args& args, const int64_t* rows, int64_t first, int count) {
  const RowFormat& format = args.table.format;
#pragma unroll 1
  for (int i = threadIdx.x; i < count * format.width; i += kThreads) {
    const int64_t row = rows[i / format.width];
    const float x =
        row < 0 ? 0.0F
                : decode_element<Traits>(format, bytes_of_row(args.table, row), i % format.width);
    write_float(args.dtype, args.out, first * format.width + i, x);
  }
}

__device__ __forceinline__ void warm_weights(const Args& args) {
  const int32_t row = (blockIdx.x - args.first_warmer) * kThreads + threadIdx.x;
  if (row >= args.warming.rows) return;
  __nanosleep((row - row % kWarp) * args.warm_delay);  // one time for a whole warp
  prefetch_bytes(args.warming.data + row * args.warming.stride, args.warming.bytes);
}

template <class Traits>
__global__ void __launch_bounds__(kThreads, kFetchBlocksEach)
    fetch_kernel(const __grid_constant__ Args args) {
  __shared__ int64_t rows[kMostRows];
  if (threadIdx.x == 0) prefetch(args.check.hash.multipliers);
  if (threadIdx.x < args.heads) prefetch(args.check.hash.heads + threadIdx.x);
  pdl_wait();
  if (blockIdx.x < args.check_blocks) return check_sequences(args.check, blockIdx.x);
  if (blockIdx.x >= args.first_warmer) return warm_weights(args);

  const int64_t first = int64_t{blockIdx.x - args.check_blocks} * args.block_rows;
  const int count = clamp(args.count - first, 0, args.block_rows);
  find_rows(args, first, count, rows);
  if (args.out == nullptr) return;
  __syncthreads();
  constexpr int kInFlight = Eight<Traits>::kInFlight;
  if (kInFlight > 1 && args.by_eight && count * args.table.format.width <= 8 * kThreads) {
    copy_by_eight<Traits, 1>(args, rows, first, count);
  } else if (args.by_eight) {
    copy_by_eight<Traits, kInFlight>(args, rows, first, count);
  } else {
    copy_by_one<Traits>(args, rows, first, count);
  }
}

}  // namespace

void fetch(const FetchArgs& args, const Stream& stream) {
  const TableArgs& table = args.table;
  const int check_blocks = check_blocks_for(args.check.batch);
  const int block_rows = clamp(ceil_div(args.count, kFetchBlocksEach * stream.multiprocessors - 1),
                               kFewestRows, kMostRows);
  const unsigned first_warmer = check_blocks + ceil_div(args.count, block_rows);
  const unsigned blocks = first_warmer + ceil_div(args.warming.rows, kThreads);
  const float warm_delay = float(args.warming.nanoseconds) / std::max(args.warming.rows, 1);
  with_row_traits(table.format.encoding, [&]<class Traits>(Traits) {
    const bool by_eight =
        table.rows > 0 && all_aligned(8, table.format.width, table.format.group) &&
        all_aligned(Eight<Traits>::kAlignment, table.planes[kCodes], table.strides[kCodes]) &&
        all_aligned(16, args.out);
    launch(fetch_kernel<Traits>, {blocks, kThreads, 0, args.max_shared_carveout}, stream,
           Args{args, check_blocks, block_rows, first_warmer, warm_delay, by_eight});
  });
}

}  // namespace engram::cuda
