#include "device/faults.hpp"

#include <utility>

#include "base/error.hpp"
#include "base/fork.hpp"

namespace engram {
namespace {

/// The arguments are the fault's index, value and limit.
const char* wording(FaultKind kind) {
  switch (kind) {
    case FaultKind::kNone: break;
    case FaultKind::kFirstOffset: return "cu_seqlens: the first offset is {1}, but must be 0";
    case FaultKind::kFallingOffset:
      return "cu_seqlens: offset {0} is {1}, but may not be less than the {2} before it";
    case FaultKind::kOffsetPastEnd:
      return "cu_seqlens: offset {0} is {1}, but input_ids has only {2} tokens";
    case FaultKind::kSlotRange: return "slots: entry {0} is {1}, but the state has {2} slots";
    case FaultKind::kSlotRepeated:
      return "slots: entries {2} and {0} are both {1}, but a call may name a slot only once";
    case FaultKind::kTokenRange:
      return "input_ids: token {0} is {1}, which is outside the vocabulary of {2}";
    case FaultKind::kPastTokenRange:
      return "past_ids: entry {0} is {1}, which is outside the vocabulary of {2}";
    case FaultKind::kSnapshotRange:
      return "snapshot: target {0} is {1}, but the state has {2} slots";
    case FaultKind::kSnapshotOffset:
      return "snapshot: offset {0} is {1}, but must be from 0 to the sequence's {2} tokens";
    case FaultKind::kSnapshotRepeated:
      return "snapshot: target {0} is slot {1}, which this call already writes";
    case FaultKind::kRowRange:
      return "row_ids: entry {0} is {1}, but must be -1 or one of the table's {2} rows";
    case FaultKind::kSourceRange: return "sources: entry {0} is {1}, but the state has {2} slots";
    case FaultKind::kTargetRange: return "targets: entry {0} is {1}, but the state has {2} slots";
    case FaultKind::kTargetRepeated:
      return "targets: entries {2} and {0} are both {1}, but a call may write a slot only once";
    case FaultKind::kRollbackCount:
      return "counts: entry {0} is {1}, but that slot allows a rollback of 0 to {2} tokens";
    case FaultKind::kStaleSlot:
      return "pending: slot {1}, of sequence {0}, was written after the prefetch";
    case FaultKind::kForeignSlot:
      return "slots: entry {0} is slot {1}, which holds neither zeros nor a sequence of this "
             "layer, "
             "dtype and max_rollback; reset it, or start the sequence anew";
    case FaultKind::kPastLengthRange:
      return "past_lengths: entry {0} is {1}, but must be from 0 to {2}";
    case FaultKind::kPastLengthAhead:
      return "past_lengths: entry {0} is {1}, but its slot has seen only {2} tokens";
    case FaultKind::kPastLengthBehind:
      return "past_lengths: entry {0} is {1}, but its slot can be rolled back only as far as {2}";
    case FaultKind::kOperatorOffset:
      return "cumulative_sequence_length: entry {0} is {1}, but the entries must rise strictly "
             "from "
             "0 to the {2} tokens";
    case FaultKind::kVocabSize: return "vocab_sizes: entry {0} is {1}, but must be positive";
  }
  return "the device reported an unknown fault at index {0}";
}

}  // namespace

void throw_if(const Fault& fault) {
  if (!fault) return;
  throw_error(ENGRAM_ERROR_VALUE, wording(fault.kind),
              fmt::make_format_args(fault.index, fault.value, fault.limit));
}

void Faults::defer(std::exception_ptr error) {
  const auto lock = brief_lock();
  if (!error_) error_ = std::move(error);
  has_error_ = true;
}

void Faults::throw_deferred() {
  if (!has_error_) return;
  auto lock = brief_lock();
  const std::exception_ptr error = std::exchange(error_, nullptr);
  has_error_ = false;
  lock.unlock();
  if (error) std::rethrow_exception(error);
}

void Faults::poll() {
  if (flag_) throw_if(flag_->poll());
  throw_deferred();
}

void Faults::check(Queue queue) {
  if (flag_) throw_if(flag_->wait(queue));
  throw_deferred();
}

}  // namespace engram
