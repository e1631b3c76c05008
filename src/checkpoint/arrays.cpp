#include "checkpoint/arrays.hpp"

#include "base/error.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/matrix.hpp"
#include "checkpoint/small_weights.hpp"

namespace engram {
namespace {

StoredTensor borrow(const std::string& name, const Tensor& tensor) {
  if (!tensor) return {};
  if (!tensor.is_contiguous())
    bad_value("{}: the array is borrowed, so it must be contiguous", name);
  return {name, name_of(tensor.dtype), tensor.dtype, nullptr, tensor.shape, {tensor.data}};
}

/// Copies only an array that has gaps.
StoredTensor on_host(const std::string& name, const Tensor& tensor) {
  if (tensor && !tensor.place.is_host()) {
    bad_value("{}: the array is on {}, but must be on the host", name, tensor.place.text());
  }
  if (!tensor || tensor.is_contiguous()) return borrow(name, tensor);
  StoredTensor copy = allocate_tensor(name, tensor.dtype, tensor.shape);
  copy_on_host(Tensor::dense(copy.extent.data, tensor.dtype, tensor.shape), tensor);
  return copy;
}

StoredTensor floats(const char* name, const Tensor& tensor) {
  expect_present(name, tensor);
  expect_dtype(name, tensor, {DType::kF32, DType::kBf16, DType::kF16, DType::kF64});
  return on_host(name, tensor);
}

StoredTensor integers(const char* name, const Tensor& tensor) {
  expect_present(name, tensor);
  expect_dtype(name, tensor, {DType::kI64, DType::kI32, DType::kU64});
  return on_host(name, tensor);
}

MatrixParts parts_of(const MatrixArrays& in, int64_t width, decltype(&borrow) take) {
  expect_present(in.name, in.codes);
  expect_rank(in.name, in.codes, 2, "(rows, columns)");
  MatrixParts parts{take(in.name, in.codes), take(in.name + " scales", in.scales),
                    take(in.name + " biases", in.biases), in.scale.value_or(1)};
  if (!in.gguf_type.empty()) view_as_blocks(parts.codes, in.gguf_type, width);
  if (in.codes.dtype == DType::kE4M3 && !in.scales && !in.scale) {
    bad_value("{}: FP8 codes need their scale, or their scales", in.name);
  }
  // MLX, which packs into 32-bit words, has NVFP4 without a scale of the whole tensor.
  if (!in.scale && in.codes.dtype != DType::kU32) {
    parts.missing_factor = in.name + ": NVFP4 codes need the whole tensor's scale, which may be 1";
  }
  return parts;
}

int32_t narrow(int64_t size) { return static_cast<int32_t>(std::min<int64_t>(size, INT32_MAX)); }

/// The row width of packed codes follows from an unquantized projection, if the caller gave none.
int32_t row_width_of(const LayerArrays& in, const StoredTensor& codes, int64_t heads) {
  if (in.row_width != 0) return in.row_width;
  if (codes.dtype != DType::kU8 && codes.dtype != DType::kU32) return narrow(codes.shape[1]);
  const Tensor& key = in.projection[0].codes;
  if (key.rank() != 2 || (!is_float(key.dtype) && key.dtype != DType::kE4M3)) {
    bad_value("row_width: this is required when both the table and the projection are packed");
  }
  return narrow(key.shape[1] / heads);
}

LayerShape shape_of(const LayerArrays& in, const StoredTensor& codes) {
  for (const auto& [name, tensor] : {std::pair{"multipliers", &in.multipliers},
                                     {"head_sizes", &in.head_sizes},
                                     {"key_norm", &in.key_norm}}) {
    expect_present(name, *tensor);
  }
  expect_rank("key_norm", in.key_norm, 2, "(streams, width)");
  const int64_t order = in.multipliers.elements();
  const int64_t heads = in.head_sizes.elements();
  if (order < 2 || heads == 0 || heads % (order - 1) != 0) {
    bad_value(
        "head_sizes: there are {} for {} multipliers, but N multipliers (2 or more) need a "
        "multiple of N - 1",
        heads, order);
  }
  LayerShape shape{.streams = narrow(in.key_norm.shape[0]),
                   .width = narrow(in.key_norm.shape[1]),
                   .order = narrow(order),
                   .heads_per_order = narrow(heads / (order - 1)),
                   .row_width = row_width_of(in, codes, heads)};
  if (in.conv) {
    shape.conv_kernel =
        narrow(ceil_div(in.conv.elements(), std::max<int64_t>(shape.channels(), 1)));
    shape.dilation = in.dilation == 0 ? shape.order : in.dilation;
  }
  validate(shape, ENGRAM_ERROR_VALUE);
  return shape;
}

HashDescription hash_of(const LayerArrays& in, const LayerShape& shape) {
  HashDescription hash{in.vocab_size,
                       in.eos_id,
                       in.pad_id,
                       in.mask_cuts_own_history,
                       read_multipliers(integers("multipliers", in.multipliers), shape),
                       read_head_values(integers("head_sizes", in.head_sizes), shape)};
  hash.offsets = in.head_offsets
                     ? read_head_values(integers("head_offsets", in.head_offsets), shape)
                     : packed_head_offsets(hash.sizes);
  if (in.token_map && hash.vocab_size == 0) hash.vocab_size = in.token_map.elements();
  if (hash.vocab_size < 1)
    bad_value("vocab_size: found {}, but it must be positive", hash.vocab_size);
  if (in.pad_id < 0 || in.pad_id >= hash.vocab_size || in.eos_id < kNoToken ||
      in.eos_id >= hash.vocab_size) {
    bad_value("pad_id and eos_id: found {} and {}, but they must be in the vocabulary of {}",
              in.pad_id, in.eos_id, hash.vocab_size);
  }
  if (in.token_map) {
    const StoredTensor map = integers("token_map", in.token_map);
    expect_shape(map, {hash.vocab_size});
    hash.token_map = read_token_map(map, hash.vocab_size);
    hash.fill = hash.token_map[in.pad_id];
  }
  if (in.skipped_ids) {
    hash.skipped_ids =
        read_integer_rows(integers("skipped_ids", in.skipped_ids), 1, in.skipped_ids.elements());
  }
  return hash;
}

LayerDescription describe(const LayerArrays& in) {
  const MatrixParts table = parts_of(in.table, in.row_width, borrow);
  LayerDescription d{.family = "arrays", .mixer = {shape_of(in, table.codes)}};
  const LayerShape& shape = d.mixer.shape;
  d.hash = hash_of(in, shape);
  d.mixer.epsilon = in.epsilon;
  d.mixer.conv_epsilon = in.conv_epsilon;
  d.table = table_matrix_of(table, shape.row_width);
  d.table.place = in.table.codes.place;
  for (const Tensor* plane : {&in.table.scales, &in.table.biases}) {
    if (*plane && plane->place != d.table.place) {
      bad_value("table: the codes are on {}, but their scales or biases are on {}",
                d.table.place.text(), plane->place.text());
    }
  }
  const int32_t width = narrow(shape.embed_width());
  for (const MatrixArrays& part : in.projection) {
    d.mixer.projection.push_back(matrix_of(parts_of(part, width, on_host), width));
  }
  if (d.mixer.projection.size() == 2 && d.mixer.projection[1].rows != shape.width) {
    bad_value("value_projection: there are {} rows, but this layer needs {}",
              d.mixer.projection[1].rows, shape.width);
  }
  d.dtype = dtype_of(d.mixer.projection[0], DType::kF32);
  if (in.bias)
    d.mixer.bias = read_float_rows(floats("bias", in.bias), shape.streams + 1, shape.width);
  d.mixer.key_norm = read_norm(floats("key_norm", in.key_norm), shape);
  d.mixer.query_norm = read_norm(floats("query_norm", in.query_norm), shape);
  if (in.conv || in.conv_norm) {
    d.mixer.conv = read_conv(floats("conv", in.conv), shape);
    d.mixer.conv_norm = read_norm(floats("conv_norm", in.conv_norm), shape);
  }
  const auto optional = [](const char* name, const Tensor& given, int64_t rows, int64_t columns) {
    return given ? read_float_rows(floats(name, given), rows, columns) : std::vector<float>{};
  };
  d.mixer.row_norm = optional("row_norm", in.row_norm, shape.heads(), shape.row_width);
  d.mixer.value_norm = optional("value_norm", in.value_norm, 1, shape.width);
  d.mixer.stream_offsets =
      optional("stream_offsets", in.stream_offsets, shape.streams, shape.width);
  validate(d, ENGRAM_ERROR_VALUE);
  return d;
}

}  // namespace

LayerDescription describe_arrays(const LayerArrays& arrays) {
  try {
    return describe(arrays);
  } catch (const Error& error) {  // what is wrong with a file's tensor is here an argument's fault
    if (error.status() != ENGRAM_ERROR_CHECKPOINT) throw;
    bad_value("{}", error.what());
  }
}

}  // namespace engram
