#include "checkpoint/write/synth.hpp"

#include <filesystem>
#include <numeric>
#include <optional>

#include "checkpoint/containers/safetensors.hpp"
#include "checkpoint/families/hy4.hpp"
#include "checkpoint/families/qwen.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/token_map.hpp"
#include "checkpoint/write/random_weights.hpp"
#include "formats/encoding.hpp"
#include "formats/registry.hpp"

namespace engram {
namespace {

constexpr const char* kMark = "flash_engram_synth";  // in the config and in the weights' metadata
constexpr const char* kConfigFile = "config.json";
constexpr const char* kWeightsFile = "model.safetensors";
constexpr int32_t kLayer = 1;

/// The checkpoint under construction.
struct Draft {
  SafetensorsWriter& writer;
  RandomWeights random;
  LayerShape shape;
  Distribution table;
  int64_t head_base = 0;  // no head is smaller
  JsonObject config;
  std::string token_map;  // as JSON, if the family has one

  std::vector<int64_t> head_sizes() const { return prime_head_sizes(head_base, 0, shape.heads()); }

  void add_bf16(const std::string& name, const Shape& size, float mean, float deviation) {
    writer.declare(name, DType::kBf16, size);
    random.add({{Encoding::kBf16}, mean, deviation}, {{name}});
  }

  void add_table(const std::string& stem, const std::vector<PlaneNames>& shards) {
    random.add(table, shards);
    if (!has_tensor_scale(table.format)) return;
    const char* name =
        table.format.encoding == Encoding::kFp8 ? ".weight_scale" : ".weight_scale_2";
    writer.add(stem + name, DType::kF32, {1}, &table.format.scale);
  }

