#include "checkpoint/hash_constants.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/limits.hpp"

namespace engram {
namespace {

bool is_prime(int64_t n) {
  if (n < 4 || n % 2 == 0 || n % 3 == 0) return n == 2 || n == 3;
  for (int64_t d = 5; d * d <= n; d += 6) {
    if (n % d == 0 || n % (d + 2) == 0) return false;
  }
  return true;
}

int64_t bounded(int64_t rows) { return clamp(rows, 0, limits::kElements); }

}  // namespace

std::vector<int64_t> prime_head_sizes(int64_t base, int64_t position, int32_t heads) {
  const int64_t count = (position + 1) * heads;
  if (count > limits::kDerivedHeads) {
    bad_checkpoint("the sizes of {} heads would have to be derived, more than the limit of {}",
                   count, limits::kDerivedHeads);
  }
  std::vector<int64_t> primes;
  for (int64_t n = base; std::ssize(primes) < count; ++n) {
    if (is_prime(n)) primes.push_back(n);
  }
  return {primes.end() - heads, primes.end()};
}

std::vector<int64_t> packed_head_offsets(const std::vector<int64_t>& sizes) {
  std::vector<int64_t> offsets;
  int64_t next = 0;
  for (const int64_t size : sizes) {
    offsets.push_back(next);
    next = bounded(next + bounded(size));
  }
  return offsets;
}

uint64_t multiplier_bound(int64_t vocab_size) {
  return std::max<int64_t>(1, INT64_MAX / vocab_size / 2);
}

int64_t rows_needed(const HashDescription& hash) {
  int64_t rows = 0;
  for (size_t j = 0; j < std::min(hash.sizes.size(), hash.offsets.size()); ++j) {
    rows = std::max(rows, bounded(hash.offsets[j]) + bounded(hash.sizes[j]));
  }
  return rows;
}

}  // namespace engram
