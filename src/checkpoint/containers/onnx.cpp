// The fields of onnx.proto that give nodes and weights. A tensor that lies inside the file is only
// located, like one in external data.
#include "checkpoint/containers/onnx.hpp"

#include <charconv>
#include <variant>

#include "base/error.hpp"
#include "checkpoint/containers/folder.hpp"
#include "checkpoint/containers/protobuf.hpp"
#include "checkpoint/limits.hpp"

namespace engram {
namespace {

using protobuf::bytes;
using protobuf::integer;
using protobuf::Reader;
using protobuf::single;
using protobuf::Span;

constexpr std::pair<int, DType> kTypes[] = {
    {1, DType::kF32},   {2, DType::kU8},        {3, DType::kI8},    {6, DType::kI32},
    {7, DType::kI64},   {10, DType::kF16},      {11, DType::kF64},  {16, DType::kBf16},
    {17, DType::kE4M3}, {18, DType::kE4M3Fnuz}, {19, DType::kE5M2}, {20, DType::kE5M2Fnuz},
    {21, DType::kU4},   {22, DType::kI4},       {23, DType::kE2M1}, {24, DType::kE8M0}};

/// A graph's file and its external data. Each is opened once, so all tensors see one version of it.
struct GraphFiles {
  std::shared_ptr<const File> graph;
  std::string folder;
  std::map<std::string, std::shared_ptr<const File>> external;

  const std::shared_ptr<const File>& at(const std::string& location, const std::string& tensor) {
    std::shared_ptr<const File>& file = external[location];
    if (!file) file = open_for_tensor(folder, location, tensor);
    return file;
  }
};

struct TensorFields {
  std::string name;
  int32_t type = 0;
  std::vector<int64_t> dims;
  Span raw;      // little-endian elements
  Span varints;  // or one integer for each element, or for each pair of 4-bit ones
  std::map<std::string, std::string> external;
};

void read_external_entry(Reader entry, TensorFields& fields) {
  std::string key;
  std::string value;
  while (entry.next()) {
    switch (entry.tag_and_type()) {
      case bytes(1): key = entry.get_string(); break;
      case bytes(2): value = entry.get_string(); break;
      default: entry.skip();
    }
  }
  if (key == "location" || key == "offset" || key == "length") fields.external[key] = value;
}

TensorFields read_tensor_fields(Reader tensor) {
  TensorFields fields;
  const auto add_dim = [&](int64_t size) {  // one too many is enough to be refused
    if (std::ssize(fields.dims) <= limits::kRank) fields.dims.push_back(size);
  };
  while (tensor.next()) {
    switch (tensor.tag_and_type()) {
      case integer(1): add_dim(tensor.get_int64()); break;
      case bytes(1):
        for (Reader sizes = tensor.get_message(); !sizes.at_end();) add_dim(sizes.get_int64());
        break;
      case integer(2): fields.type = tensor.get_int32(); break;
      case bytes(4):  // float_data
      case bytes(9): fields.raw = tensor.get_span(); break;
      case bytes(5):  // int32_data
      case bytes(7): fields.varints = tensor.get_span(); break;
      case bytes(8): fields.name = tensor.get_string(); break;
      case bytes(13): read_external_entry(tensor.get_message(), fields); break;
      default: tensor.skip();
    }
  }
  return fields;
}

int64_t external_number(const TensorFields& fields, const char* key, int64_t fallback,
                        const std::string& where) {
  const auto found = fields.external.find(key);
  if (found == fields.external.end()) return fallback;
  const std::string& text = found->second;
  int64_t number = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), number);
  if (result.ec != std::errc{} || result.ptr != text.data() + text.size()) {
    bad_checkpoint("{} has the external {} '{:.40}', but it must be a number", where, key, text);
  }
  return number;
}

/// The bytes that there are, which may be too few.
int64_t unpack_varints(const File& file, Span varints, StoredTensor& tensor) {
  const int64_t size = bytes_of(tensor.dtype);
  const auto elements = std::make_shared<std::vector<uint8_t>>();
  FileWindow window(file);
  for (Reader list(window, varints); !list.at_end();) {
    const auto value = bit_cast<std::array<uint8_t, 8>>(list.get_int64());
    elements->insert(elements->end(), value.begin(), value.begin() + size);
  }
  tensor.extent = {{elements->data()}, nullptr, elements};
  return std::ssize(*elements);
}

StoredTensor tensor_of(const TensorFields& fields, GraphFiles& files) {
  const std::string where = fmt::format("{}: {:.200}", files.graph->path(), fields.name);
  StoredTensor tensor{.name = fields.name, .type = fmt::format("number {}", fields.type)};
  for (const auto& [number, dtype] : kTypes) {
    if (number == fields.type) tensor.type = name_of(tensor.dtype = dtype);
  }
  tensor.shape = checked_shape(fields.dims, where);
  const int64_t needed = bytes_of(tensor.dtype, tensor.shape.elements());
  int64_t found = fields.raw.bytes;
  if (fields.external.contains("location")) {
    const std::string& location = fields.external.at("location");
    expect_inside_folder(location, where);
    found = external_number(fields, "length", needed, where);
    place_in_file(tensor, files.at(location, fields.name),
                  external_number(fields, "offset", 0, where), found);
  } else if (found > 0) {
    place_in_file(tensor, files.graph, fields.raw.offset, found);
  } else {
    found = unpack_varints(*files.graph, fields.varints, tensor);
  }
  expect_bytes(tensor, found);
  return tensor;
}

