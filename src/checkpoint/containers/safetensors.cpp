#include "checkpoint/containers/safetensors.hpp"

#include "base/error.hpp"
#include "base/paths.hpp"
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

/// Marks an index that is a view of some tensors in another checkpoint's files.
constexpr const char* kListedOnlyKey = "flash_engram_listed_only";

struct Header {
  std::shared_ptr<const File> file;
  Json tensors;
  int64_t data_at = 0;
};

int64_t header_bytes(const File& file) {
  const std::string start = file.read_text(0, std::min(file.size(), kLengthBytes + 1));
  if (file.size() <= kLengthBytes || start.back() != '{') {
    bad_checkpoint("{}: this is not a safetensors file, or it is cut short", file.path());
  }
  const auto length = load<uint64_t>(start.data());
  if (length > static_cast<uint64_t>(file.size() - kLengthBytes)) {
    bad_checkpoint(
        "{}: the header has {} bytes, but the file ends at {}: it is cut short or damaged",
        file.path(), length, file.size());
  }
  return static_cast<int64_t>(length);
}

Header read_header(const std::shared_ptr<const File>& file) {
  const int64_t bytes = header_bytes(*file);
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

/// The names in a part, unless it has just `listed` of them. Counting is far quicker than parsing.
/// Whoever needs a part that cannot be read names the cause.
Names names_unless_just(const std::string& path, int64_t listed) {
  Names names;
  try {
    const auto file = std::make_shared<const File>(path);
    const std::string text =
        file->read_text(kLengthBytes, std::min(header_bytes(*file), limits::kHeaderBytes));
    constexpr std::string_view kInEachEntry = "\"data_offsets\"";
    int64_t count = 0;
    for (size_t at = 0; (at = text.find(kInEachEntry, at)) != text.npos; ++at) ++count;
    if (count == listed) return {};
    read_header(file).tensors.for_each([&](const std::string& name, const Json&) {
      if (name != "__metadata__") names.push_back(name);
    });
  } catch (const Error&) {
    return {};
  }
  return names;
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

IndexedParts read_safetensors_index(const File& index, Container& container) {
  IndexedParts parts;
  const Json whole = Json::parse(index);
  whole["weight_map"].for_each([&](const std::string& name, const Json& file) {
    IndexedPart& part = parts[file.text()];
    if (!part.source) {
      expect_inside_folder(file.text(), index.path());
      container.weight_files.insert(container.folder + file.text());
      const auto open = [header = Header{}, folder = container.folder,
                         path = file.text()](const std::string& wanted) mutable {
        if (!header.file) header = read_header(open_for_tensor(folder, path, wanted));
        return tensor_of(header, wanted);
      };
      part.source = Container::source(open, file.text());
    }
    container.add(name, part.source);
    ++part.listed;
  });
  return whole[kListedOnlyKey] ? IndexedParts{} : parts;
}

void add_unlisted_tensors(const IndexedParts& parts, Container& container) {
  std::map<std::string, Container::SharedSource> found;
  std::set<std::pair<dev_t, ino_t>> seen;  // an index may spell one file in many ways
  for (const auto& [file, part] : parts) {
    const std::optional<FileId> id = file_id(container.folder + file);
    if (!id || !seen.emplace(id->device, id->inode).second) continue;
    for (const std::string& name : names_unless_just(container.folder + file, part.listed)) {
      if (container.has(name)) continue;
      const auto [at, is_first] = found.emplace(name, part.source);
      if (is_first) continue;
      const std::string both = fmt::format("{}{} and {}", container.folder, at->second->file, file);
      const auto refuse = [both](const std::string& wanted) -> StoredTensor {
        bad_checkpoint("{} both have the tensor {:.200}, and the index does not say which counts",
                       both, wanted);
      };
      at->second = Container::source(refuse, file);
    }
  }
  for (const auto& [name, source] : found) container.add(name, source);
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
