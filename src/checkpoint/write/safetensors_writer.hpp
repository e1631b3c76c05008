#pragma once

#include <map>

#include "base/output_file.hpp"
#include "checkpoint/json.hpp"
#include "formats/rows.hpp"

namespace engram {

/// The names of a matrix's planes; empty for one that its format does not use.
using PlaneNames = std::array<std::string, kPlanes>;

/// Tensors are declared, then begin() lays them out, then the large ones are written in any order.
class SafetensorsWriter {
 public:
  explicit SafetensorsWriter(const OutputFile& file) : file_(file) {}

  void declare(const std::string& name, DType dtype, const Shape& shape);

  /// Declares the planes that the format uses, as `stem` plus their suffix or their own name.
  PlaneNames declare(const std::string& stem, std::span<const char* const, kPlanes> suffixes,
                     const RowFormat& format, int64_t rows, int64_t rows_per_scale = 1);

  /// Declares a small tensor, which begin() writes from a copy of `data`.
  void add(const std::string& name, DType dtype, const Shape& shape, const void* data);

  /// Adds the small tensors that the matrix's format decodes with, if it has any.
  void add_constants(const std::string& stem, const StoredMatrix& matrix);

  /// The values of `metadata` are strings.
  void begin(const JsonObject& metadata) {
    lay_out(metadata);
    write_front();
    seal();
  }

  /// The steps of begin(). The first writes nothing, and no reader opens the file before the last.
  void lay_out(const JsonObject& metadata);
  void write_front() const;
  void seal() const;

  const std::string& header() const { return header_; }
  int64_t file_bytes() const { return file_bytes_; }

  int64_t bytes_of(const std::string& name) const { return tensors_.at(name).bytes; }
  void write(const std::string& name, int64_t offset, const void* data, int64_t bytes) const;

 private:
  struct Declared {
    DType dtype;
    Shape shape;
    int64_t bytes;
    int64_t offset = 0;
    std::string contents;
  };

  const OutputFile& file_;
  std::map<std::string, Declared> tensors_;
  std::string header_;
  int64_t data_at_ = 0;
  int64_t file_bytes_ = 0;
};

}  // namespace engram
