#include "checkpoint/checkpoint.hpp"

#include <algorithm>

#include "checkpoint/families/family.hpp"
#include "core/error.hpp"

namespace engram {
namespace {

const Family& family_of(const Container& container) {
  for (const Family* family : {&kQwen}) {
    if (family->recognises(container) && !family->layers(container).empty()) return *family;
  }
  bad_checkpoint("{}: this model has no Engram layer", container.path);
}

int32_t choose_layer(const std::vector<int64_t>& layers, const CheckpointSource& source) {
  if (source.layer ? std::count(layers.begin(), layers.end(), *source.layer) > 0
                   : layers.size() == 1) {
    return source.layer.value_or(layers[0]);
  }
  std::string list;
  for (const int64_t layer : layers) list += (list.empty() ? "" : ", ") + std::to_string(layer);
  bad_value("layer: found {}, but must be one of this model's Engram layers, counted from 0: {}",
            source.layer ? std::to_string(*source.layer) : "none", list);
}

}  // namespace

LayerDescription read_checkpoint(const CheckpointSource& source) {
  const Container container = open_container(source.path);
  const Family& family = family_of(container);
  LayerDescription description =
      family.describe(container, choose_layer(family.layers(container), source));
  validate(description, ENGRAM_ERROR_CHECKPOINT);
  return description;
}

}  // namespace engram
