#include <unistd.h>

#include <atomic>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "base/threads.hpp"
#include "table/load.hpp"
#include "table/placement.hpp"
#include "table/room.hpp"
#include "table/shared_copy.hpp"

namespace engram {
namespace {

/// Up to this many rows, a kernel's own reads over the bus beat a round trip to the host's threads.
constexpr int64_t kMostRowsInPlace = 8192;

/// Fewer threads gather more slowly than a kernel reads, at any size.
constexpr int kFewestGatherThreads = 6;

/// Rows between a prefetch and its use: enough to fill a core's miss buffers.
constexpr int64_t kLookAhead = 16;

#ifdef __SSE2__
/// Writes past the caches. The old lines then need not be read first, and a GPU copies from memory
/// about twice as fast as from lines that many cores hold.
void stream_row(const RowView& to, int64_t index, const RowBytes& from) {
  constexpr int64_t kVector = sizeof(__m128i);
  const RowBytes row = to.row(index);
  for (int p = 0; p < kPlanes && to.strides[p] > 0; ++p) {
    auto* target = const_cast<uint8_t*>(row.plane[p]);
    const int64_t bytes = to.strides[p];
    if (bytes % kVector != 0) {  // otherwise each row is as aligned as its plane
      memcpy(target, from.plane[p], bytes);
      continue;
    }
    for (int64_t at = 0; at < bytes; at += kVector) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(target + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(from.plane[p] + at)));
    }
  }
}
void end_streaming() { _mm_sfence(); }
#else
constexpr auto stream_row = copy_row;
void end_streaming() {}
#endif

/// Copies rows `begin` to `end` of a read, and gives the number of those that are held.
int64_t copy_rows(const RowView& from, const RowRead& read, int64_t begin, int64_t end,
                  bool for_bus) {
  const auto prefetch = [&](int64_t i) {
    if (i < end && from.holds(read.ids[i])) prefetch_row(from, read.ids[i]);
  };
  int64_t held = 0;
  for (int64_t i = begin; i < begin + kLookAhead; ++i) prefetch(i);
  for (int64_t i = begin; i < end; ++i) {
    prefetch(i + kLookAhead);
    const int64_t id = read.ids[i];
    if (!from.holds(id)) continue;
    for_bus ? stream_row(read.to, i, from.row(id)) : copy_row(read.to, i, from.row(id));
    ++held;
  }
  if (for_bus) end_streaming();
  return held;
}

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
        name_(options.placement == "device" ? "device" : "host"),
        gathers_(options.threads >= kFewestGatherThreads) {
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
  }

  const char* name() const override { return name_; }

  const RowView* in_place(int64_t count) const override {
    if (place_.is_host()) return &view_;
    return mapped_view_.blocks.empty() || (gathers_ && count > kMostRowsInPlace) ? nullptr
                                                                                 : &mapped_view_;
  }

 private:
  ReadResult read_rows(const RowRead& request) override {
    std::atomic<int64_t> held = 0;
    parallel_ranges(request.threads, request.to.rows, 128, [&](int64_t begin, int64_t end) {
      held += copy_rows(view_, request, begin, end, place_.memory == ENGRAM_MEMORY_CUDA);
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
  bool gathers_;
  Buffer copy_;
  std::array<Buffer, kPlanes> mappings_;  // after the copy, and so released before it
  RowView view_;
  RowView mapped_view_;
};

}  // namespace

std::unique_ptr<Placement> place_on_host(const RowRange& range, Memory& device,
                                         const TableOptions& options) {
  return std::make_unique<HostTable>(range, device, options);
}

}  // namespace engram
