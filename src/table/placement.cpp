#include "table/placement.hpp"

#include <chrono>

#include "base/fork.hpp"
#include "table/room.hpp"

namespace engram {

std::exception_ptr Placement::read(const RowRead& request) {
  const auto start = std::chrono::steady_clock::now();
  const auto [added, error] = read_rows(request);
  const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
  const auto lock = brief_lock();
  totals_.rows += added.rows;
  totals_.hits += added.hits;
  totals_.bytes_read += added.bytes_read;
  totals_.seconds_waited += waited.count();
  return error;
}

std::optional<int64_t> free_bytes_on(Memory& device) {
  return device.shares_host_memory() ? available_host_bytes() : device.free_bytes();
}

TableStats Placement::stats() const {
  const auto lock = brief_lock();
  return totals_;
}

}  // namespace engram