  /// Keeps the keys and the value near the size of a row's elements.
  float projection_deviation() const {
    return 1 / std::sqrt(static_cast<float>(shape.embed_width()));
  }
};

int64_t sum(const std::vector<int64_t>& sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{0});
}

void draft_qwen(Draft& draft) {
  constexpr int64_t kRowMultiple = 128;
  constexpr const char* kPlaneSuffixes[] = {".weight", ".weight_scale", ""};
  const LayerShape& s = draft.shape;
  const std::string stem = fmt::format("model.layers.{}.ple.", kLayer);
  const auto add_constants = [&](const char* name, const std::vector<int64_t>& values) {
    draft.writer.add(stem + "ple_embedding." + name, DType::kI64, {std::ssize(values)},
                     values.data());
  };
  const std::vector<int64_t> sizes = draft.head_sizes();
  add_constants("layer_multipliers", qwen_multipliers(kQwenSeed, 0, kQwenVocabSize, s.order));
  add_constants("ngram_heads_vocab_sizes", sizes);
  add_constants("ngram_heads_offsets", packed_head_offsets(sizes));

  const int64_t rows = round_up(sum(sizes), kRowMultiple);
  const int64_t parts = rows < 1'000'000 ? 4 : kRowMultiple;
  const std::string table = stem + "ple_embedding.ngram_embedding";
  std::vector<PlaneNames> shards;
  shards.reserve(parts);
  for (int64_t k = 0; k < parts; ++k) {
    shards.push_back(draft.writer.declare(fmt::format("{}.shard_{}", table, k), kPlaneSuffixes,
                                          draft.table.format, rows / parts));
  }
  draft.add_table(table, shards);
  const float deviation = draft.projection_deviation();
  draft.add_bf16(stem + "key_proj.weight", {s.channels(), s.embed_width()}, 0, deviation);
  draft.add_bf16(stem + "value_proj.weight", {s.width, s.embed_width()}, 0, deviation);
  for (const char* norm : {"norm_key", "norm_query", "norm_conv"}) {
    draft.add_bf16(stem + norm + ".weight", {s.channels()}, -0.11F, 0.1F);
  }
  draft.add_bf16(stem + "conv1d.weight", {s.channels(), 1, s.conv_kernel}, 0, 0.25F);

  draft.config.set("model_type", "qwen4_exp_text")
      .set("vocab_size", kQwenVocabSize)
      .set("eos_token_id", 248044)
      .set("hc_count", s.streams)
      .set("ple_layer_ids", std::vector<int64_t>{kLayer + 1})
      .set("ple_embed_dim", s.embed_width())
      .set("ple_conv_kernel_size", s.conv_kernel)
      .set("ngram_size", s.order)
      .set("heads_per_ngram", s.heads_per_order)
      .set("ngram_vocab_size_base", draft.head_base)
      .set("make_ngram_vocab_size_divisible_by", kRowMultiple)
      .set("split_ngram_parts", parts)
      .set("rms_norm_eps", 1e-6);
}

void draft_deepseek(Draft& draft) {
  constexpr int64_t kVocabSize = 129280;
  constexpr int64_t kCompressedSize = 99092;
  constexpr const char* kPlaneSuffixes[] = {".weight", ".scale", ""};
  const LayerShape& s = draft.shape;
  const std::string stem = fmt::format("layers.{}.engram.", kLayer);
  const int64_t rows = sum(draft.head_sizes());
  draft.add_table(stem + "embed",
                  {draft.writer.declare(stem + "embed", kPlaneSuffixes, draft.table.format, rows)});
  const RowFormat blocks = format_named("mxfp8", static_cast<int32_t>(s.embed_width()));
  draft.random.add({blocks, 0, draft.projection_deviation()},
                   {draft.writer.declare(stem + "wkv", kPlaneSuffixes, blocks, s.projected_width(),
                                         blocks.group)});
  draft.add_bf16(stem + "q_weight", {s.streams, s.width}, 1, 0.1F);
  draft.add_bf16(stem + "k_weight", {s.streams, s.width}, 1, 0.1F);

  for (int64_t id = 0; id < kVocabSize; ++id) {
    draft.token_map += fmt::format("{}{}", id == 0 ? '[' : ',', id % kCompressedSize);
  }
  draft.token_map += ']';
  draft.config.set("model_type", "deepseek_v41")
      .set("vocab_size", kVocabSize)
      .set("hc_mult", s.streams)
      .set("engram_layer_ids", std::vector<int64_t>{kLayer})
      .set("engram_max_ngram_size", s.order)
      .set("engram_n_heads", s.heads_per_order)
      .set("engram_head_dim", s.row_width)
      .set("engram_vocab_size", draft.head_base)
      .set("engram_compressed_vocab_size", kCompressedSize)
      .set("engram_pad_token_id", 2)
      .set("engram_num_embeddings", std::vector{rows})
      .set("rms_norm_eps", 1e-20);
}

/// FP8 codes have a scale for each row, as the release's do.
void add_hy4_table(Draft& draft, const std::string& stem, int64_t rows) {
  constexpr const char* kPlaneSuffixes[] = {".weight", ".weight_scale", ""};
  const RowFormat& format = draft.table.format;
  const PlaneNames planes = draft.writer.declare(stem, kPlaneSuffixes, format, rows);
  if (format.encoding != Encoding::kFp8) return draft.add_table(stem, {planes});
  draft.random.add(draft.table, {planes});
  draft.add_bf16(stem + ".weight_scale_inv", {rows}, format.scale, 0.1F * format.scale);
}

void draft_hy4(Draft& draft) {
  constexpr int64_t kVocabSize = 120832;
  constexpr int64_t kMappedTokens = 120818;
  const LayerShape& s = draft.shape;
  const std::string stem = fmt::format("model.layers.{}.engram_layer.", kLayer);
  std::vector<int64_t> token_map(kMappedTokens);
  for (int64_t id = 0; id < kMappedTokens; ++id) token_map[id] = id - id / 4;
  draft.writer.add(stem + "lookup_table", DType::kI64, {kMappedTokens}, token_map.data());
  const std::vector<int64_t> sizes = draft.head_sizes();
  add_hy4_table(draft, stem + "multi_head_embedding.embedding", sum(sizes));
  for (int32_t h = 0; h < s.heads(); ++h) {
    draft.add_bf16(fmt::format("{}lookup_per_head_norms.{}.weight", stem, h), {s.row_width}, 1,
                   0.1F);
  }
  const auto add_projection = [&](const std::string& name) {
    draft.add_bf16(name + ".weight", {s.width, s.embed_width()}, 0, draft.projection_deviation());
    draft.add_bf16(name + ".bias", {s.width}, 0, 0.1F);
  };
  for (int32_t c = 0; c < s.streams; ++c) {
    add_projection(fmt::format("{}key_projs.{}", stem, c));
    draft.add_bf16(fmt::format("{}norm_key.{}.weight", stem, c), {s.width}, 1, 0.1F);
    draft.add_bf16(fmt::format("{}norm_query.{}.weight", stem, c), {s.width}, 1, 0.1F);
    draft.add_bf16(fmt::format("{}unified_per_hc_scales.{}", stem, c), {s.width}, 0, 0.1F);
  }
  add_projection(stem + "value_proj");
  draft.add_bf16(stem + "unified_pre_gamma", {s.width}, 1, 0.1F);

  JsonObject layers;
  for (auto first = sizes.begin(); first != sizes.end(); first += s.heads_per_order) {
    layers.append(std::to_string(kLayer + 1), std::vector(first, first + s.heads_per_order));
  }
  draft.config.set("model_type", kHy4Family)
      .set("vocab_size", kVocabSize)
      .set("hc_mult", s.streams)
      .set("engram_layer_ids", std::vector<int64_t>{kLayer + 1})
      .set("engram_max_ngram_size", s.order)
      .set("engram_n_head_per_ngram", s.heads_per_order)
      .set("engram_n_embed_per_ngram", s.heads_per_order * s.row_width)
      .set("engram_pad_id", kHy4PadId)
      .set("engram_layer_head_vocab_sizes", layers);
}

struct Recipe {
  const char* family;
  LayerShape shape;
  const char* table_type;
  void (*draft)(Draft&);
};

Recipe recipe_of(const SynthOptions& options) {
  if (!options.shape.empty() && options.shape != "real" && options.shape != "small") {
    bad_value("shape: '{}' is unknown; use real or small", options.shape);
  }
  for (Recipe recipe : {Recipe{"qwen", {4, 2560, 3, 8, 160, 4, 3}, "fp8", draft_qwen},
                        Recipe{"qwen4-35b", {4, 2048, 3, 8, 128, 4, 3}, "fp8", draft_qwen},
                        Recipe{"hy4", {4, 3072, 3, 8, 96}, "bf16", draft_hy4},
                        Recipe{"deepseek", {4, 5120, 4, 8, 256}, "mxfp8", draft_deepseek}}) {
    if (!options.family.empty() && options.family != recipe.family) continue;
    if (!options.table_type.empty()) recipe.table_type = options.table_type.c_str();
    if (options.shape == "small") {
      recipe.shape.width = 64;
      recipe.shape.row_width = 32;
    }
    return recipe;
  }
  bad_value("family: '{}' is unknown; use qwen, qwen4-35b, deepseek or hy4", options.family);
}

/// Whether every file that would be replaced is one that we wrote.
bool is_ours(const std::string& folder) {
  try {
    Container weights;
    if (is_listed(folder + kWeightsFile))
      read_safetensors(open_part(folder + kWeightsFile), weights);
    return Json::parse(*open_part(folder + kConfigFile))[kMark] &&
           (weights.metadata[kMark] || !is_listed(folder + kWeightsFile));
  } catch (const Error&) {
    return false;
  }
}

void prepare_folder(const std::string& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) bad_checkpoint("{}: the folder cannot be made: {}", folder, error.message());
  const auto files = files_ending(folder, "");
  if (!files.empty() && !is_ours(folder)) {
    bad_value("{}: the folder has other files, such as {}, but must be new, empty or from synth",
              folder, files[0]);
  }
}

