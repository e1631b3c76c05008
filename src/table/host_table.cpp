#include <unistd.h>

#include <atomic>

#include "base/threads.hpp"
#include "table/copy_rows.hpp"
#include "table/load.hpp"
#include "table/placement.hpp"
#include "table/relay.hpp"
#include "table/room.hpp"
#include "table/shared_copy.hpp"

namespace engram {
namespace {

/// Up to this many rows, a kernel's own reads over the bus beat a round trip to the host's threads.
constexpr int64_t kMostRowsInPlace = 1024;

/// Fewer threads add too little to what a kernel reads by itself.
constexpr int kFewestRelayThreads = 4;

Buffer private_copy(const RowRange& range, const TableOptions& options) {
  expect_room(range.bytes(), available_host_bytes(), "host memory", options);
  Buffer copy = allocate_host(BlockLayout(range.format(), range.rows()).bytes());
  load_to_host(range, static_cast<uint8_t*>(copy.get()), options);
  return copy;
}

class HostTable final : public Placement {
 public:
  HostTable(const RowRange& range, Memory& device, const TableOptions& options)
      : Placement(range),
        place_(device.place()),
        name_(options.placement == "device" ? "device" : "host") {
    if (range.is_borrowed()) {
      view_ = range.view(std::numeric_limits<int64_t>::max());
    } else {
      const BlockLayout layout(range.format(), range.rows());
      copy_ = options.shared_name.empty() ? private_copy(range, options)
                                          : shared_host_copy(range, options);
      layout.describe(view_, address_of(copy_));
      view_.first_row = range.first_row();
    }
    if (!device.place().is_host()) map(range, device);
    auto* kernels = dynamic_cast<RelayKernels*>(&device);
    if (kernels != nullptr && !mapped_view_.blocks.empty() &&
        options.threads >= kFewestRelayThreads && view_.rows < RelayMailbox::kNotHeld) {
      relay_ = std::make_unique<Relay>(view_, mapped_view_, device, *kernels);
    }
  }

  const char* name() const override { return name_; }

  const RowView* in_place(int64_t count) const override {
    if (place_.is_host()) return &view_;
    return mapped_view_.blocks.empty() || (relay_ && count > kMostRowsInPlace) ? nullptr
                                                                               : &mapped_view_;
  }

  Relay* relay() const override { return relay_.get(); }

  TableStats stats() const override {
    if (!relay_) return Placement::stats();
    const int64_t rows = relay_->rows_gathered();
    return {.rows = rows, .hits = rows, .seconds_waited = relay_->seconds_spent()};
  }

 private:
  ReadResult read_rows(const RowRead& request) override {
    std::atomic<int64_t> held = 0;
    parallel_ranges(request.threads, request.to.rows, 128, [&](int64_t begin, int64_t end) {
      held += copy_rows(view_, request.ids, request.to, begin, end,
                        place_.memory == ENGRAM_MEMORY_CUDA);
    });
    return {{.rows = held, .hits = held}};
  }

  /// Pins exactly the rows. Memory that cannot be pinned still serves: every call then gathers.
  void map(const RowRange& range, Memory& device) {
    if (view_.blocks.size() != 1 || view_.rows == 0) return;
    // A borrowed array may be the mapping of a file that is larger than memory.
    if (!copy_ && range.bytes() > sysconf(_SC_PHYS_PAGES) / 10 * 9 * sysconf(_SC_PAGESIZE)) return;
    RowView mapped = view_;
    std::array<Buffer, kPlanes> mappings;
    for (int p = 0; p < kPlanes && view_.strides[p] > 0; ++p) {
      try {
        mappings[p] = device.map_host(view_.blocks[0][p].as<void>(), view_.rows * view_.strides[p]);
      } catch (const Error&) {
        return;
      }
      if (!mappings[p]) return;
      mapped.blocks[0][p] = address_of(mappings[p]);
    }
    mappings_ = std::move(mappings);
    mapped_view_ = std::move(mapped);
  }

  Place place_;
  const char* name_;
  Buffer copy_;
  std::array<Buffer, kPlanes> mappings_;  // after the copy, and so released before it
  RowView view_;
  RowView mapped_view_;
  std::unique_ptr<Relay> relay_;  // last: its thread reads the rows
};

}  // namespace

std::unique_ptr<Placement> place_on_host(const RowRange& range, Memory& device,
                                         const TableOptions& options) {
  return std::make_unique<HostTable>(range, device, options);
}

}  // namespace engram
