#include "checkpoint/containers/gguf.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "checkpoint/containers/file_window.hpp"
#include "checkpoint/limits.hpp"

namespace engram {
namespace {

enum ValueType : uint32_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kString,
  kArray,
  kU64,
  kI64,
  kF64
};

constexpr std::pair<uint32_t, DType> kPlainTypes[] = {
    {0, DType::kF32},  {1, DType::kF16},  {24, DType::kI8},  {26, DType::kI32},
    {27, DType::kI64}, {28, DType::kF64}, {30, DType::kBf16}};

/// Plain e4m3 in ggml, and blocks of MXFP8 in unsloth's files.
constexpr uint32_t kTwoMeanings = 43;

/// Reads the header from its start. Every read moves on, so the header's limit also bounds time.
class Cursor {
 public:
  explicit Cursor(const File& file) : window_(file) {}

  const std::string& path() const { return window_.file().path(); }
  int64_t position() const { return position_; }

  /// Moves on without reading, and gives the position before.
  int64_t skip(uint64_t bytes) {
    const int64_t size = window_.file().size();
    if (bytes > static_cast<uint64_t>(size - position_)) {
      bad_checkpoint(
          "{}: the header needs {} bytes from byte {}, but the file ends at {}: it is cut "
          "short or damaged",
          path(), bytes, position_, size);
    }
    position_ += static_cast<int64_t>(bytes);
    if (position_ > limits::kHeaderBytes) {
      bad_checkpoint("{}: the header is longer than the limit of {} bytes", path(),
                     limits::kHeaderBytes);
    }
    return position_ - static_cast<int64_t>(bytes);
  }

  /// Valid until the next read.
  std::string_view take(uint64_t bytes) {
    return window_.view(skip(bytes), static_cast<int64_t>(bytes));
  }

  template <class T>
  T read() {
    return load<T>(take(sizeof(T)).data());
  }

  std::string name() { return std::string(take(read<uint64_t>())); }

  /// The start of a string, which may be a whole tokenizer.json.
  std::string value_text() {
    const auto length = read<uint64_t>();
    const int64_t start = skip(length);
    return std::string(window_.view(start, std::min(position_ - start, limits::kTextBytes)));
  }

  int64_t count(const char* what, int64_t limit) {
    const auto value = read<uint64_t>();
    if (value > static_cast<uint64_t>(limit)) {
      bad_checkpoint("{}: {} {} are more than the limit of {}", path(), value, what, limit);
    }
    return static_cast<int64_t>(value);
  }

