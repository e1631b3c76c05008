// From tensors to a matrix in its storage format. The tensors' own types and shapes tell the
// format; a repository's name and its config often do not.
#pragma once

#include <functional>
#include <optional>

#include "checkpoint/containers/container.hpp"

namespace engram {

struct MatrixParts {
  StoredTensor codes;
  StoredTensor scales;  // optional
  StoredTensor biases;  // optional
  float scale = 1;      // of the whole tensor

  // Not empty if nothing gave `scale`: the message for a format that cannot do without it.
  std::string missing_factor;

  // Sizes of a block of scales, tried first where the shapes alone leave a choice.
  int64_t block_rows = 0;
  int64_t block_columns = 0;

  bool shapes_only = false;  // see Container

  // Set if the tensors have the names that this encoding alone has.
  std::optional<Encoding> named;

  // Gives a small tensor beside the matrix, by the last word of its name; empty if there are none.
  std::function<StoredTensor(const std::string&)> constant;
};

/// The parts under `prefix`, if they have names that one format alone has.
std::optional<MatrixParts> find_named_parts(const Container& container, const std::string& prefix);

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
/// `stem`.K, of any sizes. Throws for a tensor under `stem` that it does not apply. Without a stem
/// the names begin with `weight`, and so on.
StoredMatrix read_table_matrix(const Container& container, const std::string& stem, int64_t rows,
                               int32_t width);

/// The matrices `stems`, with just `rows` rows each, one after the other as a table.
StoredMatrix read_joined_table(const Container& container, const std::vector<std::string>& stems,
                               const std::vector<int64_t>& rows, int32_t width);

/// Whether there are codes for read_table_matrix().
bool has_table_matrix(const Container& container, const std::string& stem);

/// The names for read_named_matrix(), if all of the container's tensors belong to one matrix, or to
/// the tables of several layers. Else none.
Names only_matrices(const Container& container);

/// Any matrix as a table, by its tensor's name with or without .weight.
StoredMatrix read_named_matrix(const Container& container, const std::string& name);

/// The elements in a row of the matrix whose tensors begin with `prefix`. Throws unless its tensors
/// or the config tell.
int32_t stored_width(const Container& container, const std::string& prefix,
                     const MatrixParts& parts);

/// Throws with the names that are nearest to one that the container lacks.
[[noreturn]] void refuse_tensor_name(const Container& container, const std::string& name);

/// Absent for a quantized format.
std::optional<DType> plain_type_of(const RowFormat& format);

/// The type of a matrix that is not quantized, or else `fallback`.
DType dtype_of(const StoredMatrix& matrix, DType fallback);

}  // namespace engram
