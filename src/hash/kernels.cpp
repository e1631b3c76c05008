#include "hash/kernels.hpp"

namespace engram {

HashConstants::HashConstants(HashDescription description) : description_(std::move(description)) {
  for (int32_t j = 0; j < description_.heads(); ++j) {
    heads_.push_back(HeadRange::of(description_.sizes[j], description_.offsets[j]));
  }
}

HashParams HashConstants::params() const {
  const HashDescription& hash = description_;
  return {hash.order(),
          hash.heads() / (hash.order() - 1),
          hash.vocab_size,
          hash.eos,
          hash.fill,
          hash.mask_cuts_own_history,
          hash.multipliers.data(),
          heads_.data(),
          hash.token_map.empty() ? nullptr : hash.token_map.data()};
}

}  // namespace engram
