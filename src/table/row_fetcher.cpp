#include "table/row_fetcher.hpp"

#include <algorithm>
#include <utility>

namespace engram {
namespace {

// The rows of one copy from the mappings: enough to share the cost of a system call, and few enough
// to stay in the core's cache from their prefetch to their use.
constexpr int64_t kGroupRows = 128;
constexpr int64_t kGroupBytes = 64 << 10;

}  // namespace

RowFetcher::RowFetcher(RowFiles& files)
    : files_(files),
      group_rows_(clamp(kGroupBytes / files.whole_row().bytes(), 1, kGroupRows)),
      group_(group_rows_ * files.whole_row().bytes()),
      copied_from_(files.files().size()),
      reader_(kMostRows * files.whole_row().planes()) {
  spans_.reserve(kGroupRows * kPlanes);
  reads_.reserve(kMostRows * files.whole_row().planes());
  read_for_.reserve(reads_.capacity());
}

// The kernel waits for each span's memory in turn. Without the prefetches it takes 4 times as long.
bool RowFetcher::copy_group(std::span<const WantedRow> rows, const RowView& to) {
  const WholeRow& whole = files_.whole_row();
  spans_.clear();
  const uint8_t* end = nullptr;
  for (const WantedRow& wanted : rows) {
    const RowFiles::Row row = files_.find(wanted.id);
    for (int p = 0; p < whole.planes(); ++p) {
      const uint8_t* from = files_.pointer(row, p);
      prefetch_bytes(from, whole.bytes(p));
      if (from != end) spans_.push_back({const_cast<uint8_t*>(from), 0});
      spans_.back().iov_len += whole.bytes(p);
      end = from + whole.bytes(p);
      if (row.planes[p].file != nullptr) copied_from_[row.planes[p].file_index] = 1;
    }
  }
  const iovec group{group_.data(), rows.size() * whole.bytes()};
  if (!files_.mappings().copy(spans_, std::ssize(rows), group)) return false;
  for (size_t i = 0; i < rows.size(); ++i) {
    whole.split(to.row(rows[i].index), &group_[i * whole.bytes()]);
  }
  return true;
}

bool RowFetcher::copied_files_are_unchanged() {
  try {
    for (size_t i = 0; i < copied_from_.size(); ++i) {
      if (std::exchange(copied_from_[i], 0) == 0) continue;
      File::Handle(*files_.files()[i]).expect_unchanged();
    }
    return true;
  } catch (const std::exception&) {
    std::ranges::fill(copied_from_, 0);
    return false;
  }
}

size_t RowFetcher::copy_cached(std::span<WantedRow> rows, const RowView& to) {
  size_t copied = 0;
  for (size_t next = 0; next < rows.size();) {
    const int64_t most = std::min<int64_t>(group_rows_, rows.size() - next);
    const int64_t allowed = files_.mappings().allowance(most);
    if (allowed == 0 || !copy_group(rows.subspan(next, allowed), to)) {
      next += most;
      continue;
    }
    for (const size_t end = next + allowed; next < end;) std::swap(rows[copied++], rows[next++]);
  }
  return copied_files_are_unchanged() ? copied : 0;
}

std::exception_ptr RowFetcher::read(std::span<const WantedRow> rows, const RowView& to,
                                    uint8_t* failed, unsigned depth) {
  const WholeRow& whole = files_.whole_row();
  reads_.clear();
  read_for_.clear();
  for (const WantedRow& wanted : rows) {
    const RowFiles::Row row = files_.find(wanted.id);
    const RowBytes target = to.row(wanted.index);
    for (int p = 0; p < whole.planes(); ++p) {
      auto* bytes = const_cast<uint8_t*>(target.plane[p]);
      if (row.planes[p].file == nullptr) {
        memcpy(bytes, files_.pointer(row, p), whole.bytes(p));
        continue;
      }
      reads_.push_back({row.planes[p].file, row.address(p).offset, whole.bytes(p), bytes});
      read_for_.push_back(wanted.index);
    }
  }
  std::exception_ptr error = reader_.read(reads_, depth);
  for (size_t i = 0; error && i < reads_.size(); ++i) {
    if (reads_[i].failed) failed[read_for_[i]] = 1;
  }
  return error;
}

}  // namespace engram
