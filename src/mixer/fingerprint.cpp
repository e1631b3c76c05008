#include "mixer/fingerprint.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/threads.hpp"

namespace engram {
namespace {

class Chain {
 public:
  template <class Values>
  Chain& add(const Values& values) {
    const std::span bytes = std::as_bytes(std::span(values));
    if (!bytes.empty()) value_ = XXH64(bytes.data(), bytes.size(), value_);
    return *this;
  }

  uint64_t value() const { return value_; }

 private:
  uint64_t value_ = 0;
};

std::vector<float> decoded(const StoredMatrix& matrix, int64_t row) {
  std::vector<float> values(matrix.format.width);
  decode_rows(matrix, row, 1, DType::kF32, values.data());
  return values;
}

/// One hash for each output, so that neither the threads nor the cut into keys and value matter.
std::vector<uint64_t> hash_rows(const MixerDescription& mixer, RowDecoder (*decoder_for)(Encoding),
                                int threads) {
  std::vector<uint64_t> hashes(mixer.shape.projected_width());
  uint64_t* next = hashes.data();
  for (const StoredMatrix& part : mixer.projection) {
    const RowDecoder decode = decoder_for(part.format.encoding);
    parallel_ranges(threads, part.rows, 64, [&](int64_t begin, int64_t end) {
      std::vector<float> values(part.format.width);
      for (int64_t row = begin; row < end; ++row) {
        decode(part.format, part.row(row), values.data());
        next[row] = XXH3_64bits(values.data(), values.size() * sizeof(float));
      }
    });
    next += part.rows;
  }
  return hashes;
}

}  // namespace

Fingerprints fingerprints_of(const HashDescription& hash, const MixerDescription& mixer,
                             RowDecoder (*decoder_for)(Encoding), int threads) {
  const LayerShape& shape = mixer.shape;
  Chain chain;
  chain
      .add(std::array<int64_t, 7>{shape.streams, shape.width, shape.order, shape.heads_per_order,
                                  shape.row_width, shape.conv_history(), hash.fill})
      .add(hash.multipliers)
      .add(hash.sizes)
      .add(mixer.key_norm)
      .add(mixer.query_norm)
      .add(mixer.conv)
      .add(decoded(mixer.projection.front(), 0))
      .add(decoded(mixer.projection.back(), mixer.projection.back().rows - 1));
  const uint64_t version1 = chain.value();
  chain.add(std::array<int64_t, 2>{hash.eos, hash.mask_cuts_own_history ? 1 : 0})
      .add(hash.offsets)
      .add(hash.token_map)
      .add(std::array{mixer.epsilon, mixer.conv.empty() ? 0.0F : mixer.conv_epsilon})
      .add(mixer.conv_norm)
      .add(mixer.bias)
      .add(hash_rows(mixer, decoder_for, threads));
  // An empty array adds nothing, so states of layers without these keep their fingerprint.
  chain.add(hash.skipped_ids).add(mixer.row_norm).add(mixer.value_norm).add(mixer.stream_offsets);
  return {version1, chain.value()};
}

}  // namespace engram
