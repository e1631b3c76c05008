// One description for every family's layer. A family is data here, never a branch in a kernel.
#pragma once

#include <string>

#include "description/hash.hpp"
#include "description/mixer.hpp"

namespace engram {

struct LayerDescription {
  std::string family;
  int32_t layer = 0;
  DType dtype = DType::kF32;  // the checkpoint's type for the hidden state
  HashDescription hash;
  StoredMatrix table;  // [rows, row_width]
  MixerDescription mixer;
};

/// Throws `status` unless the parts fit each other, so that no row id can leave the table.
void validate(const LayerDescription& description, engram_status status);

}  // namespace engram
