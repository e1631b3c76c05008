// Where a table's rows live, and how they reach a device.
#pragma once

#include <memory>
#include <string>

#include "base/progress.hpp"
#include "device/memory.hpp"
#include "formats/rows.hpp"

namespace engram {

struct TableOptions {
  std::string placement = "auto";  // or "device", "host", "disk"
  int32_t shard_rank = 0;
  int32_t shard_count = 1;
  int64_t cache_bytes = 0;  // as engram_layer_options has it
  std::string shared_name;
  Progress progress;
  int threads = 1;
};

struct TableStats {
  int64_t rows = 0;
  int64_t hits = 0;
  int64_t bytes_read = 0;
  int64_t cached_bytes = 0;
  double seconds_waited = 0;
};

/// Brings rows, still quantized, to a device that cannot read them where they are. It holds the
/// buffers of one call, and allocates nothing for a count that it has seen or reserved.
class Gatherer {
 public:
  virtual ~Gatherer() = default;

  virtual void reserve(int64_t count) = 0;

  /// `ids` are in the device's memory, and may be anything. The result is gathered, with zero
  /// bytes for rows that the table does not hold, and is valid until the next gather. Where the
  /// read happens at once its error is thrown; where it is queued, see Table::check.
  virtual RowRequest gather(IntArray ids, int64_t count, Queue queue) = 0;
};

/// Any thread may use a table. It outlives its gatherers.
class Table {
 public:
  virtual ~Table() = default;

  /// "device", "host" or "disk".
  virtual const char* placement() const = 0;

  virtual const RowFormat& format() const = 0;

  /// The range that is held.
  virtual int64_t first_row() const = 0;
  virtual int64_t rows() const = 0;

  /// The rows where kernels can read them, or null if a call for `count` rows should gather.
  /// If a count gathers, so does every larger one.
  virtual const RowView* in_place(int64_t count) const = 0;

  /// Null for a table on a GPU, which is always read in place.
  virtual std::unique_ptr<Gatherer> new_gatherer() = 0;

  /// Throws, and forgets, the first error of a queued read.
  virtual void check() {}

  virtual TableStats stats() const { return {}; }
};

/// `device` outlives the table.
std::unique_ptr<Table> open_table(const StoredMatrix& stored, Memory& device,
                                  const TableOptions& options);

}  // namespace engram
