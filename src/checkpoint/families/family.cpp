#include "checkpoint/families/family.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/limits.hpp"

namespace engram {

Json text_config(const Container& container) {
  return container.config["text_config"].or_else(container.config);
}

Json layer_setting(const Container& container, const char* key) {
  return either(text_config(container)[key], container.config[key]);
}

DType stated_dtype(const Container& container) {
  for (const Json& config : {text_config(container), container.config}) {
    const Json stated = config["dtype"].or_else(config["torch_dtype"]);
    for (const DType dtype : {DType::kF32, DType::kF16, DType::kBf16}) {
      if (stated.is_text() && stated.text() == name_of(dtype)) return dtype;
    }
  }
  return DType::kNone;
}

DType likely_dtype(const Container& container, const std::string& weight) {
  const DType stated = stated_dtype(container);
  return stated != DType::kNone ? stated : container.find_readable(weight).dtype;
}

std::vector<int64_t> layer_list(const Json& ids, int64_t first) {
  std::vector<int64_t> layers;
  std::vector<bool> seen(limits::kLayers);
  for (const int64_t id : ids.integers(first, first + limits::kLayers - 1)) {
    if (!seen[id - first]) layers.push_back(id - first);
    seen[id - first] = true;
  }
  return layers;
}

std::string find_prefix(const Container& container, int32_t layer, const char* module) {
  const std::string tail = fmt::format("layers.{}.{}.", layer, module);
  std::string found;
  for (const char* model :
       {"model.language_model.", "model.", "language_model.model.", "language_model.", ""}) {
    if (container.names(model + tail).empty()) continue;
    if (!found.empty()) {
      bad_checkpoint(
          "{}: there are tensors under both {} and {}{}, but a layer must have one prefix",
          container.path, found, model, tail);
    }
    found = model + tail;
  }
  if (!found.empty()) return found;
  bad_checkpoint("{}: the config has an Engram layer in layer {}, but there is no tensor *{}*{}",
                 container.path, layer, tail, container.unread);
}

int32_t size_of(const Json& value, int32_t fallback) {
  return value || fallback == 0 ? static_cast<int32_t>(value.integer(1, 1 << 20)) : fallback;
}

float epsilon_of(const Json& value, float fallback) {
  if (!value) return fallback;
  if (!(value.number() >= 0 && value.number() <= 1)) {
    bad_checkpoint("{} is {}, but must be from 0 to 1", value.where(), value.number());
  }
  return static_cast<float>(value.number());
}

}  // namespace engram
