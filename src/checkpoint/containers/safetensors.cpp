#include "checkpoint/containers/safetensors.hpp"

#include "base/error.hpp"
#include "checkpoint/containers/folder.hpp"
#include "checkpoint/limits.hpp"

namespace engram {
namespace {

constexpr std::pair<const char*, DType> kTypes[] = {
    {"F64", DType::kF64},      {"F32", DType::kF32},      {"F16", DType::kF16},
    {"BF16", DType::kBf16},    {"F8_E4M3", DType::kE4M3}, {"F8_E5M2", DType::kE5M2},
    {"F8_E8M0", DType::kE8M0}, {"F4", DType::kE2M1},      {"I64", DType::kI64},
    {"U64", DType::kU64},      {"I32", DType::kI32},      {"U32", DType::kU32},
    {"I16", DType::kI16},      {"I8", DType::kI8},        {"U8", DType::kU8}};

constexpr int64_t kLengthBytes = 8;

struct Header {
  std::shared_ptr<const File> file;
  Json tensors;
  int64_t data_at = 0;
};

Header read_header(const std::shared_ptr<const File>& file) {
  const std::string start = file->read_text(0, std::min(file->size(), kLengthBytes + 1));
  if (file->size() <= kLengthBytes || start.back() != '{') {
    bad_checkpoint("{}: this is not a safetensors file, or it is cut short", file->path());
  }
  const auto length = load<uint64_t>(start.data());
  if (length > static_cast<uint64_t>(file->size() - kLengthBytes)) {
    bad_checkpoint(
        "{}: the header has {} bytes, but the file ends at {}: it is cut short or damaged",
        file->path(), length, file->size());
  }
  const auto bytes = static_cast<int64_t>(length);
  return {file, Json::parse(*file, kLengthBytes, bytes), kLengthBytes + bytes};
}

StoredTensor tensor_of(const Header& header, const std::string& name) {
  const Json entry = header.tensors[name];
  if (!entry) bad_checkpoint("{} is missing, though the index names this file", entry.where());
  StoredTensor tensor{.name = name, .type = entry["dtype"].text().substr(0, 40)};
  if (!tensor) bad_checkpoint("{} has no type", entry.where());
  tensor.dtype = safetensors_type_named(tensor.type);
  tensor.shape = checked_shape(entry["shape"].integers(0, INT64_MAX), entry.where());
  const auto range = entry["data_offsets"].integers(0, INT64_MAX - header.data_at);
  if (range.size() != 2) {
    bad_checkpoint("{} has {} data offsets, but must have 2", entry.where(), range.size());
  }
  const int64_t bytes = range[1] - range[0];
  place_in_file(tensor, header.file, header.data_at + range[0], bytes);
  expect_bytes(tensor, bytes);
  return tensor;
}

}  // namespace

void read_safetensors(const std::shared_ptr<const File>& file, Container& container) {
  const Header header = read_header(file);
  container.weight_files.insert(file->path());
  const auto source =
      Container::source([header](const auto& name) { return tensor_of(header, name); });
  header.tensors.for_each([&](const std::string& name, const Json& entry) {
    if (name != "__metadata__") {
      container.add(name, source);
    } else if (!container.metadata) {
      container.metadata = entry;
    }
  });
}

void read_safetensors_index(const File& index, Container& container) {
  std::map<std::string, Container::SharedSource> sources;
  Json::parse(index)["weight_map"].for_each([&](const std::string& name, const Json& file) {
    Container::SharedSource& source = sources[file.text()];
    if (!source) {
      expect_inside_folder(file.text(), index.path());
      container.weight_files.insert(container.folder + file.text());
      const auto open = [header = Header{}, folder = container.folder,
                         part = file.text()](const std::string& wanted) mutable {
        if (!header.file) header = read_header(open_for_tensor(folder, part, wanted));
        return tensor_of(header, wanted);
      };
      source = Container::source(open, file.text());
    }
    container.add(name, source);
  });
}

const char* safetensors_name_of(DType dtype) {
  for (const auto& [type, known] : kTypes) {
    if (known == dtype) return type;
  }
  fail(ENGRAM_ERROR_INTERNAL, "safetensors has no type for {}", name_of(dtype));
}

DType safetensors_type_named(std::string_view name) {
  for (const auto& [type, dtype] : kTypes) {
    if (name == type) return dtype;
  }
  return DType::kNone;
}

}  // namespace engram
