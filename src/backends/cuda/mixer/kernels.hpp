// The layer's kernels. A call launches, in order:
//
//   fetch       checks the batch, plans each token, and hashes, fetches and dequantizes its rows
//   projection  see projection.hpp
//   step        while decoding: all the rest
//
// For longer sequences, and for shapes that step() does not take, the rest is:
//
//   gate        moves the slots' tokens on, and without a sweep sums up every gate
//   sweep       for many tokens: every gate, and in the same read nearly all of the output
//   convolve    the rest of the output, and the slots' new values
//
// Token counts and positions fit an int32: a call has at most 2^28 tokens.
#pragma once

#include "backends/cuda/common/stream.hpp"
#include "backends/cuda/common/warming.hpp"
#include "batch/fault.hpp"
#include "formats/row_formats.hpp"

namespace engram::cuda {

/// Three writers fill it in, side by side or one after the other.
struct alignas(16) SequencePlan {
  Sequence sequence;  // by the fetch, for a live sequence only
  uint32_t stamp;     // by stamp_slots, for a prefetch only
  bool sound;         // by the checks: it is live, and nothing is wrong with it
};

/// What the tail needs to know of a token, in one load. It is made beside the checks, so it holds
/// only if its sequence runs. Otherwise it still leads only to memory that may be read.
struct alignas(16) TokenPlan {
  uint8_t* slot;  // null without a state
  int32_t token;
  int32_t sequence;  // -1 if the token is known to pass through; the rest is then zero
  int32_t position;
  int32_t length;  // of the sequence
  int32_t index;   // in the slot's rings
  bool has_history;
  bool in_snapshot;  // among the last tokens before its sequence's snapshot
  bool masked;
};

using Mark = uint64_t;  // see step/marks.cuh

struct CheckArgs {
  Batch batch;
  HashParams hash;
  const uint32_t* failed;   // optional; see RowRequest
  SequencePlan* sequences;  // [batch.sequences]
  Fault* fault;             // the layer's first
};

/// A RowView's one shard.
struct TableArgs {
  RowFormat format;
  const uint8_t* planes[kPlanes];
  int64_t strides[kPlanes];
  int64_t first_row;
  int64_t rows;
};

struct FetchArgs {
  CheckArgs check;    // its batch is empty for a lookup
  TokenPlan* tokens;  // [batch.tokens], optional
  Mark* marks;        // [batch.tokens, streams], with the plans
  int32_t streams;
  TableArgs table;
  int64_t count;       // of rows
  int32_t heads;       // rows for each token
  IntArray ids;        // as in RowRequest
  bool gathered;       // likewise
  int64_t table_rows;  // if not 0, the ids are checked against it
  void* out;           // [count, width]; null to leave the table unread
  DType dtype;         // of out; kE4M3 for an FP8 matrix product
  L2Prefetch warming;
  bool
      max_shared_carveout;  // the projection takes nearly all shared memory, and starts beside this
};

void fetch(const FetchArgs& args, const Stream& stream);

/// Writes only the plans' stamps.
void stamp_slots(const CheckArgs& check, const Stream& stream);

/// row_ids: [tokens, heads], after a fetch has made the sequences' plans.
void hash_tokens(const CheckArgs& check, int64_t* row_ids, const Stream& stream);

struct Gate;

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
  const float* gate_weight;  // [streams, width]
  const float* tap_weights;  // [taps, streams, width], oldest first

  const SequencePlan* sequences;  // [sequences]
  const TokenPlan* tokens;        // [tokens]
  const void* projected;          // [tokens, streams + 1, width]: the keys, then the value
  const void* hidden;             // [tokens, streams, width]
  void* out;                      // like hidden, and may be hidden
  float* out_gates;               // [tokens, streams], optional
  Fault* fault;
  bool stamped;  // the call was prefetched, so its slots may have been written since
  bool early;    // the launch before is a projection that awaited the fetch; see launch.cuh

  int32_t* runs;          // [sequences]: the last word on whether each passes through
  Mark* marks;            // [tokens, streams]
  Gate* gates;            // [tokens, streams]
  uint8_t* saved_values;  // [tokens, width]: history that this call overwrites; see slots.cuh
  float* saved_scales;    // [tokens, streams], likewise
  int32_t tile;           // tokens in a block of the sweep; 0 without a sweep
  int32_t* left_count;    // [1]
  TokenPlan* left;        // [tokens]: those that the sweep leaves work in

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
    return tile > 0 && plan.position >= history && plan.token % tile >= history;
  }
};

/// TailArgs::tile for a call.
int32_t sweep_tile(const TailArgs& args, const Stream& stream);

bool can_step(const TailArgs& args);

void step(const TailArgs& args, const Stream& stream);
void gate(const TailArgs& args, const Stream& stream);
void sweep(const TailArgs& args, const Stream& stream);
void convolve(const TailArgs& args, const Stream& stream);

struct EditArgs {
  StateView state;
  int64_t count;
  IntArray slots;  // as in SlotEdit
  IntArray with;
  Fault* fault;
  int32_t* runs;    // [count], for a fork
  uint8_t* copies;  // [count, the layout's bytes], for a fork
};

void reset_slots(const EditArgs& args, const Stream& stream);
void fork_slots(const EditArgs& args, const Stream& stream);
void roll_slots_back(const EditArgs& args, const Stream& stream);

}  // namespace engram::cuda