/// Sets one key, however often a field repeats: the budget counts it once. Returns the attribute's
/// tensor, if it has one.
std::optional<TensorFields> read_attribute(Reader attribute, JsonObject& attributes) {
  std::string name;
  std::variant<bool, double, int64_t, std::string> value = true;
  std::vector<int64_t> list;
  const auto add_item = [&](int64_t item) {  // one too many is enough to match no list of axes
    if (std::ssize(list) <= limits::kRank) list.push_back(item);
  };
  std::optional<TensorFields> tensor;
  while (attribute.next()) {
    switch (attribute.tag_and_type()) {
      case bytes(1): name = attribute.get_string(); break;
      case single(2): value = double{attribute.get_float()}; break;
      case integer(3): value = attribute.get_int64(); break;
      case bytes(4): value = attribute.get_value_text(); break;
      case bytes(5): tensor = read_tensor_fields(attribute.get_message()); break;
      case integer(8): add_item(attribute.get_int64()); break;
      case bytes(8):
        for (Reader items = attribute.get_message(); !items.at_end();) add_item(items.get_int64());
        break;
      default: attribute.skip();
    }
  }
  std::visit([&](const auto& last) { attributes.set(name, last); }, value);
  if (!list.empty()) attributes.set(name, list);
  return tensor;
}

/// Bounds the memory that a file of tiny messages could ask for.
struct Budget {
  const File& file;
  int64_t left = limits::kGraphFields;

  void spend() {
    if (--left >= 0) return;
    bad_checkpoint("{}: the graph has more nodes, inputs and attributes than the limit of {}",
                   file.path(), limits::kGraphFields);
  }
};

void add_tensor(const TensorFields& fields, const std::shared_ptr<GraphFiles>& files,
                Container& container) {
  if (const auto at = fields.external.find("location"); at != fields.external.end()) {
    container.weight_files.insert(container.folder + at->second);
  }
  const auto open = [fields, files](const auto&) { return tensor_of(fields, *files); };
  container.add(container.has(fields.name) ? name_within(*files->graph, fields.name) : fields.name,
                Container::source(open));
}

void read_node(Reader message, Budget& budget, const std::shared_ptr<GraphFiles>& files,
               Container& container) {
  OnnxNode node{files->graph};
  JsonObject attributes;
  std::optional<TensorFields> tensor;
  for (; message.next(); budget.spend()) {
    switch (message.tag_and_type()) {
      case bytes(1): node.inputs.push_back(message.get_string()); break;
      case bytes(2): node.outputs.push_back(message.get_string()); break;
      case bytes(3): node.name = message.get_value_text(); break;
      case bytes(4): node.op = message.get_string(); break;
      case bytes(5): tensor = read_attribute(message.get_message(), attributes); break;
      case bytes(7): node.domain = message.get_string(); break;
      default: message.skip();
    }
  }
  if (node.op == "Constant" && tensor && node.outputs.size() == 1) {
    tensor->name = node.outputs[0];
    add_tensor(*tensor, files, container);
  }
  node.attributes =
      std::move(attributes).finish(fmt::format("{}: {:.40}", budget.file.path(), node.op));
  container.graph->add(std::move(node));
}

void read_graph(Reader graph, const std::shared_ptr<const File>& file, Container& container) {
  const auto files = std::make_shared<GraphFiles>(GraphFiles{file, container.folder});
  for (Budget budget{*file}; graph.next(); budget.spend()) {
    if (graph.tag_and_type() == bytes(1)) {
      read_node(graph.get_message(), budget, files, container);
    } else if (graph.tag_and_type() == bytes(5)) {
      add_tensor(read_tensor_fields(graph.get_message()), files, container);
    } else {
      graph.skip();
    }
  }
}

}  // namespace

void read_onnx(const std::shared_ptr<const File>& file, Container& container) {
  if (file->size() > INT32_MAX) {
    bad_checkpoint("{}: {} bytes are more than an ONNX file can have", file->path(), file->size());
  }
  if (!container.graph) container.graph = std::make_shared<OnnxGraph>();
  container.weight_files.insert(file->path());
  FileWindow window(*file);
  for (Reader model(window, {0, file->size()}); model.next(); model.skip()) {
    if (model.tag_and_type() == bytes(7)) return read_graph(model.get_message(), file, container);
  }
  bad_checkpoint("{}: this is not an ONNX file, or it is cut short: it has no graph", file->path());
}

}  // namespace engram
