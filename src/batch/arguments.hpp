// A batch as a caller gives it, and its way to the form that kernels read.
#pragma once

#include "base/tensor.hpp"
#include "batch/batch.hpp"
#include "description/hash.hpp"
#include "device/scratch.hpp"

namespace engram {

constexpr int64_t kMaxTokens = int64_t{1} << 28;  // and sequences, in one call

/// The arrays of engram_batch.
struct BatchArgs {
// NOLINTNEXTLINE(bugprone-macro-parentheses): the argument is the name that is declared
#define ENGRAM_ARRAY(name, ...) Tensor name;
  ENGRAM_BATCH_FIELDS(ENGRAM_ARRAY, ENGRAM_BATCH_SKIP, ENGRAM_ARRAY)
#undef ENGRAM_ARRAY
};

/// An integer array of engram/batch.h.
struct BatchField {
  enum Elements : uint8_t { kIntegers, kFlags };
  enum Extent : uint8_t { kTokens, kOffsets, kSequences, kHistory };

  const char* name;
  Tensor BatchArgs::*argument;
  IntArray Batch::*array;
  Elements elements;
  Extent extent;
  bool needs_state;

  int64_t count(const Batch& batch, int32_t order) const;
};

inline constexpr std::array kBatchFields = {
// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are names
#define ENGRAM_FIELD(name, elements, extent, needs_state) \
  BatchField{#name,                                       \
             &BatchArgs::name,                            \
             &Batch::name,                                \
             BatchField::k##elements,                     \
             BatchField::k##extent,                       \
             (needs_state) != 0},
    // NOLINTEND(bugprone-macro-parentheses)
    ENGRAM_BATCH_FIELDS(ENGRAM_FIELD, ENGRAM_BATCH_SKIP, ENGRAM_BATCH_SKIP)
#undef ENGRAM_FIELD
};

/// Checks the integer arrays' shapes and types for this hash. The result has its sizes, its state
/// and its skipped ids, but no arrays yet.
Batch plan_batch(const BatchArgs& args, const HashDescription& hash, const StateView& state);

/// Throws if an output overlaps an array of the batch that kernels read in place.
void expect_apart(std::string_view name, const Tensor& out, const BatchArgs& args);

/// Room for a copy of each array that a batch of these sizes can have.
Batch carve_arrays(const Batch& sizes, int32_t order, Scratch& scratch);

/// Points `batch` at carve_arrays' `room`, and tells what has to be copied there.
ArrayCopies move_arrays(Batch& batch, const Batch& room, int32_t order);

}  // namespace engram
