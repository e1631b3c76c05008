// A named array of a checkpoint, whatever container it came from.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "checkpoint/gguf_types.hpp"
#include "description/layer.hpp"

namespace engram {

/// Contiguous, at any alignment. If its type is known, all its bytes are there. The default one is
/// absent.
struct StoredTensor {
  std::string name;
  std::string type;            // as the container spells it
  DType dtype = DType::kNone;  // none for blocks, and for a type that we do not know
  const GgufType* blocks = nullptr;
  Shape shape;  // outermost axis first
  Extent extent;

  explicit operator bool() const { return !type.empty(); }

  /// All of its bytes in host memory, which lasts as long as the result. Reads them if they are in
  /// a file, so check the shape first.
  std::shared_ptr<const uint8_t[]> read() const;

  /// The file and the name, to begin a message with.
  std::string where() const;
};

/// Throws for a shape past the limits. Sizes computed from the result cannot overflow.
Shape checked_shape(std::span<const int64_t> sizes, const std::string& where);

/// Places a tensor in a file, or throws if it would leave the file.
void place_in_file(StoredTensor& tensor, const std::shared_ptr<const File>& file, int64_t offset,
                   int64_t bytes);

/// Throws unless the shape is this one. Axes of size 1 do not count.
void expect_shape(const StoredTensor& tensor, const Shape& shape);

/// Throws unless a tensor of a known type has just this many bytes.
void expect_bytes(const StoredTensor& tensor, int64_t bytes);

/// float32, bfloat16 or float16.
bool is_float(DType dtype);
void expect_float(const StoredTensor& tensor);

/// Uninitialised host memory that the tensor owns.
StoredTensor allocate_tensor(const std::string& name, DType dtype, const Shape& shape);

/// For small tensors on the host, of `count` elements in any shape.
std::vector<float> read_floats(const StoredTensor& tensor, int64_t count);
std::vector<int64_t> read_integers(const StoredTensor& tensor, int64_t count);
std::vector<int32_t> read_token_map(const StoredTensor& tensor, int64_t count);

/// From (channels, kernel), (channels, 1, kernel) or MLX's (channels, kernel, 1).
std::vector<float> read_conv(const StoredTensor& tensor, const LayerShape& shape);

}  // namespace engram
