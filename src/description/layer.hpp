// One description for every family's layer. A family is data here, never a branch in a kernel.
#pragma once

#include <string>

#include "description/hash.hpp"
#include "description/mixer.hpp"
#include "description/overlay.hpp"

namespace engram {

struct LayerDescription {
  std::string family;
  int32_t layer = 0;
  DType dtype = DType::kF32;  // the checkpoint's type for the hidden state
  HashDescription hash;
  StoredMatrix table;  // [rows, row_width]
  MixerDescription mixer;
  Overlay own_overlay;  // as in TableDescription
};

/// A table without the rest of its layer.
struct TableDescription {
  std::string family;         // "matrix" for one that was asked for by its tensor's name
  int32_t layer = 0;          // -1 then
  DType dtype = DType::kF32;  // the default type of looked-up rows
  StoredMatrix matrix;
  Overlay own_overlay;  // trained rows that the checkpoint keeps beside its table; may have no part
  HashDescription hash;  // only to tell tables apart; empty if the files at hand lack it

  TableIdentity identity() const {
    return {layer, matrix.rows, matrix.format.width, hash.multipliers, hash.sizes};
  }
};

inline TableDescription table_of(const LayerDescription& d) {
  return {d.family, d.layer, d.dtype, d.table, d.own_overlay, d.hash};
}

/// Throws `status` unless the parts fit each other, so that no row id can leave the table.
void validate(const LayerDescription& description, engram_status status);

}  // namespace engram
