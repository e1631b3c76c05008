// A slot as bytes that outlive the process. docs/serving.md gives the format, which every later
// release must still read; that includes the fingerprint's recipe.
#pragma once

#include <span>
#include <vector>

#include "ops/layer_plan.hpp"

namespace engram {

/// The same for a layer on any device, in any dtype, and with its table stored in any way.
uint64_t fingerprint_of(const LayerDescription& description);

struct SlotKind {
  const LayerConstants& layer;
  uint64_t fingerprint;
  SlotLayout layout;
};

int64_t max_saved_bytes(const SlotKind& kind);

std::vector<uint8_t> save_slot(const SlotKind& kind, const uint8_t* slot);

/// The slot's bytes. Throws for data that is damaged or from another layer.
std::vector<uint8_t> restore_slot(const SlotKind& kind, std::span<const uint8_t> data);

}  // namespace engram
