// Where a table's rows live: on the device, in host memory or on disk.
#pragma once

#include <exception>

#include "device/memory.hpp"
#include "table/kernels.hpp"
#include "table/options.hpp"
#include "table/row_range.hpp"

namespace engram {

class Relay;

struct TableStats {
  int64_t rows = 0;
  int64_t hits = 0;
  int64_t bytes_read = 0;
  int64_t cached_bytes = 0;
  double seconds_waited = 0;
  int64_t advice_pending = 0;
  int64_t advice_read = 0;
  int64_t advice_dropped = 0;
};

/// The copy of some rows, as they are stored, into host memory.
struct RowRead {
  IntArray ids;       // may be anything; those that are not held are skipped
  const RowView& to;  // its row i gets row ids[i]
  uint8_t* failed;    // a zero for each row, which is set if its read fails; if reads can fail
  void* scratch;      // of read_scratch_bytes()
  int threads;
};

/// The rows of one table, in one place. Any thread may use it.
class Placement {
 public:
  explicit Placement(const RowRange& range) : format_(range.format()), held_(range.held()) {}
  virtual ~Placement() = default;

  /// "device", "host" or "disk".
  virtual const char* name() const = 0;

  const RowFormat& format() const { return format_; }
  const HeldRows& held() const { return held_; }

  /// The rows where kernels can read them, or null if the host should gather `count` rows. If a
  /// count gathers, so does every larger one.
  virtual const RowView* in_place(int64_t count) const = 0;

  /// What gathers for this table in place of read(), if a GPU can take part in that.
  virtual Relay* relay() const { return nullptr; }

  virtual bool reads_can_fail() const { return false; }
  virtual int64_t read_scratch_bytes(int64_t /*count*/) const { return 0; }

  /// For a count that gathers. Gives the error of the first row that failed; all others are read.
  [[nodiscard]] std::exception_ptr read(const RowRead& request);

  /// A hint that these rows will be read. It copies the ids, which are in host memory and may be
  /// anything, and waits for nothing.
  virtual bool takes_advice() const { return false; }
  virtual void advise(IntArray /*ids*/, int64_t /*count*/) noexcept {}

  virtual TableStats stats() const;

 protected:
  struct ReadResult {
    TableStats added;  // but for the time
    std::exception_ptr error;
  };

  virtual ReadResult read_rows(const RowRead& /*request*/) { return {}; }

 private:
  RowFormat format_;
  HeldRows held_;
  TableStats totals_;  // under brief_lock
};

/// Of the memory that a device allocates from, if it tells. File cache counts as free.
std::optional<int64_t> free_bytes_on(Memory& device);

// Each of these three throws ENGRAM_ERROR_MEMORY, before it loads anything, if the rows do not fit.

/// Copies the rows to a GPU, or uses them where they are if they were borrowed there.
std::unique_ptr<Placement> place_on_device(const RowRange& range, Memory& device,
                                           const TableOptions& options);

/// Copies the rows to host memory, or uses them where they are if they were borrowed.
std::unique_ptr<Placement> place_on_host(const RowRange& range, Memory& device,
                                         const TableOptions& options);

/// Reads rows from the checkpoint's files as they are needed. Only this one keeps the files open.
std::unique_ptr<Placement> place_on_disk(const RowRange& range, const TableOptions& options);

/// Chooses one of them. `device` outlives the result.
std::unique_ptr<Placement> place_table(const StoredMatrix& stored, Memory& device,
                                       const TableOptions& options);

}  // namespace engram
