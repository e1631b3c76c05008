#include "checkpoint/families/registry.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace engram {

const Family* find_family(const Container& container) {
  for (const Family* family : {&kConverted, &kQwen, &kQwenGguf, &kQwenOnnx, &kDeepSeek,
                               &kDeepSeekGguf, &kHy4, &kHy4Gguf, &kLongCat}) {
    if (family->recognises(container) && !family->layers(container).empty()) return family;
  }
  return nullptr;
}

const Family& family_of(const Container& container) {
  if (const Family* family = find_family(container)) return *family;
  // Only the config tells a family's safetensors, so its absence is the cause.
  if (container.kind == "safetensors" && !container.config) {
    open_part(container.folder + "config.json");
  }
  const Json type =
      container.config["model_type"].or_else(container.config["general.architecture"]);
  bad_checkpoint(
      "{}: this model{} has no Engram layer of a known family (Qwen3.8-Flash-Next, "
      "DeepSeek V4.1-Flash, Hy4-flash, LongCat)",
      container.path, type.is_text() ? fmt::format(" ({:.60})", type.text()) : "");
}

void expect_parts(const Container& container, const Family& family, unsigned parts) {
  if ((parts & kMixerPart) == 0 || family.mixer != nullptr) return;
  bad_checkpoint("{}: {}", container.path, family.without_layer);
}

int32_t choose_layer(const std::vector<int64_t>& layers, std::optional<int32_t> wanted) {
  if (wanted ? std::count(layers.begin(), layers.end(), *wanted) > 0 : layers.size() == 1) {
    return wanted.value_or(layers[0]);
  }
  std::string list;
  for (const int64_t layer : layers) list += (list.empty() ? "" : ", ") + std::to_string(layer);
  bad_value("layer: found {}, but must be one of this model's Engram layers, counted from 0: {}",
            wanted ? std::to_string(*wanted) : "none", list);
}

}  // namespace engram
