// A bad value in an array, as the host and a GPU's kernels describe it.
//
// The host finds those in its own arrays, and throws before anything has changed. A GPU cannot
// throw: the sequence or row concerned gives NaN and keeps its slot, the others proceed, and the
// first fault is recorded for a later call to throw.
#pragma once

#include "base/portable.hpp"

namespace engram {

/// shaders/lib/faults.wgsl has the same numbers.
enum class FaultKind : int32_t {
  kNone,
  kFirstOffset,
  kFallingOffset,   // limit: the offset before
  kOffsetPastEnd,   // limit: the tokens
  kSlotRange,       // limit: the slots
  kSlotRepeated,    // limit: the other index that names it
  kTokenRange,      // limit: the vocabulary's size
  kPastTokenRange,  // limit: the vocabulary's size
  kSnapshotRange,   // limit: the slots
  kSnapshotOffset,  // limit: the sequence's length
  kSnapshotRepeated,
  kRowRange,        // limit: the table's rows
  kSourceRange,     // limit: the slots
  kTargetRange,     // limit: the slots
  kTargetRepeated,  // limit: the other index that names it
  kRollbackCount,   // limit: the slot's allowance
  kStaleSlot,
  kForeignSlot,
  kPastLengthRange,   // limit: the largest count
  kPastLengthAhead,   // limit: the slot's count
  kPastLengthBehind,  // limit: the least that the slot can go back to
  kOperatorOffset,    // limit: the tokens
  kVocabSize,
};

struct Fault {
  FaultKind kind = FaultKind::kNone;
  int64_t index = 0;  // into the flat array at fault
  int64_t value = 0;
  int64_t limit = 0;

  ENGRAM_HD explicit operator bool() const { return kind != FaultKind::kNone; }
};

}  // namespace engram
