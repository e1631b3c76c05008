// A layer from arrays in memory, for engines with loaders of their own.
#pragma once

#include <optional>

#include "description/layer.hpp"

namespace engram {

/// See engram_matrix.
struct MatrixArrays {
  std::string name;
  Tensor codes;
  Tensor scales;
  Tensor biases;
  std::string gguf_type;
  std::optional<float> scale;
};

/// See engram_layer_arrays.
struct LayerArrays {
  Tensor multipliers;
  Tensor head_sizes;
  Tensor head_offsets;
  Tensor token_map;
  int64_t vocab_size = 0;
  int64_t pad_id = 0;
  int64_t eos_id = kNoToken;
  bool mask_cuts_own_history = false;
  int32_t row_width = 0;
  MatrixArrays table;
  std::vector<MatrixArrays> projection;
  Tensor bias;
  Tensor key_norm;
  Tensor query_norm;
  Tensor conv_norm;
  Tensor conv;
  int32_t dilation = 0;
  float epsilon = 0;
  float conv_epsilon = 0;
  Tensor row_norm;
  Tensor value_norm;
  Tensor stream_offsets;
  Tensor skipped_ids;
};

/// The result is valid. Its table, and a contiguous projection, are still the caller's memory.
LayerDescription describe_arrays(const LayerArrays& arrays);

}  // namespace engram
