#pragma once

#include <optional>

#include "table/gather.hpp"
#include "table/table.hpp"

namespace engram {

/// Throws for an id in a contiguous host array that is neither kNoRow nor one of the table's.
void check_row_ids(const Tensor& row_ids, const HeldRows& held);

/// One lookup on its way through a table. Making it checks and stages the arrays.
class LookupCall {
 public:
  /// `dtype` is the table's, or kU8 for the rows as they are stored. A prefetch copies the ids.
  LookupCall(std::shared_ptr<Table> table, const Tensor& row_ids, const Tensor& out, DType dtype,
             bool prefetches, engram_stream stream);

  /// Takes what a prefetch of `count` rows does.
  static void plan_largest(const Table& table, int64_t count, Scratch& scratch);

  /// Either this ...
  void run();

  /// ... or these two.
  void start();
  void wait(engram_stream stream);

  const Table& table() const { return *table_; }
  void expect_joinable(engram_stream stream) const;

 private:
  void fetch(Queue queue);

  std::shared_ptr<Table> table_;
  Lookup lookup_;
  std::optional<Gather> gather_;
  OverlaySlot::Use overlay_;
  Lease lease_;  // last: a dropped prefetch uses the above until this ends
};

/// A lookup that runs beside the caller's other work.
class PendingLookup {
 public:
  PendingLookup(std::shared_ptr<Table> table, const Tensor& row_ids, const Tensor& out,
                engram_stream stream);

  /// If it is refused, the lookup stays pending.
  void wait(const Table& table, engram_stream stream);

 private:
  std::optional<LookupCall> call_;  // until it has been waited for
};

}  // namespace engram
