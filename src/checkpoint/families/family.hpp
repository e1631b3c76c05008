// A family turns a container's settings and tensors into descriptions of a hash, a table and a
// mixer. Each of the three answers for the tensors that may concern it: see accounting.hpp.
#pragma once

#include "checkpoint/accounting.hpp"
#include "checkpoint/checkpoint.hpp"
#include "checkpoint/families/norms.hpp"

namespace engram {

/// What a layer asks of its table, as far as can be told without the table's tensors.
struct TableShape {
  int32_t width = 0;
  int64_t least_rows = 0;
  int64_t most_rows = INT64_MAX;  // bounded where the heads' sizes are derived and not stored
  const char* derived_from = "";  // the settings that give them then
};

struct Family {
  bool (*recognises)(const Container& container);

  /// The decoder layers, counted from 0, that have an Engram layer.
  std::vector<int64_t> (*layers)(const Container& container);

  /// What the names of a layer's tensors begin with. Optional, for containers without an index.
  std::string (*prefix)(const Container& container, int32_t layer);

  /// Must need neither the table's nor the mixer's tensors.
  HashDescription (*hash)(const Container& container, int32_t layer);

  /// Only if the family's ids are compressed by a map made from tokenizer.json: the number of
  /// compressed ids. hash() then leaves out the map, and gives the fill as a raw id.
  int64_t (*compressed_size)(const Container& container);

  /// Optional. Its result goes to table(), and bounds a table that the caller brings.
  TableShape (*table_shape)(const Container& container, int32_t layer);

  /// Must need only the table's tensors.
  TableDescription (*table)(const Container& container, int32_t layer, const TableShape& shape);

  /// Fills in the family's name, the dtype and the mixer, with the norms as they are stored. The
  /// layer's number, the hash and the table's format are there already.
  void (*mixer)(const Container& container, LayerDescription& description);

  /// Only for a family without a mixer: why it has no Layer, and what to use.
  const char* without_layer = nullptr;

  /// Only if some of the family's files store the norms without their 1.
  std::optional<NormMark> (*norm_mark)(const Container& container, int32_t layer);

  /// The config's keys that name the layer, less `settings_prefix`. Empty if there is no config.
  std::span<const Setting> settings;
  const char* settings_prefix = "";
};

extern const Family kConverted;
extern const Family kQwen;
extern const Family kQwenGguf;
extern const Family kQwenOnnx;
extern const Family kDeepSeek;
extern const Family kDeepSeekGguf;
extern const Family kHy4;
extern const Family kHy4Gguf;
extern const Family kLongCat;

/// For a file that does not say: no token is refused.
constexpr int64_t kUnknownVocabSize = INT32_MAX;

/// A multimodal model's text_config, or else the whole config.
Json text_config(const Container& container);

/// A key of text_config that names the layer, which some tools copy or move to the top level.
Json layer_setting(const Container& container, const char* key);

/// The model's type by its config, if that is one of the three floating-point types; else kNone.
DType stated_dtype(const Container& container);

/// The same, or else the type of `weight` if that can be read. For a table without its layer.
DType likely_dtype(const Container& container, const std::string& weight);

/// Layer numbers that count from `first`, counted from 0 and without repeats.
std::vector<int64_t> layer_list(const Json& ids, int64_t first);

/// "model.layers.1.ple." for the module "ple", or whichever form of it the container uses.
/// Throws if it uses none, or two.
std::string find_prefix(const Container& container, int32_t layer, const char* module);

/// A positive size. Without a fallback it is required.
int32_t size_of(const Json& value, int32_t fallback = 0);
float epsilon_of(const Json& value, float fallback);

}  // namespace engram