 private:
  FileWindow window_;
  int64_t position_ = 0;
};

bool is_integer(uint32_t type) {
  return type <= kI32 || type == kBool || type == kU64 || type == kI64;
}

int64_t read_integer(Cursor& in, uint32_t type) {
  switch (type) {
    case kBool:
    case kU8: return in.read<uint8_t>();
    case kI8: return in.read<int8_t>();
    case kU16: return in.read<uint16_t>();
    case kI16: return in.read<int16_t>();
    case kU32: return in.read<uint32_t>();
    case kI32: return in.read<int32_t>();
    case kU64:
    case kI64: return in.read<int64_t>();
    default:
      bad_checkpoint("{}: the value type {} before byte {} is unknown", in.path(), type,
                     in.position());
  }
}

// NOLINTNEXTLINE(misc-no-recursion): bounded by the limit on nesting
void skip_values(Cursor& in, uint32_t type, int64_t count, int depth) {
  if (depth > limits::kNesting) {
    bad_checkpoint("{}: lists are nested deeper than the limit of {}", in.path(), limits::kNesting);
  }
  for (int64_t i = 0; i < count; ++i) {
    if (type == kArray) {
      const auto inner = in.read<uint32_t>();
      skip_values(in, inner, in.count("list items", limits::kValues), depth + 1);
    } else if (type == kString) {
      in.skip(in.read<uint64_t>());
    } else if (type == kF32 || type == kF64) {
      in.skip(type == kF32 ? 4 : 8);
    } else {
      read_integer(in, type);
    }
  }
}

void read_list(Cursor& in, const std::string& key, JsonObject& keys, int64_t& room) {
  const auto type = in.read<uint32_t>();
  const int64_t count = in.count("list items", limits::kValues);
  const int64_t longest = key.ends_with(".token_map") ? room : std::min(room, limits::kKeys);
  if (!is_integer(type) || count > longest) {
    skip_values(in, type, count, 1);
    keys.set(key + ".length", count);
    return;
  }
  room -= count;
  std::vector<int64_t> values(count);
  for (int64_t& value : values) value = read_integer(in, type);
  keys.set(key, values);
}

Json read_keys(Cursor& in, int64_t count) {
  JsonObject keys;
  int64_t room = limits::kValues;
  for (int64_t i = 0; i < count; ++i) {
    const std::string key = in.name();
    switch (const auto type = in.read<uint32_t>()) {
      case kF32: keys.set(key, double{in.read<float>()}); break;
      case kF64: keys.set(key, in.read<double>()); break;
      case kString: keys.set(key, in.value_text()); break;
      case kArray: read_list(in, key, keys, room); break;
      default: keys.set(key, read_integer(in, type));
    }
  }
  return std::move(keys).finish(in.path());
}

struct TensorInfo {
  std::string name;
  std::vector<int64_t> sizes;  // outermost first
  uint32_t type = 0;
  int64_t offset = 0;
  int64_t next = INT64_MAX;  // the offset of the tensor after it in the file
};

/// Where a file's tensors lie.
struct DataSection {
  std::shared_ptr<const File> file;
  int64_t start = 0;
  int64_t alignment = 1;
};

TensorInfo read_tensor_info(Cursor& in) {
  TensorInfo info{in.name()};
  const auto rank = in.read<uint32_t>();
  if (rank > limits::kRank) {
    bad_checkpoint("{}: {:.200} has {} axes, more than the limit of {}", in.path(), info.name, rank,
                   limits::kRank);
  }
  for (uint32_t i = 0; i < rank; ++i) info.sizes.insert(info.sizes.begin(), in.read<int64_t>());
  info.type = in.read<uint32_t>();
  info.offset = in.count("bytes before a tensor", INT64_MAX / 2);
  return info;
}

/// Only the bytes that a tensor takes up tell the two meanings apart.
bool is_plain_fp8(const TensorInfo& info, const Shape& shape, const DataSection& data) {
  const GgufType& blocks = *gguf_type_numbered(kTwoMeanings);
  const int64_t room = std::min(info.next, data.file->size() - data.start) - info.offset;
  const auto fits = [&](int64_t bytes) {
    return bytes <= room && room <= round_up(bytes, data.alignment);
  };
  const int64_t plain = shape.elements();
  const int64_t scaled = plain / blocks.block * blocks.block_bytes;
  const bool whole_blocks = shape.rank() > 0 && shape[shape.rank() - 1] % blocks.block == 0;
  if (fits(plain) != (whole_blocks && fits(scaled))) return fits(plain);
  bad_checkpoint(
      "{}: {:.200} has the type {}, which is F8_E4M3 if it takes {} bytes and {} if it takes {}, "
      "but it has {} with any padding: {}",
      data.file->path(), info.name, kTwoMeanings, plain, blocks.name, scaled,
      std::max<int64_t>(room, 0), fits(plain) ? "both fit" : "the file is cut short or damaged");
}

StoredTensor tensor_of(const TensorInfo& info, const DataSection& data) {
  const std::shared_ptr<const File>& file = data.file;
  StoredTensor tensor{.name = info.name, .type = fmt::format("number {}", info.type)};
  tensor.shape = checked_shape(info.sizes, fmt::format("{}: {:.200}", file->path(), info.name));
  for (const auto& [number, dtype] : kPlainTypes) {
    if (number == info.type) tensor.type = name_of(tensor.dtype = dtype);
  }
  int64_t bytes = bytes_of(tensor.dtype, tensor.shape.elements());
  if (info.type == kTwoMeanings && is_plain_fp8(info, tensor.shape, data)) {
    tensor.type = "F8_E4M3";
    tensor.dtype = DType::kE4M3;
    bytes = tensor.shape.elements();
  } else if (const GgufType* blocks = gguf_type_numbered(info.type)) {
    tensor.type = blocks->name;
    if (blocks->block > 0) {
      tensor.blocks = blocks;
      bytes = tensor.shape.elements() / blocks->block * blocks->block_bytes;
    }
  }
  place_in_file(tensor, file, data.start + info.offset, bytes);
  return tensor;
}

struct Header {
  DataSection data;
  Json keys;
  std::vector<TensorInfo> tensors;
};

void find_next_offsets(std::vector<TensorInfo>& tensors) {
  std::set<int64_t> offsets;
  for (const TensorInfo& info : tensors) offsets.insert(info.offset);
  for (TensorInfo& info : tensors) {
    if (const auto next = offsets.upper_bound(info.offset); next != offsets.end()) {
      info.next = *next;
    }
  }
}

Header read_header(const std::shared_ptr<const File>& file) {
  Cursor in(*file);
  if (in.take(4) != "GGUF") bad_checkpoint("{}: this is not a GGUF file", in.path());
  if (const auto version = in.read<uint32_t>(); version != 2 && version != 3) {
    bad_checkpoint("{}: the GGUF version is {}, but must be 2 or 3, little-endian", in.path(),
                   version);
  }
  const int64_t tensors = in.count("tensors", limits::kTensors);
  Header header{DataSection{file}, read_keys(in, in.count("keys", limits::kKeys))};
  while (std::ssize(header.tensors) < tensors) header.tensors.push_back(read_tensor_info(in));
  find_next_offsets(header.tensors);
  header.data.alignment = header.keys["general.alignment"].integer_or(32, 1, 1 << 30);
  header.data.start = round_up(in.position(), header.data.alignment);
  return header;
}

void add_tensors(const Header& header, Container& container) {
  for (const TensorInfo& info : header.tensors) {
    const auto open = [info, data = header.data](const auto&) { return tensor_of(info, data); };
    container.add(info.name, Container::source(open));
  }
}

constexpr std::string_view kSplitPattern = "-00000-of-00000.gguf";

/// The count in a name like "model-00002-of-00003.gguf"; 0 for any other name.
int part_count(std::string_view name) {
  const auto fits = [](char wanted, char c) {
    return wanted == '0' ? c >= '0' && c <= '9' : c == wanted;
  };
  if (name.size() < kSplitPattern.size()) return 0;
  name.remove_prefix(name.size() - kSplitPattern.size());
  if (!std::equal(kSplitPattern.begin(), kSplitPattern.end(), name.begin(), fits)) return 0;
  return std::stoi(std::string(name.substr(10, 5)));
}

std::string part_name(std::string name, int part) {
  return name.replace(name.size() - kSplitPattern.size() + 1, 5, fmt::format("{:05}", part));
}

}  // namespace

