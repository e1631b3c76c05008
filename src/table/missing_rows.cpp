#include "table/missing_rows.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "base/threads.hpp"
#include "table/layout.hpp"
#include "table/row_cache.hpp"

namespace engram {
namespace {

constexpr size_t kLookAhead = 16;

}  // namespace

int64_t MissingRows::scratch_bytes(int64_t count) {
  static_assert(sizeof(Repeat) == sizeof(WantedRow) && sizeof(WantedRow) == 2 * sizeof(int64_t));
  return 2 * count * int64_t{sizeof(WantedRow)};
}

MissingRows::MissingRows(IntArray ids, int64_t count, void* scratch, int threads)
    : ids_(ids),
      count_(count),
      claims_(static_cast<int64_t*>(scratch)),
      deferred_(static_cast<WantedRow*>(scratch) + count),
      repeats_end_(static_cast<Repeat*>(scratch) + 2 * count) {
  parallel_ranges(threads, 2 * count, 16'384, [&](int64_t begin, int64_t end) {
    std::fill(claims_ + begin, claims_ + end, -1);
  });
}

std::span<WantedRow> MissingRows::claim(std::span<WantedRow> rows) {
  const int64_t buckets = 2 * count_;
  const auto first_index_of = [&](const WantedRow& row) {
    for (int64_t at = scatter(row.id, buckets);; at = at + 1 == buckets ? 0 : at + 1) {
      int64_t first = -1;
      if (std::atomic_ref(claims_[at])
              .compare_exchange_strong(first, row.index, std::memory_order_relaxed)) {
        return row.index;
      }
      if (ids_[first] == row.id) return first;
    }
  };
  // Repeats gather behind the claimed rows, with their first index in place of their id.
  size_t claimed = 0;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i + kLookAhead < rows.size()) {
      prefetch_line_to_write(&claims_[scatter(rows[i + kLookAhead].id, buckets)]);
    }
    if (const int64_t first = first_index_of(rows[i]); first == rows[i].index) {
      std::swap(rows[claimed++], rows[i]);
    } else {
      rows[i].id = first;
    }
  }
  const std::span<const WantedRow> repeats = rows.subspan(claimed);
  Repeat* to = repeats_end_ - (repeat_count_ += std::ssize(repeats));
  for (const WantedRow& row : repeats) *to++ = {row.index, row.id};
  return rows.first(claimed);
}

void MissingRows::defer(std::span<const WantedRow> rows) {
  std::ranges::copy(rows, deferred_ + deferred_count_.fetch_add(std::ssize(rows)));
}

// One pass of a radix sort, into the memory of the claims. Each piece's reader sorts the rest.
std::span<WantedRow> MissingRows::take_deferred() {
  const std::span<WantedRow> rows(deferred_, deferred_count_);
  if (std::ssize(rows) <= kFewestPieceRows) return rows;
  constexpr int kBits = 11;
  const auto [least, most] = std::ranges::minmax(rows, {}, &WantedRow::id);
  const int64_t lowest = least.id;
  const int shift = std::max(0, 64 - std::countl_zero<uint64_t>(most.id - lowest) - kBits);
  std::array<int64_t, 1 << kBits> starts{};
  for (const WantedRow& row : rows) ++starts[(row.id - lowest) >> shift];
  std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), int64_t{0});
  const std::span<WantedRow> sorted(deferred_ - count_, rows.size());
  for (const WantedRow& row : rows) sorted[starts[(row.id - lowest) >> shift]++] = row;
  return sorted;
}

void MissingRows::copy_repeats(const RowView& to, uint8_t* failed, int threads) const {
  const Repeat* repeats = repeats_end_ - repeat_count_;
  parallel_ranges(threads, repeat_count_, 256, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (i + int64_t{kLookAhead} < end) {
        prefetch_row(to, repeats[i + kLookAhead].first);
      }
      copy_row(to, repeats[i].index, to.row(repeats[i].first));
      failed[repeats[i].index] = failed[repeats[i].first];
    }
  });
}

}  // namespace engram
