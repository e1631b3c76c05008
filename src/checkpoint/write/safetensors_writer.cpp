#include "checkpoint/write/safetensors_writer.hpp"

#include "checkpoint/containers/safetensors.hpp"
#include "formats/registry.hpp"

namespace engram {

void SafetensorsWriter::declare(const std::string& name, DType dtype, const Shape& shape) {
  tensors_.emplace(name, Declared{dtype, shape, engram::bytes_of(dtype, shape.elements())});
}

PlaneNames SafetensorsWriter::declare(const std::string& stem,
                                      std::span<const char* const, kPlanes> suffixes,
                                      const RowFormat& format, int64_t rows,
                                      int64_t rows_per_scale) {
  const FormatEntry& entry = entry_of(format.encoding);
  PlaneNames names;
  for (int p = 0; p < kPlanes && plane_bytes(format, p) > 0; ++p) {
    const DType dtype = p == kCodes ? entry.code_type : format.scale_type;
    names[p] = entry.has_own_names() ? stem + '.' + entry.tensor_names[p] : stem + suffixes[p];
    declare(names[p], dtype,
            {p == kCodes ? rows : ceil_div(rows, rows_per_scale),
             plane_bytes(format, p) / engram::bytes_of(dtype)});
  }
  return names;
}

void SafetensorsWriter::add(const std::string& name, DType dtype, const Shape& shape,
                            const void* data) {
  declare(name, dtype, shape);
  tensors_.at(name).contents.assign(static_cast<const char*>(data), bytes_of(name));
}

void SafetensorsWriter::add_constants(const std::string& stem, const StoredMatrix& matrix) {
  const auto names = entry_of(matrix.format.encoding).constant_names;
  for (size_t i = 0; i < names.size(); ++i) {
    const Tensor& tensor = matrix.constants->tensors[i];
    add(stem + '.' + names[i], tensor.dtype, tensor.shape, tensor.data.as<void>());
  }
}

void SafetensorsWriter::lay_out(const JsonObject& metadata) {
  JsonObject header;
  header.set("__metadata__", metadata);
  int64_t end = 0;
  // The format allows no gaps, so wider types go first, to keep every tensor aligned.
  for (const int64_t size : {8, 4, 2, 1}) {
    for (auto& [name, tensor] : tensors_) {
      if (engram::bytes_of(tensor.dtype) != size) continue;
      tensor.offset = end;
      end += tensor.bytes;
      header.set(name, JsonObject()
                           .set("dtype", safetensors_name_of(tensor.dtype))
                           .set("shape", std::vector(tensor.shape.begin(), tensor.shape.end()))
                           .set("data_offsets", std::vector{tensor.offset, end}));
    }
  }
  header_ = header.dump();
  data_at_ = round_up(8 + std::ssize(header_), 64);
  header_.resize(data_at_ - 8, ' ');
  file_bytes_ = data_at_ + end;
}

void SafetensorsWriter::write_front() const {
  file_.expect_room(file_bytes_);
  file_.write(8, header_.data(), std::ssize(header_));
  for (const auto& [name, tensor] : tensors_) {
    write(name, 0, tensor.contents.data(), std::ssize(tensor.contents));
  }
}

void SafetensorsWriter::seal() const {
  const int64_t length = std::ssize(header_);
  file_.write(0, &length, 8);
}

void SafetensorsWriter::write(const std::string& name, int64_t offset, const void* data,
                              int64_t bytes) const {
  file_.write(data_at_ + tensors_.at(name).offset + offset, data, bytes);
}

}  // namespace engram
