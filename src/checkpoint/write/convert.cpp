#include "checkpoint/write/convert.hpp"

#include <algorithm>

#include "checkpoint/containers/safetensors.hpp"
#include "checkpoint/families/converted.hpp"
#include "checkpoint/write/pieces.hpp"
#include "checkpoint/write/safetensors_writer.hpp"
#include "checkpoint/write/source_guard.hpp"
#include "formats/encoding.hpp"
#include "formats/quantize.hpp"
#include "formats/read_plane.hpp"
#include "formats/registry.hpp"

namespace engram {
namespace {

/// Consecutive rows as they are stored.
struct RowBuffer {
  std::array<std::vector<uint8_t>, kPlanes> planes;
  std::array<int64_t, kPlanes> strides{};
  std::vector<uint8_t> joined;

  void resize(const RowFormat& format, int64_t rows) {
    for (int p = 0; p < kPlanes; ++p) {
      strides[p] = plane_bytes(format, p);
      planes[p].resize(rows * strides[p]);
    }
  }

  uint8_t* at(int plane, int64_t row) { return planes[plane].data() + row * strides[plane]; }

  template <class Row = RowBytes>
  Row row(int64_t i, int64_t id) {
    return {{at(kCodes, i), at(kScales, i), at(kBiases, i)}, id};
  }

  void read(const StoredMatrix& table, int64_t first, int64_t rows) {
    resize(table.format, rows);
    read_planes(table, first, rows, {at(kCodes, 0), at(kScales, 0), at(kBiases, 0)});
  }

  /// Into one tensor, with the planes of each row side by side.
  void write(const SafetensorsWriter& writer, const std::string& name, int64_t first) {
    const int64_t whole = strides[kCodes] + strides[kScales] + strides[kBiases];
    const int64_t rows = std::ssize(planes[kCodes]) / strides[kCodes];
    if (strides[kScales] == 0)
      return writer.write(name, first * whole, at(kCodes, 0), rows * whole);
    joined.resize(rows * whole);
    uint8_t* to = joined.data();
    for (int64_t i = 0; i < rows; ++i) {
      for (int p = 0; p < kPlanes; ++p) to = std::copy_n(at(p, i), strides[p], to);
    }
    writer.write(name, first * whole, joined.data(), rows * whole);
  }
};

/// What rounding has lost so far. The sums are kept in several parts, so that the compiler may
/// vectorise.
struct Loss {
  static constexpr int kParts = 8;

  std::array<double, kParts> squares{};
  std::array<double, kParts> squared_errors{};
  float largest = 0;

  /// Both have a multiple of kParts elements. Leaves the differences in `rounded`.
  void add(const std::vector<float>& values, std::vector<float>& rounded) {
    const auto count = static_cast<int>(values.size());
    for (int i = 0; i < count; ++i) rounded[i] -= values[i];
    largest = std::max(largest, largest_magnitude(rounded.data(), count));
    add_squares(values, squares);
    add_squares(rounded, squared_errors);
  }

  static void add_squares(const std::vector<float>& values, std::array<double, kParts>& sums) {
    for (size_t i = 0; i < values.size(); i += kParts) {
      for (int k = 0; k < kParts; ++k) sums[k] += double{values[i + k]} * values[i + k];
    }
  }
};

/// A format, and what decodes its rows.
struct Codec {
  RowFormat format;
  RowDecoder decoder;

  void decode(const RowBytes& row, std::vector<float>& out) const {
    out.resize(round_up(format.width, Loss::kParts));  // the padding stays zero
    decoder(format, row, out.data());
  }
};

struct alignas(128) Worker {
  RowBuffer source;
  RowBuffer target;
  std::vector<float> values;
  std::vector<float> rounded;
  float largest = 0;
  Loss loss;

  /// Decodes one row of `source` into `values`. `id` is its number in the table.
  void decode(const Codec& codec, int64_t row, int64_t id) {
    codec.decode(source.row(row, id), values);
    const float top = largest_magnitude(values.data(), codec.format.width);
    if (!std::isfinite(top)) bad_checkpoint("row {} of the table has a NaN or an infinity", id);
    largest = std::max(largest, top);
  }

