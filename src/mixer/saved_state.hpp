// A slot as bytes that outlive the process. docs/serving.md gives the format, which every later
// release must still read.
#pragma once

#include <span>
#include <vector>

#include "mixer/fingerprint.hpp"
#include "mixer/kernels.hpp"

namespace engram {

struct SlotKind {
  const MixerConstants& layer;
  Fingerprints fingerprints;
  SlotLayout layout;
};

int64_t max_saved_bytes(const SlotKind& kind);

/// The layout accepts the slot's header.
std::vector<uint8_t> save_slot(const SlotKind& kind, const uint8_t* slot);

/// The slot's bytes. Throws for data that is damaged or from another layer.
std::vector<uint8_t> restore_slot(const SlotKind& kind, std::span<const uint8_t> data);

}  // namespace engram
