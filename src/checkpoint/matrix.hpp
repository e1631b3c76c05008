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

  bool shapes_only = false;  // see Container
};

/// One shard with rows of `width` elements. GGUF types that no kernel reads are decoded to float32.
StoredMatrix matrix_of(const MatrixParts& parts, int32_t width);

/// The same for a table, which is never decoded, and whose rows have scales of their own.
StoredMatrix table_matrix_of(const MatrixParts& parts, int32_t width);

/// Makes (rows, bytes) of uint8 into (rows, width) of a GGUF type. A width of 0 takes all bytes.
void view_as_blocks(StoredTensor& codes, const std::string& gguf_type, int64_t width);

/// The matrix `stem`.weight, with scales under any of the names that quantizers give them.
StoredMatrix read_matrix(const Container& container, const std::string& stem, int64_t rows,
                         int64_t width);

/// A table of at least `rows` rows: `stem`.weight, or its shards `stem`.shard_K, `stem`.shards.K or
/// `stem`.K, of any sizes.
StoredMatrix read_table(const Container& container, const std::string& stem, int64_t rows,
                        int32_t width);

/// Absent for a quantized format.
std::optional<DType> plain_type_of(const RowFormat& format);

/// The type of a matrix that is not quantized, or else `fallback`.
DType dtype_of(const StoredMatrix& matrix, DType fallback);

}  // namespace engram
