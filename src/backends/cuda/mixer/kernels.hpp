// The mixer's kernels. A call launches, in order:
//
//   fetch       checks the batch, plans each token, and hashes, fetches and dequantizes its rows
//   projection  see gemm/projection.hpp
//
// What follows is the tail. It is one kernel in two cases:
//
//   add_term    without a convolution
//   step        with one, while decoding
//
// For longer sequences, and for shapes that those do not take, it is:
//
//   gate        moves the slots' tokens on, and makes the gates unless the sweep does
//   sweep       for many tokens: nearly all of the output, and in the same read every gate, unless
//               the GEMM has summed them
//   convolve    the rest of the output, and the slots' new values
//
// Token counts and positions fit an int32: a call has at most 2^28 tokens.
#pragma once

#include "backends/cuda/common/warming.hpp"
#include "backends/cuda/hash/kernels.hpp"
#include "backends/cuda/table/kernels.hpp"

namespace engram::cuda {

/// What the tail needs to know of a token, in one load. It is made beside the checks, so it holds
/// only if its sequence runs. Otherwise it still leads only to memory that may be read.
struct alignas(16) TokenPlan {
  uint8_t* slot;  // null without a state
  int32_t token;
  int32_t sequence;  // whose verdict holds for it; unless that is live, the rest is zero
  int32_t position;
  int32_t length;  // of the sequence
  int32_t index;   // in the slot's rings
  bool has_history;
  bool reads_slot;
  bool in_snapshot;  // among the last tokens before its sequence's snapshot
  bool masked;
};

using Mark = uint64_t;  // see step/marks.cuh

/// Each of a token's rows is normalized on its own.
struct RowNorm {
  const float* weights;  // [heads, width]; null without this norm
  int32_t heads;
  int32_t width;
  float epsilon;
};

struct FetchArgs {
  CheckArgs check;
  TokenPlan* tokens;  // [batch.tokens]
  Mark* marks;        // [batch.tokens, streams]
  uint32_t* tickets;  // [1]; cleared, like the marks
  int32_t streams;
  int32_t heads;        // rows for each token
  RowArgs rows;         // without ids and not gathered, they are hashed; without `out`, left unread
  float* token_scales;  // [batch.tokens]; with it the rows are folded, see fold_rows.cuh
  RowNorm norm;
  L2Prefetch warming;
  bool max_shared_carveout;  // the GEMM takes nearly all shared memory, and starts beside this
};

/// Whether fetch() can fold rows of that format, and these in particular.
bool folds(const RowFormat& format, int32_t heads);
bool supports_folding(const RowArgs& rows, int32_t heads);

void fetch(const FetchArgs& args, const Stream& stream);

struct Gate;

#ifdef __CUDACC__
// What a token's output and its gate become under a verdict.

template <class P>
__device__ __forceinline__ P output_for(Verdict verdict, const P& result, const P& hidden) {
  if (verdict == Verdict::kRuns) return result;
  return verdict == Verdict::kFails ? P::nan() : hidden;
}

__device__ __forceinline__ float gate_for(Verdict verdict, float gate) {
  if (verdict == Verdict::kRuns) return gate;
  return verdict == Verdict::kFails ? NAN : 0.0F;
}
#endif

/// What a stream adds to the hidden state.
enum class Term : uint8_t {
  kGated,      // gate * value
  kConvolved,  // and silu(convolution of scale * value)
  kWeighted,   // (gate + offsets) * scale * value * value_weight
};

struct TailArgs {
  Batch batch;
  HashParams hash;
  DType dtype;
  int32_t streams;
  int32_t width;
  int32_t taps;  // 0 without a convolution
  int32_t dilation;
  int32_t history;  // tokens that the convolution reaches back
  float epsilon;
  float conv_epsilon;
  const float* gate_weight;   // [streams, width]
  const float* tap_weights;   // [taps, streams, width], oldest first
  const float* value_weight;  // [width], exactly for Term::kWeighted
  const float* offsets;       // [streams, width], likewise
  bool normalizes_value;      // else that term's scale is 1

  const SequencePlan* sequences;  // [sequences + 1]
  const TokenPlan* tokens;        // [tokens]
  const void* projected;          // [tokens, streams + 1, width]: the keys, then the value
  const void* hidden;             // [tokens, streams, width]
  void* out;                      // like hidden, and may be hidden
  float* out_gates;               // [tokens, streams], optional
  FaultRecord* faults;
  bool stamped;  // the call was prefetched, so its slots may have been written since
  // The launch before is a GEMM of ours that has awaited the fetch. So all but its result may be
  // read before pdl_wait().
  bool overlaps_gemm;
  // If the GEMM has summed the keys and not stored them; see GateSumming. Never for step().
  const float4* tile_sums;  // [streams + 1, stream_tiles, tokens]
  int32_t stream_tiles;

  Verdict* verdicts;      // [sequences + 1]: the last word, after the look for stale slots
  Mark* marks;            // [tokens, streams]
  uint32_t* tickets;      // [1]
  Gate* gates;            // [tokens, streams]
  uint8_t* saved_values;  // [tokens, width]: history that this call overwrites; see slots.cuh
  float* saved_scales;    // [tokens, streams], likewise
  int32_t tile;           // tokens in a block of the sweep; 0 without a sweep
  int32_t* left_count;    // [1]
  TokenPlan* left;        // [tokens]: those that the sweep leaves work in

  ENGRAM_HD Term term() const {
    if (taps > 0) return Term::kConvolved;
    return value_weight != nullptr ? Term::kWeighted : Term::kGated;
  }

  /// Whether every row starts at a multiple of 16 bytes.
  bool is_wide() const { return all_aligned(16, hidden, out, bytes_of(dtype, width)); }

  /// Likewise for every slot, if there is a state.
  bool has_wide_slots() const {
    return !batch.state || all_aligned(16, batch.state.data.as<void>(), batch.state.stride);
  }

  /// Whole warps, with 16 bytes of a row for each thread.
  int row_threads() const { return round_up(bytes_of(dtype, width) / 16, 32); }

  /// Whether the sweep writes a running token's output: its block has the history's gates.
  ENGRAM_HD bool is_swept(const TokenPlan& plan) const {
    return tile > 0 && plan.position >= history &&
           (stream_tiles > 0 || plan.token % tile >= history);
  }
};

/// TailArgs::tile for a call.
int32_t sweep_tile(const TailArgs& args, const Stream& stream);

bool supports_step(const TailArgs& args);
bool supports_add_term(const TailArgs& args);

void step(const TailArgs& args, const Stream& stream);
void add_term(const TailArgs& args, const Stream& stream);
/// Without `makes_gates` it only opens the slots.
void gate(const TailArgs& args, bool makes_gates, const Stream& stream);
void sweep(const TailArgs& args, const Stream& stream);
void convolve(const TailArgs& args, const Stream& stream);

struct EditArgs {
  StateView state;
  int64_t count;
  IntArray slots;  // as in SlotEdit
  IntArray with;
  FaultRecord* faults;
  int32_t* runs;    // [count], for a fork
  uint8_t* copies;  // [count, the layout's bytes], for a fork
};

void reset_slots(const EditArgs& args, const Stream& stream);
void fork_slots(const EditArgs& args, const Stream& stream);
void roll_slots_back(const EditArgs& args, const Stream& stream);

}  // namespace engram::cuda