std::string first_gguf_part(const std::string& name) {
  return part_count(name) > 0 ? part_name(name, 1) : name;
}

void open_gguf(const std::string& name, Container& container) {
  container.kind = "gguf";
  const Header first = read_header(open_part(container.folder + first_gguf_part(name)));
  container.config = first.keys;
  container.weight_files.insert(first.data.file->path());
  add_tensors(first, container);
  const int64_t parts = container.config["split.count"].integer_or(1, 0, limits::kFiles);
  if (parts > 1 && parts != part_count(name)) {
    bad_checkpoint("{}: this is one of {} parts, so its name must end in -00001-of-{:05}.gguf",
                   container.folder + name, parts, parts);
  }
  for (int part = 2; part <= parts; ++part) {
    const std::string path = container.folder + part_name(name, part);
    container.weight_files.insert(path);
    Header header;
    try {
      header = read_header(open_part(path));
    } catch (const Error& error) {
      if (container.unread.size() < 1000) container.unread += fmt::format("; {}", error.what());
    }
    add_tensors(header, container);
  }
  if (!container.weight_files.contains(container.folder + name)) {
    bad_checkpoint("{}: by its name this is a part of {}, but that model has only {}",
                   container.folder + name, first.data.file->path(), std::max<int64_t>(parts, 1));
  }
}

}  // namespace engram
