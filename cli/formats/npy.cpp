#include "formats/npy.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "formats/refuse.hpp"

namespace engram::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr size_t kMaxRank = 16;

struct Type {
  std::string_view code;
  engram_dtype dtype;
};

// NumPy has no code for bfloat16, and saves that of ml_dtypes as two opaque bytes.
constexpr auto kTypes = std::to_array<Type>({
    {"f2", ENGRAM_FLOAT16},
    {"f4", ENGRAM_FLOAT32},
    {"f8", ENGRAM_FLOAT64},
    {"V2", ENGRAM_BFLOAT16},
    {"i1", ENGRAM_INT8},
    {"i2", ENGRAM_INT16},
    {"i4", ENGRAM_INT32},
    {"i8", ENGRAM_INT64},
    {"u1", ENGRAM_UINT8},
    {"u2", ENGRAM_UINT16},
    {"u4", ENGRAM_UINT32},
    {"u8", ENGRAM_UINT64},
});

/// The Python dictionary that describes the array. It ends where the data starts.
std::string_view header_of(std::string_view contents) {
  const size_t length_at = kMagic.size() + 2;
  if (contents.size() < length_at + 4) refuse("the file is cut short within its header");
  const int version = static_cast<uint8_t>(contents[kMagic.size()]);
  if (version < 1 || version > 3) refuse("the .npy version is {}; 1 to 3 are known", version);
  const size_t length_bytes = version == 1 ? 2 : 4;
  uint32_t length = 0;
  memcpy(&length, &contents[length_at], length_bytes);
  const auto header = contents.substr(length_at + length_bytes, length);
  if (header.size() < length) refuse("the file is cut short within its header");
  return header;
}

void skip(std::string_view& text, std::string_view characters) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(characters)));
}

/// The header from this key's value on.
std::string_view value_of(std::string_view header, std::string_view key) {
  const size_t at = header.find(key);
  if (at == std::string_view::npos) refuse("the .npy header has no '{}'", key);
  header.remove_prefix(at + key.size());
  skip(header, "'\": ");
  return header;
}

Shape parse_shape(std::string_view text) {
  Shape shape;
  for (skip(text, "( "); !text.starts_with(')'); skip(text, ", ")) {
    int64_t size = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), size);
    if (error != std::errc{} || size < 0) refuse("the shape in the .npy header is damaged");
    if (shape.size() == kMaxRank) refuse("the array has more than {} axes", kMaxRank);
    shape.push_back(size);
    text.remove_prefix(end - text.data());
  }
  return shape;
}

engram_dtype parse_type(std::string_view code) {
  for (const Type& type : kTypes) {
    if (code.size() == 3 && code.substr(1) == type.code) return type.dtype;
  }
  refuse("the array's type is '{:.16}', but integers or floating-point numbers are needed", code);
}

void swap_bytes(Array& array) {
  const int64_t step = element_bytes(array.dtype);
  for (auto at = array.bytes.begin(); at != array.bytes.end(); at += step) {
    std::reverse(at, at + step);
  }
}

Array from_column_major(const Array& array) {
  Array result = Array::zeros(array.dtype, array.shape);
  const int64_t step = element_bytes(array.dtype);
  for (int64_t from = 0, count = array.size(); from < count; ++from) {
    int64_t to = 0;
    int64_t rest = from;
    for (const int64_t size : array.shape) {
      to = to * size + rest % size;
      rest /= size;
    }
    memcpy(&result.bytes[to * step], &array.bytes[from * step], step);
  }
  return result;
}

}  // namespace

bool is_npy(std::string_view contents) { return contents.starts_with(kMagic); }

engram_dtype npy_dtype(std::string_view contents) {
  if (!is_npy(contents)) refuse("this is not a .npy file; numpy.save writes one");
  const auto type = value_of(header_of(contents), "descr");
  return parse_type(type.substr(0, type.find_first_of("'\"")));
}

Array parse_npy(std::string contents) {
  const engram_dtype dtype = npy_dtype(contents);
  const auto header = header_of(contents);
  const bool big_endian = value_of(header, "descr").starts_with('>');
  const bool column_major = value_of(header, "fortran_order").starts_with("True");
  Array array{dtype, parse_shape(value_of(header, "shape"))};

  contents.erase(0, header.data() + header.size() - contents.data());
  const int64_t expected = byte_count(array.dtype, array.shape);
  if (std::ssize(contents) != expected) {
    refuse("the file holds {} bytes of data, but its shape {} needs {}", contents.size(),
           shape_text(array.shape), expected);
  }
  array.bytes = std::move(contents);
  if (big_endian) swap_bytes(array);
  if (column_major) return from_column_major(array);
  return array;
}

std::string npy_header(const Array& array) {
  const auto* type = std::ranges::find(kTypes, array.dtype, &Type::dtype);
  std::string text = fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': {}}}",
                                 type->code, shape_text(array.shape));
  // The data starts on a multiple of 64 bytes.
  const size_t before = kMagic.size() + 4;
  text.append(63 - (before + text.size()) % 64, ' ').push_back('\n');
  const std::string version_and_length{1, 0, static_cast<char>(text.size()),
                                       static_cast<char>(text.size() >> 8)};
  return std::string(kMagic) + version_and_length + text;
}

}  // namespace engram::cli
