// What tells one layer's saved state from another's. docs/serving.md gives the recipes, which every
// later release must keep.
#pragma once

#include "description/hash.hpp"
#include "description/mixer.hpp"

namespace engram {

/// The same for a layer on any device, in any dtype, and with its weights stored in any way.
struct Fingerprints {
  uint64_t version1;  // what a saved state of that version has
  uint64_t version2;  // of the hash and all the dense weights
};

Fingerprints fingerprints_of(const HashDescription& hash, const MixerDescription& mixer,
                             RowDecoder (*decoder_for)(Encoding), int threads);

}  // namespace engram
