#include <algorithm>
#include <cmath>

#include "base/error.hpp"
#include "description/layer.hpp"

namespace engram {
namespace {

constexpr int64_t kMaxOrder = 64;
constexpr int64_t kMaxHeadsPerOrder = 1024;
constexpr int64_t kMaxRows = int64_t{1} << 48;

struct Checker {
  engram_status status;

  void range(const char* name, int64_t value, int64_t low, int64_t high) const {
    if (value < low || value > high) {
      fail(status, "{} is {}, but must be from {} to {}", name, value, low, high);
    }
  }

  void count(const char* name, size_t found, int64_t expected) const {
    if (static_cast<int64_t>(found) != expected) {
      fail(status, "{}: found {}, but this layer needs {}", name, found, expected);
    }
  }

  void heads(const HashDescription& hash, int64_t rows) const {
    for (size_t j = 0; j < hash.sizes.size(); ++j) {
      if (hash.sizes[j] < 1 || hash.offsets[j] < 0 || hash.sizes[j] > rows - hash.offsets[j]) {
        fail(status, "head {} has {} rows from row {}, which is not a range in a table of {} rows",
             j, hash.sizes[j], hash.offsets[j], rows);
      }
    }
  }

  void epsilon(float value) const {
    if (!std::isfinite(value) || value < 0) {
      fail(status, "epsilon is {}, but must be finite and not negative", value);
    }
  }
};

}  // namespace

void validate(const LayerShape& shape, engram_status status) {
  const Checker check{status};
  check.range("the number of streams", shape.streams, 1, 256);
  check.range("the hidden size", shape.width, 1, 1 << 20);
  check.range("the n-gram size", shape.order, 2, kMaxOrder);
  check.range("the number of heads for each n-gram size", shape.heads_per_order, 1,
              kMaxHeadsPerOrder);
  check.range("the table's row width", shape.row_width, 1, 1 << 20);
  check.range("the width of a token's rows together", shape.embed_width(), 1, 1 << 20);
  check.range("the convolution's kernel size", shape.conv_kernel, 0, kMaxConvKernel);
  check.range("the convolution's dilation", shape.dilation, 1, 64);
}

void validate(const HashDescription& hash, engram_status status) {
  const Checker check{status};
  // A slot stores a token plus 1 as an int32.
  check.range("the vocabulary's size", hash.vocab_size, 1, std::numeric_limits<int32_t>::max());
  check.range("the n-gram size", std::ssize(hash.multipliers), 2, kMaxOrder);
  const int64_t heads_per_order = std::ssize(hash.sizes) / (hash.order() - 1);
  check.range("the number of heads for each n-gram size", heads_per_order, 1, kMaxHeadsPerOrder);
  check.count("head sizes", hash.sizes.size(), heads_per_order * (hash.order() - 1));
  check.count("head offsets", hash.offsets.size(), hash.heads());
  if (!hash.token_map.empty()) {
    check.count("token map entries", hash.token_map.size(), hash.vocab_size);
  }
  check.heads(hash, kMaxRows);
  check.range("the number of skipped ids", std::ssize(hash.skipped_ids), 0, kMaxSkippedIds);
  for (const int64_t id : hash.skipped_ids) check.range("a skipped id", id, 0, hash.vocab_size - 1);
  if (!hash.polynomial) return;
  // No product of two of these overflows.
  for (const int64_t size : hash.sizes) check.range("a head's size", size, 1, INT32_MAX);
  for (const int64_t base : hash.multipliers) check.range("a multiplier", base, 1, INT32_MAX);
}

void validate(const MixerDescription& mixer, engram_status status) {
  const Checker check{status};
  const LayerShape& shape = mixer.shape;
  validate(shape, status);
  check.epsilon(mixer.epsilon);
  check.epsilon(mixer.conv_epsilon);
  int64_t outputs = 0;
  for (const StoredMatrix& part : mixer.projection) {
    check.count("columns of the projection", part.format.width, shape.embed_width());
    outputs += part.rows;
  }
  check.count("rows of the key and value projections", outputs, shape.projected_width());
  if (!mixer.bias.empty()) check.count("projection biases", mixer.bias.size(), outputs);
  check.count("key norm weights", mixer.key_norm.size(), shape.channels());
  check.count("query norm weights", mixer.query_norm.size(), shape.channels());
  check.count("convolution norm weights", mixer.conv_norm.size(),
              shape.conv_kernel > 0 ? shape.channels() : 0);
  check.count("convolution weights", mixer.conv.size(), shape.channels() * shape.conv_kernel);
  const auto optional = [&](const char* name, const std::vector<float>& values, int64_t count) {
    if (values.empty()) return;
    if (shape.conv_kernel > 0) fail(status, "{}: a layer with a convolution cannot have it", name);
    check.count(name, values.size(), count);
  };
  optional("row_norm", mixer.row_norm, shape.embed_width());
  optional("value_norm", mixer.value_norm, shape.width);
  optional("stream_offsets", mixer.stream_offsets, shape.channels());
}

void validate(const LayerDescription& description, engram_status status) {
  const Checker check{status};
  const LayerShape& shape = description.mixer.shape;
  const HashDescription& hash = description.hash;
  validate(shape, status);
  check.count("hash multipliers", hash.multipliers.size(), shape.order);
  check.count("head sizes", hash.sizes.size(), shape.heads());
  check.count("head offsets", hash.offsets.size(), shape.heads());
  check.heads(hash, description.table.rows);
  validate(hash, status);
  check.count("elements in a table row", description.table.format.width, shape.row_width);
  validate(description.mixer, status);
}

}  // namespace engram
