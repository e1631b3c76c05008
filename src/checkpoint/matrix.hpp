// From tensors to a matrix in its storage format. The tensors' own types and shapes tell the
// format; a repository's name and its config often do not.
#pragma once

#include "checkpoint/containers/container.hpp"

namespace engram {

struct MatrixParts {
  StoredTensor codes;
  StoredTensor scales;  // optional
  StoredTensor biases;  // optional
  float scale = 1;      // of the whole tensor

  // Sizes of a block of scales, tried first where the shapes alone leave a choice.
  int64_t block_rows = 0;
  int64_t block_columns = 0;
};

/// One shard with rows of `width` elements.
StoredMatrix matrix_of(const MatrixParts& parts, int32_t width);

/// The matrix `stem`.weight, with scales under any of the names that quantizers give them.
StoredMatrix read_matrix(const Container& container, const std::string& stem, int64_t rows,
                         int32_t width);

/// A table of at least `rows` rows: `stem`.weight, or its shards `stem`.shard_K, `stem`.shards.K or
/// `stem`.K, of any sizes.
StoredMatrix read_table(const Container& container, const std::string& stem, int64_t rows,
                        int32_t width);

/// The type of a matrix that is not quantized, or else `fallback`.
DType dtype_of(const StoredMatrix& matrix, DType fallback);

}  // namespace engram