  /// Encodes `values` into one row of `target`, and measures what that lost.
  void encode(const Codec& codec, int64_t row, int64_t id) {
    entry_of(codec.format.encoding)
        .encode(codec.format, values.data(), target.row<WritableRow>(row, id));
    codec.decode(target.row(row, id), rounded);
    loss.add(values, rounded);
  }
};

/// Brings a table to its new format.
class Requantizer {
 public:
  Requantizer(const StoredMatrix& table, const ConvertOptions& options)
      : table_(table),
        source_{table.format, options.decoder_of(table.format.encoding)},
        copies_(!options.table_type),
        format_(copies_ ? table.format : format_named(*options.table_type, table.format.width)),
        decoder_(options.decoder_of(format_.encoding)),
        scans_(!copies_ && has_tensor_scale(format_)),
        piece_(ceil_div(1 << 18, table.format.width)),
        pieces_(options.progress, table.rows * (scans_ ? 2 : 1), row_bytes(table.format)) {}

  const RowFormat& format() const { return format_; }

  ConvertReport write(const SafetensorsWriter& writer, const std::string& name) {
    if (scans_) scan();
    const Codec target{format_, decoder_};
    pieces_.run(table_.rows, piece_, [&](int64_t first, int64_t rows, int index) {
      Worker& worker = workers_[index];
      worker.source.read(table_, first, rows);
      if (copies_) return worker.source.write(writer, name, first);
      worker.target.resize(format_, rows);
      for (int64_t i = 0; i < rows; ++i) {
        worker.decode(source_, i, first + i);
        worker.encode(target, i, first + i);
      }
      worker.target.write(writer, name, first);
    });
    return report();
  }

 private:
  void scan() {
    pieces_.run(table_.rows, piece_, [&](int64_t first, int64_t rows, int index) {
      workers_[index].source.read(table_, first, rows);
      for (int64_t i = 0; i < rows; ++i) workers_[index].decode(source_, i, first + i);
    });
    float largest = 0;
    for (const Worker& worker : workers_) largest = std::max(largest, worker.largest);
    // A source that is FP8 already keeps its scale, and so its codes.
    const bool same =
        format_.encoding == Encoding::kFp8 && table_.format.encoding == Encoding::kFp8;
    fit_tensor_scale(format_, largest);
    if (same && table_.format.scale > 0) format_.scale = table_.format.scale;
  }

  ConvertReport report() const {
    ConvertReport report{.source_table_bytes = table_.bytes(),
                         .target_table_bytes = table_.rows * row_bytes(format_)};
    double squares = 0;
    double squared_error = 0;
    for (const Worker& worker : workers_) {
      for (const double sum : worker.loss.squares) squares += sum;
      for (const double sum : worker.loss.squared_errors) squared_error += sum;
      report.max_error = std::max<double>(report.max_error, worker.loss.largest);
    }
    if (squares > 0) report.relative_error = std::sqrt(squared_error / squares);
    return report;
  }

