#include "checkpoint/stored_tensor.hpp"

#include "base/error.hpp"
#include "checkpoint/limits.hpp"
#include "formats/read_plane.hpp"

namespace engram {
namespace {

std::vector<int64_t> long_axes(const Shape& shape) {
  std::vector<int64_t> sizes(shape.begin(), shape.end());
  std::erase(sizes, 1);
  return sizes;
}

void expect_count(const StoredTensor& tensor, int64_t count) {
  if (tensor.shape.elements() == count) return;
  bad_checkpoint("{} has the shape {}, but this layer needs {} elements", tensor.where(),
                 tensor.shape.text(), count);
}

}  // namespace

std::string StoredTensor::where() const {
  return extent.file ? fmt::format("{}: {:.200}", extent.file->path(), name) : name;
}

std::shared_ptr<const uint8_t[]> StoredTensor::read() const {
  const Extent bytes =
      in_memory(extent, blocks != nullptr ? shape.elements() / blocks->block * blocks->block_bytes
                                          : bytes_of(dtype, shape.elements()));
  return {bytes.owner, bytes.data.as<const uint8_t>()};
}

Shape checked_shape(std::span<const int64_t> sizes, const std::string& where) {
  if (std::ssize(sizes) > limits::kRank) {
    bad_checkpoint("{} has {} axes, more than the limit of {}", where, sizes.size(), limits::kRank);
  }
  int64_t elements = 1;
  for (const int64_t size : sizes) {
    if (size < 0 || size > limits::kElements / elements) {
      bad_checkpoint("{} has the shape {}, but may have from 0 to {} elements", where,
                     Shape(sizes).text(), limits::kElements);
    }
    elements *= std::max<int64_t>(size, 1);
  }
  return Shape(sizes);
}

void place_in_file(StoredTensor& tensor, const std::shared_ptr<const File>& file, int64_t offset,
                   int64_t bytes) {
  tensor.extent = {{nullptr, offset}, file, nullptr};
  if (offset < 0 || bytes < 0 || offset > file->size() || bytes > file->size() - offset) {
    bad_checkpoint(
        "{} has {} bytes from byte {}, but the file ends at {}: it is cut short or damaged",
        tensor.where(), bytes, offset, file->size());
  }
}

void expect_shape(const StoredTensor& tensor, const Shape& shape) {
  if (long_axes(tensor.shape) == long_axes(shape)) return;
  bad_checkpoint("{} has the shape {}, but this layer needs {}", tensor.where(),
                 tensor.shape.text(), shape.text());
}

bool is_float(DType dtype) {
  return dtype == DType::kF32 || dtype == DType::kF16 || dtype == DType::kBf16;
}

void expect_float(const StoredTensor& tensor) {
  if (is_float(tensor.dtype)) return;
  bad_checkpoint("{} has the type {}, but must be float32, bfloat16 or float16", tensor.where(),
                 tensor.type);
}

void expect_bytes(const StoredTensor& tensor, int64_t bytes) {
  const int64_t needed = bytes_of(tensor.dtype, tensor.shape.elements());
  if (tensor.dtype == DType::kNone || bytes == needed) return;
  bad_checkpoint("{} has {} bytes, but {} of the shape {} needs {}", tensor.where(), bytes,
                 tensor.type, tensor.shape.text(), needed);
}

StoredTensor allocate_tensor(const std::string& name, DType dtype, const Shape& shape) {
  const Buffer buffer = allocate_host(bytes_of(dtype, shape.elements()));
  return {name, name_of(dtype), dtype, nullptr, shape, {address_of(buffer), nullptr, buffer}};
}

std::vector<float> read_floats(const StoredTensor& tensor, int64_t count) {
  if (tensor.dtype != DType::kF64) expect_float(tensor);
  expect_count(tensor, count);
  const auto bytes = tensor.read();
  std::vector<float> values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = tensor.dtype == DType::kF64 ? static_cast<float>(load<double>(bytes.get() + 8 * i))
                                            : load_float(tensor.dtype, bytes.get(), i);
  }
  return values;
}

std::vector<int64_t> read_integers(const StoredTensor& tensor, int64_t count) {
  const bool narrow = tensor.dtype == DType::kI32;
  if (!narrow && tensor.dtype != DType::kI64 && tensor.dtype != DType::kU64) {
    bad_checkpoint("{} has the type {}, but must be int64 or int32", tensor.where(), tensor.type);
  }
  expect_count(tensor, count);
  const auto bytes = tensor.read();
  std::vector<int64_t> values(count);
  for (int64_t i = 0; i < count; ++i) {
    values[i] = narrow ? load<int32_t>(bytes.get() + 4 * i) : load<int64_t>(bytes.get() + 8 * i);
  }
  return values;
}

std::vector<int32_t> read_token_map(const StoredTensor& tensor, int64_t count) {
  std::vector<int32_t> map;
  for (const int64_t id : read_integers(tensor, count)) {
    if (id < 0 || id > INT32_MAX) {
      bad_checkpoint("{} has the id {}, but ids must be from 0 to {}", tensor.where(), id,
                     INT32_MAX);
    }
    map.push_back(static_cast<int32_t>(id));
  }
  return map;
}

std::vector<float> read_conv(const StoredTensor& tensor, const LayerShape& shape) {
  expect_shape(tensor, {shape.channels(), 1, shape.conv_kernel});
  return read_floats(tensor, shape.channels() * shape.conv_kernel);
}

}  // namespace engram