/// A JSON list has no place for the mark, but synth writes the same map every time.
void expect_our_token_map(const std::string& path, const std::string& ours) {
  if (!is_listed(path)) return;
  const auto file = open_part(path);
  if (file->size() != std::ssize(ours) || !begins_with(*file, ours)) {
    bad_value("{}: this token map is not from synth, and would be replaced", path);
  }
}

}  // namespace

void synth_checkpoint(const std::string& path, const SynthOptions& options) {
  const Recipe recipe = recipe_of(options);
  const RowFormat format = format_named(recipe.table_type, recipe.shape.row_width);
  const Distribution table = RandomWeights::fitted(format, 1);
  const int64_t token_bytes = row_bytes(format) * recipe.shape.heads();
  const int64_t usual = options.shape == "small" ? 1'000'000 : 1'000'000'000;
  const int64_t bytes = options.table_bytes == 0 ? usual : options.table_bytes;
  if (bytes < 0 || bytes / token_bytes > limits::kHeadSize) {
    bad_value("table_bytes: {} is not from 0 to {}", bytes, limits::kHeadSize * token_bytes);
  }
  if (path.empty()) bad_value("folder: the name is empty");
  const std::string folder = path.ends_with('/') ? path : path + '/';
  prepare_folder(folder);

  OutputFile weights(folder + kWeightsFile, true);
  SafetensorsWriter writer(weights);
  Draft draft{writer, RandomWeights(options.seed), recipe.shape, table,
              ceil_div(bytes, token_bytes)};
  recipe.draft(draft);
  const std::string mark = fmt::format("random weights of seed {}", options.seed);
  draft.config.set(kMark, mark).set("hidden_size", recipe.shape.width).set("dtype", "bfloat16");

  // The config marks the folder as ours, so it gets its name before the other files.
  OutputFile config(folder + kConfigFile, true);
  const std::string text = draft.config.dump(2) + '\n';
  config.write(0, text.data(), std::ssize(text));
  std::vector files{&config};
  std::optional<OutputFile> token_map;
  if (!draft.token_map.empty()) {
    expect_our_token_map(folder + kTokenMapFile, draft.token_map);
    files.push_back(&token_map.emplace(folder + kTokenMapFile, true));
    token_map->write(0, draft.token_map.data(), std::ssize(draft.token_map));
  }
  writer.begin(JsonObject().set("format", "pt").set(kMark, mark));
  draft.random.write(writer, options.progress);
  files.push_back(&weights);
  OutputFile::commit_together(files);
}

}  // namespace engram