  const StoredMatrix& table_;
  Codec source_;
  bool copies_;
  RowFormat format_;
  RowDecoder decoder_;
  bool scans_;
  int64_t piece_;
  Pieces pieces_;
  std::vector<Worker> workers_{Pieces::kMaxWorkers};
};

JsonObject format_entry(const RowFormat& format, int64_t rows_per_scale) {
  JsonObject entry;
  entry.set("format", name_of(format))
      .set("group", format.group)
      .set("rows_per_scale", rows_per_scale);
  if (const char* type = entry_of(format.encoding).gguf.name) entry.set("gguf_type", type);
  return entry;
}

/// A disk delivers a whole row with one read. A single plane is that already.
bool joins_planes(const RowFormat& table) { return entry_of(table.encoding).planes > 1; }

JsonObject table_entry(const RowFormat& table) {
  const FormatEntry& known = entry_of(table.encoding);
  JsonObject entry = format_entry(table, 1);
  for (int p = 0; p < known.planes && joins_planes(table); ++p) {
    const char* name = known.has_own_names() ? known.tensor_names[p] : kConvertedPlanes[p] + 1;
    const DType dtype = p == kCodes ? known.code_type : table.scale_type;
    entry.append("planes", JsonObject()
                               .set("name", name)
                               .set("dtype", safetensors_name_of(dtype))
                               .set("bytes", plane_bytes(table, p)));
  }
  return entry;
}

/// Gives the name of the one tensor that has the rows.
std::string declare_table(const RowFormat& table, int64_t rows, SafetensorsWriter& writer) {
  if (!joins_planes(table)) return writer.declare("table", kConvertedPlanes, table, rows)[kCodes];
  std::string name = std::string("table") + kConvertedRows;
  writer.declare(name, DType::kU8, {rows, row_bytes(table)});
  return name;
}

JsonObject header_of(const LayerDescription& d, const RowFormat& table) {
  JsonObject header;
  // The lowest version that describes the file, so that as many releases as possible open it.
  header.set("version", joins_planes(table) ? 2 : 1)
      .set("family", d.family)
      .set("layer", d.layer)
      .set("dtype", name_of(d.dtype))
      .set("streams", d.mixer.shape.streams)
      .set("width", d.mixer.shape.width)
      .set("order", d.mixer.shape.order)
      .set("heads_per_order", d.mixer.shape.heads_per_order)
      .set("row_width", d.mixer.shape.row_width)
      .set("conv_kernel", d.mixer.shape.conv_kernel)
      .set("dilation", d.mixer.shape.dilation)
      .set("vocab_size", d.hash.vocab_size)
      .set("eos_id", d.hash.eos)
      .set("fill_id", d.hash.fill)
      .set("mask_cuts_own_history", d.hash.mask_cuts_own_history)
      .set("epsilon", double{d.mixer.epsilon})
      .set("conv_epsilon", double{d.mixer.conv_epsilon})
      .set("table", table_entry(table));
  for (const StoredMatrix& part : d.mixer.projection) {
    header.append("projection", format_entry(part.format, part.rows_per_scale));
  }
  return header;
}

void add_constants(const std::string& stem, const StoredMatrix& matrix, SafetensorsWriter& writer) {
  const auto names = entry_of(matrix.format.encoding).constant_names;
  for (size_t i = 0; i < names.size(); ++i) {
    const Tensor& tensor = matrix.constants->tensors[i];
    writer.add(stem + '.' + names[i], tensor.dtype, tensor.shape, tensor.data.as<void>());
  }
}

void add_small_tensors(const LayerDescription& d, SafetensorsWriter& writer) {
  const auto add = [&](const char* name, DType dtype, const auto& values, Shape shape = {}) {
    if (shape.rank() == 0) shape = {std::ssize(values)};
    if (!values.empty()) writer.add(name, dtype, shape, values.data());
  };
  add("multipliers", DType::kI64, d.hash.multipliers);
  add("head_sizes", DType::kI64, d.hash.sizes);
  add("head_offsets", DType::kI64, d.hash.offsets);
  add("token_map", DType::kI32, d.hash.token_map);
  add("bias", DType::kF32, d.mixer.bias);
  add("key_norm", DType::kF32, d.mixer.key_norm, {d.mixer.shape.streams, d.mixer.shape.width});
  add("query_norm", DType::kF32, d.mixer.query_norm, {d.mixer.shape.streams, d.mixer.shape.width});
  add("conv_norm", DType::kF32, d.mixer.conv_norm, {d.mixer.shape.streams, d.mixer.shape.width});
  add("conv", DType::kF32, d.mixer.conv, {d.mixer.shape.channels(), d.mixer.shape.conv_kernel});
}

}  // namespace

ConvertReport convert_checkpoint(const CheckpointSource& source, const std::string& target,
                                 const ConvertOptions& options) {
  const LayerDescription layer = read_checkpoint(source);
  if (!layer.own_overlay.parts.empty()) bad_checkpoint("{}: it has trained rows", source.path);
  Requantizer table(layer.table, options);
  expect_fit_target(source.path, target);
  OutputFile file(target, options.overwrite);
  SafetensorsWriter writer(file);
  add_small_tensors(layer, writer);
  const std::string rows = declare_table(table.format(), layer.table.rows, writer);
  writer.declare("table.scale", DType::kF32, {1});
  if (!options.table_type) add_constants("table", layer.table, writer);
  std::vector<PlaneNames> projection;
  for (const StoredMatrix& part : layer.mixer.projection) {
    const std::string stem = fmt::format("projection.{}", projection.size());
    projection.push_back(
        writer.declare(stem, kConvertedPlanes, part.format, part.rows, part.rows_per_scale));
    writer.add(stem + ".scale", DType::kF32, {1}, &part.format.scale);
    add_constants(stem, part, writer);
  }
  writer.begin(JsonObject().set(kConvertedKey, header_of(layer, table.format()).dump()));

  for (size_t i = 0; i < projection.size(); ++i) {
    for (int p = 0; p < kPlanes && !projection[i][p].empty(); ++p) {
      const std::string& name = projection[i][p];
      writer.write(name, 0, layer.mixer.projection[i].shards[0][p].data.as<void>(),
                   writer.bytes_of(name));
    }
  }
  const ConvertReport report = table.write(writer, rows);
  writer.write("table.scale", 0, &table.format().scale, sizeof(float));
  file.commit();
  return report;
}

}  // namespace engram
