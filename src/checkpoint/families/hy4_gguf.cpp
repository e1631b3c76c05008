// Hy4-flash in GGUF: DeepSeek's keys and tensors in llama.cpp's dialect, and four tensors more.
#include <algorithm>

#include "checkpoint/families/hy4.hpp"
#include "checkpoint/small_weights.hpp"

namespace engram {
namespace {

constexpr Setting kSettings[] = {{"ple.layers"},           {"ple.ngram_size"},
                                 {"ple.heads_per_ngram"},  {"ple.layer_multipliers"},
                                 {"ple.head_vocab_sizes"}, {"ple.head_offsets"},
                                 {"engram.token_map"},     {"engram.pad_token_id"}};

bool recognises(const Container& container) {
  return container.kind == "gguf" &&
         container.config["general.architecture"].text_or("") == kHy4Family &&
         container.config["hy_v4_flash.ple.layers"];
}

std::vector<int64_t> layers(const Container& container) { return kDeepSeekGguf.layers(container); }

/// The converter maps the ids past the tokenizer's to themselves, which leaves a gap in the
/// compressed ids. They read as the pad token here too, so that every container has one hash.
void undo_extension(HashDescription& hash) {
  std::vector<int32_t>& map = hash.token_map;
  int64_t stored = hash.vocab_size;
  while (stored > 0 && map[stored - 1] == stored - 1) --stored;
  const auto end = map.begin() + stored;
  if (stored == 0 || *std::max_element(map.begin(), end) >= stored - 1) return;
  std::fill(end, map.end(), static_cast<int32_t>(hash.fill));
}

HashDescription hash(const Container& container, int32_t layer) {
  HashDescription hash = kDeepSeekGguf.hash(container, layer);
  undo_extension(hash);
  hash.skipped_ids = {container.config["hy_v4_flash.engram.pad_token_id"].integer()};
  // No key names these two, but the release's pad token tells its vocabulary.
  if (hash.skipped_ids[0] == kHy4PadId && hash.vocab_size > kHy4VideoId) {
    hash.skipped_ids = {kHy4PadId, kHy4ImageId, kHy4VideoId};
  }
  return hash;
}

TableShape table_shape(const Container& container, int32_t layer) {
  return kDeepSeekGguf.table_shape(container, layer);
}

TableDescription table(const Container& container, int32_t layer, const TableShape& shape) {
  TableDescription table = kDeepSeekGguf.table(container, layer, shape);
  table.family = kHy4Family;
  return table;
}

void mixer(const Container& container, LayerDescription& d) {
  // These are taken first, since DeepSeek's mixer refuses whatever is left.
  const auto take = [&](const char* name) {
    return container.get(fmt::format("blk.{}.engram_{}.weight", d.layer, name));
  };
  const StoredTensor bias = take("kv_b");
  const StoredTensor row_norm = take("lookup_norm");
  const StoredTensor value_norm = take("pre_gamma");
  const StoredTensor stream_offsets = take("hc_scale");
  kDeepSeekGguf.mixer(container, d);
  const LayerShape& shape = d.mixer.shape;
  d.family = kHy4Family;
  d.mixer.epsilon = kHy4Epsilon;
  d.mixer.bias = read_float_rows(bias, shape.streams + 1, shape.width);
  d.mixer.row_norm = read_float_rows(row_norm, shape.heads(), shape.row_width);
  d.mixer.value_norm = read_float_rows(value_norm, 1, shape.width);
  d.mixer.stream_offsets = read_norm(stream_offsets, shape);
}

}  // namespace

const Family kHy4Gguf = {.recognises = recognises,
                         .layers = layers,
                         .hash = hash,
                         .table_shape = table_shape,
                         .table = table,
                         .mixer = mixer,
                         .settings = kSettings,
                         .settings_prefix = "hy_v4_flash."};

}  // namespace engram
