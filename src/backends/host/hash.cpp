#include "backends/host/hash.hpp"

#include <algorithm>

#include "base/threads.hpp"
#include "hash/polynomial.hpp"

namespace engram {

void HostHashKernels::hash_tokens(const Batch& batch, int64_t begin, int64_t end,
                                  int64_t* row_ids) const {
  const int32_t heads = heads_;
  Sequence sequence;
  for (int64_t t = begin; t < end; ++t, row_ids += heads) {
    if (t >= sequence.end) sequence = sequence_of(batch, t);
    if (!sequence.live || is_skipped(batch, t)) {
      std::fill_n(row_ids, heads, kNoRow);
      continue;
    }
    if (polynomial_) {
      for (int32_t head = 0; head < heads; ++head) {
        row_ids[head] = polynomial_row_id_of(batch, hash_, sequence, t, head);
      }
      continue;
    }
    const int64_t position = t - sequence.begin;
    NGram ngram;
    ngram.extend(hash_, token_at(batch, hash_, sequence, position));
    for (int32_t head = 0; head < heads;) {
      ngram.extend(hash_, token_at(batch, hash_, sequence, position - ngram.order));
      for (int32_t h = 0; h < hash_.heads_per_order; ++h, ++head) {
        row_ids[head] = hash_.heads[head].row(ngram.mix);
      }
    }
  }
}

void HostHashKernels::run(const BatchCall& call, Address row_ids, Queue queue) const {
  const Batch& batch = call.batch;
  parallel_ranges(queue.threads, batch.tokens, 512, [&](int64_t begin, int64_t end) {
    hash_tokens(batch, begin, end, row_ids.as<int64_t>() + begin * heads_);
  });
}

}  // namespace engram
