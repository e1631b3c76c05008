// A family turns a container's settings and tensors into the one description of a layer.
#pragma once

#include "checkpoint/containers/container.hpp"
#include "core/description.hpp"

namespace engram {

struct Family {
  bool (*recognises)(const Container& container);

  /// The decoder layers, counted from 0, that have an Engram layer.
  std::vector<int64_t> (*layers)(const Container& container);

  /// What the names of a layer's tensors begin with. Optional, for containers without an index.
  std::string (*prefix)(const Container& container, int32_t layer);

  LayerDescription (*describe)(const Container& container, int32_t layer);

  /// Only if the family's ids are compressed by a map made from tokenizer.json: the number of
  /// compressed ids. describe() then leaves out the map, and gives the fill as a raw id.
  int64_t (*compressed_size)(const Container& container);
};

extern const Family kQwen;

}  // namespace engram
