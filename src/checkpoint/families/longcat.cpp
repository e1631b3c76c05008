// LongCat in safetensors. Its tables feed the input embedding, so it has a hash and a table, and no
// mixer. Each head has a tensor of its own, and they are joined in order.
#include <algorithm>
#include <charconv>
#include <numeric>

#include "base/error.hpp"
#include "checkpoint/families/family.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/limits.hpp"
#include "checkpoint/matrix.hpp"

namespace engram {
namespace {

constexpr Setting kSettings[] = {{"ngram_vocab_size_ratio"}, {"oe_vocab_size_ratio"},
                                 {"oe_neighbor_num"},        {"oe_split_num"},
                                 {"oe_ignore_tokens"},       {"oe_ignored_token_ids"}};

/// As Flash-Lite spells it, or as the later models do.
Json setting(const Container& container, const char* early, const char* late) {
  return either(container.config[early], container.config[late]);
}

Json ratio_of(const Container& container) {
  return setting(container, "ngram_vocab_size_ratio", "oe_vocab_size_ratio");
}

// 2.0's config may have no model_type.
bool recognises(const Container& container) {
  const Json architectures = container.config["architectures"];
  const std::string first =
      architectures.is_list() && architectures.size() > 0 ? architectures.items()[0].text() : "";
  return first.starts_with("Longcat") ||
         container.config["model_type"].text_or("").starts_with("longcat");
}

std::vector<int64_t> layers(const Container& container) {
  const Json ratio = ratio_of(container);
  return ratio && ratio.number() != 0 ? std::vector<int64_t>{0} : std::vector<int64_t>{};
}

LayerShape shape_of(const Container& container) {
  const Json width = container.config["hidden_size"];
  LayerShape shape{.streams = 1,
                   .width = size_of(width),
                   .order = size_of(setting(container, "emb_neighbor_num", "oe_neighbor_num")),
                   .heads_per_order = size_of(setting(container, "emb_split_num", "oe_split_num")),
                   .row_width = 1};
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  shape.row_width = shape.width / shape.heads();
  validate(shape, ENGRAM_ERROR_CHECKPOINT);
  return shape;
}

int64_t vocab_size_of(const Container& container) {
  for (const char* key : {"text_vocab_size", "ignored_token_ids"}) {
    if (const Json stated = container.config[key]) {
      bad_checkpoint("{} marks LongCat-Next's hash, which is not supported", stated.where());
    }
  }
  return container.config["vocab_size"].integer(1, limits::kCompressedIds);
}

std::vector<int64_t> sizes_of(const Container& container) {
  const Json ratio = ratio_of(container);
  const double rows = ratio.number() * static_cast<double>(vocab_size_of(container));
  if (!(rows >= 1 && rows <= 1 << 30)) {
    bad_checkpoint("{} gives a table {} rows, but it must have from 1 to {}", ratio.where(), rows,
                   1 << 30);
  }
  std::vector<int64_t> sizes(shape_of(container).heads());
  for (int64_t i = 0; i < std::ssize(sizes); ++i) sizes[i] = static_cast<int64_t>(rows) + 2 * i + 1;
  return sizes;
}

using Range = std::pair<int64_t, int64_t>;  // the first, and the one after the last

/// A list of ids, or text such as "3,199:224".
std::vector<Range> ranges_of(const Json& stated, int64_t vocab_size) {
  std::vector<Range> ranges;
  if (!stated.is_text()) {
    for (const int64_t id : stated.integers(0, vocab_size - 1)) ranges.emplace_back(id, id + 1);
    return ranges;
  }
  const char* at = stated.text().c_str();
  const char* const end = at + stated.text().size();
  const auto number = [&] {
    int32_t value = -1;
    at = std::from_chars(at, end, value).ptr;
    return int64_t{value};
  };
  const auto skip = [&](char mark) {
    const bool found = at != end && *at == mark;
    if (found) ++at;
    return found;
  };
  while (at != end) {
    const int64_t first = number();
    const int64_t last = skip(':') ? number() : first + 1;
    if (first < 0 || last < first || last > vocab_size || !(at == end || skip(','))) {
      bad_checkpoint("{} is '{:.60}', but must be ids below {}, or ranges of them, as in 3,199:224",
                     stated.where(), stated.text(), vocab_size);
    }
    ranges.emplace_back(first, last);
  }
  return ranges;
}

/// Every id as it is, but -1 for those that the model ignores. Empty if there are none.
std::vector<int32_t> token_map_of(const Container& container, int64_t vocab_size) {
  std::vector<Range> ignored;
  for (const char* key : {"oe_ignore_tokens", "oe_ignored_token_ids"}) {
    const Json stated = container.config[key];
    if (stated && ignored.empty()) ignored = ranges_of(stated, vocab_size);
  }
  std::vector<int32_t> map(ignored.empty() ? 0 : vocab_size);
  std::iota(map.begin(), map.end(), 0);
  std::ranges::sort(ignored);
  int64_t id = 0;
  for (const auto& [first, end] : ignored) {
    for (id = std::max(id, first); id < end; ++id) map[id] = -1;
  }
  return map;
}

HashDescription hash(const Container& container, int32_t /*layer*/) {
  HashDescription hash{.vocab_size = vocab_size_of(container), .polynomial = true};
  hash.eos = container.config["eos_token_id"].integer_or(2, 0, INT32_MAX);
  hash.multipliers.assign(shape_of(container).order, hash.vocab_size);
  hash.sizes = sizes_of(container);
  hash.offsets = packed_head_offsets(hash.sizes);
  hash.token_map = token_map_of(container, hash.vocab_size);
  return hash;
}

TableDescription table(const Container& container, int32_t layer, const TableShape& /*shape*/) {
  constexpr const char* kLate = "model.oe_embed_tokens";
  const char* stem = container.names(kLate).empty() ? "model.ngram_embeddings.embedders." : kLate;
  const std::vector<int64_t> sizes = sizes_of(container);
  std::vector<std::string> stems(sizes.size());
  for (size_t i = 0; i < stems.size(); ++i) stems[i] = stem + std::to_string(i);
  StoredMatrix matrix = read_joined_table(container, stems, sizes, shape_of(container).row_width);
  expect_all_taken(container, stem);
  return {"longcat", layer, dtype_of(matrix, stated_dtype(container)), std::move(matrix)};
}

}  // namespace

const Family kLongCat = {
    .recognises = recognises,
    .layers = layers,
    .hash = hash,
    .table = table,
    .without_layer =
        "LongCat's tables feed its input embedding, and no layer; open them as a Hasher and a "
        "Table, or as flash_engram.torch.LongCatEmbedding",
    .settings = kSettings};

}  // namespace engram
