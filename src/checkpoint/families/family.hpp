// A family turns a container's settings and tensors into the one description of a layer.
#pragma once

#include "checkpoint/containers/container.hpp"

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

extern const Family kConverted;
extern const Family kQwen;
extern const Family kQwenGguf;
extern const Family kQwenOnnx;
extern const Family kDeepSeek;

/// For a file that does not say: no token is refused.
constexpr int64_t kUnknownVocabSize = INT32_MAX;

/// A multimodal model's text_config, or else the whole config.
Json text_config(const Container& container);

/// Layer numbers that count from `first`, counted from 0 and without repeats.
std::vector<int64_t> layer_list(const Json& ids, int64_t first);

/// "model.layers.1.ple." for the module "ple", or whichever form of it the container uses.
std::string find_prefix(const Container& container, int32_t layer, const char* module);

/// A positive size. Without a fallback it is required.
int32_t size_of(const Json& value, int32_t fallback = 0);
float epsilon_of(const Json& value, float fallback);

}  // namespace engram
