// LongCat's hash: the tokens of an n-gram are the digits of a number, the newest lowest.
//
//   row = (token[0] + m[0] · (token[1] + m[1] · (token[2] + ...))) mod size + offset
//
// The sum ends before an earlier token that is missing, masked, an EOS or mapped to -1. A token
// that is itself masked or mapped to -1 has no rows.
#pragma once

#include "batch/batch.hpp"

namespace engram {

/// As row_id_of(). Each step is reduced, since the powers overflow 64 bits in the released models.
ENGRAM_HD int64_t polynomial_row_id_of(const Batch& batch, const HashParams& hash,
                                       const Sequence& s, int64_t token, int32_t head) {
  HeadRange range = hash.heads[head];
  const int64_t offset = range.offset;
  range.offset = 0;
  int64_t sum = 0;
  int64_t power = 1;
  for (int32_t k = 0; k < head / hash.heads_per_order + 2; ++k) {
    const int64_t id = token_at(batch, hash, s, token - s.begin - k);
    const int64_t digit = id != kNoToken && hash.token_map != nullptr ? hash.token_map[id] : id;
    if (digit < 0 && k == 0) return kNoRow;
    if (digit < 0 || (k > 0 && id == hash.eos)) break;
    sum = range.row(sum + digit * power);
    power = range.row(power * hash.multipliers[k]);
  }
  return sum + offset;
}

}  // namespace engram
