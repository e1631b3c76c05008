// The n-gram hash of any family, as data.
#pragma once

#include <vector>

#include "base/ngram_hash.hpp"
#include "engram/base.h"

namespace engram {

/// See HashParams for the meaning of the scalars.
struct HashDescription {
  int64_t vocab_size = 0;
  int64_t eos = kNoToken;
  int64_t fill = 0;
  bool mask_cuts_own_history = false;
  std::vector<int64_t> multipliers;  // [order]
  std::vector<int64_t> sizes;        // [heads]
  std::vector<int64_t> offsets;      // [heads]
  std::vector<int32_t> token_map;    // [vocab_size], or empty for ids as they are
  bool polynomial = false;           // see hash/polynomial.hpp; only a Hasher has this
  std::vector<int64_t> skipped_ids;  // have no rows and no memory term, but count in later n-grams

  int32_t order() const { return static_cast<int32_t>(multipliers.size()); }
  int32_t heads() const { return static_cast<int32_t>(sizes.size()); }
};

/// Throws `status` unless the parts fit each other and the library's limits.
void validate(const HashDescription& hash, engram_status status);

}  // namespace engram
