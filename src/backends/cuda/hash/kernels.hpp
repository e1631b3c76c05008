// The kernels that need only the batch: its checks, its hash, and the start of a prefetch.
#pragma once

#include "backends/cuda/common/fault_record.hpp"
#include "backends/cuda/common/stream.hpp"
#include "batch/checks.hpp"

namespace engram::cuda {

/// What becomes of a sequence's tokens.
enum class Verdict : uint8_t {
  kPasses,  // the output is the input
  kRuns,
  kFails,  // the output is NaN, and the slot stays as it is
};

/// Several writers fill it in, side by side or one after the other. There is one for each sequence,
/// and one more for the tokens that lie in none.
struct alignas(16) SequencePlan {
  Sequence sequence;  // by the mixer's fetch, for a live sequence only
  uint32_t stamp;     // by begin_prefetch
  // By the three kinds of checking blocks, which leave the slots' bytes to those who read them
  // anyway.
  Verdict of_span;
  bool bad_token;
  bool shares_slot;
  bool bad_header;  // by the mixer's fetch, with `sequence`

  ENGRAM_HD Verdict checked() const { return unless(bad_token || shares_slot); }
  ENGRAM_HD Verdict verdict() const { return unless(bad_token || shares_slot || bad_header); }

 private:
  ENGRAM_HD Verdict unless(bool fails) const {
    return of_span == Verdict::kRuns && fails ? Verdict::kFails : of_span;
  }
};
static_assert(sizeof(SequencePlan) == 64, "a block reads it whole, past L1");

struct CheckArgs {
  Batch batch;
  HashParams hash;
  const uint8_t* failed;    // optional: [tokens, heads]; see RowSource
  SequencePlan* sequences;  // [batch.sequences + 1]
  FaultRecord* faults;
};

/// Checks the batch, and writes row_ids: [tokens, heads].
void hash_tokens(const CheckArgs& check, bool polynomial, int64_t* row_ids, const Stream& stream);

/// Makes the copies, and writes the plans' stamps.
void begin_prefetch(const CheckArgs& check, const ArrayCopies& copies, const Stream& stream);

}  // namespace engram::cuda
