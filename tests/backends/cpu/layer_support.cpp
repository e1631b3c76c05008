#include "layer_support.hpp"

#include <numeric>

namespace engram::cpu {
namespace {

constexpr int64_t kVocabulary = 50;
constexpr int64_t kHeadRows = 37;
constexpr int32_t kRollback = 5;

template <class T>
IntArray ints(const std::vector<T>& values) {
  if (values.empty()) return {};
  return {{const_cast<T*>(values.data())}, sizeof(T)};
}

}  // namespace

TestLayer::TestLayer(Backend& backend, const LayerDescription& description, DType dtype,
                     bool fp8_projection)
    : arenas_(backend),
      hash_(description.hash),
      constants_(description.mixer, dtype),
      state_(kSlots * constants_.slot_layout(kRollback).bytes()),
      hash_kernels_(backend.new_hash_kernels(hash_)),
      mixer_(backend.new_mixer_kernels(
          {description.mixer, constants_, fp8_projection, 2, hash_kernels_.get()})) {
  table_.format = description.table.format;
  table_.rows = table_.block_rows = description.table.rows;
  table_.strides[kCodes] = row_bytes(table_.format);
  table_.blocks = {{description.table.shards[0][kCodes].data}};
}

TestResult TestLayer::forward(const TestCall& call, int threads) {
  return run(call, threads, false);
}

TestResult TestLayer::project_and_finish(const TestCall& call, int threads) {
  return run(call, threads, true);
}

TestResult TestLayer::run(const TestCall& call, int threads, bool in_two_steps) {
  Batch batch;
  batch.tokens = std::ssize(call.ids);
  batch.sequences = std::ssize(call.offsets) - 1;
  batch.input_ids = ints(call.ids);
  batch.cu_seqlens = ints(call.offsets);
  batch.slots = ints(call.slots);
  batch.mask = ints(call.mask);
  batch.snapshot_targets = ints(call.snapshot_targets);
  batch.snapshot_offsets = ints(call.snapshot_offsets);
  const SlotLayout layout = constants_.slot_layout(kRollback);
  if (batch.slots) batch.state = {state_.address(), layout.bytes(), kSlots, -1, layout};

  const Guarded out = in_two_steps ? Guarded(call.hidden.bytes()) : Guarded(call.hidden.size());
  const Guarded gates(std::vector<float>(batch.tokens * constants_.shape.streams, -1));
  const RowSource source{RowSource::Kind::kHashed, &table_, {0, table_.rows, table_.rows}};
  const MixerCall mixing{{batch, Scratch({}, &arenas_)}, in_two_steps, threads};
  const Queue queue{nullptr, threads};
  if (in_two_steps) {
    mixer_->project(mixing, source, queue);
    mixer_->finish(mixing, {out.address(), out.address(), gates.address()}, queue);
  } else {
    mixer_->forward(mixing, source, {call.hidden.address(), out.address(), gates.address()}, queue);
  }
  return {out.floats(constants_.dtype), gates.floats(DType::kF32)};
}

Extent LayerTest::keep(const Guarded& bytes) { return {kept_.emplace_back(bytes).address()}; }

LayerDescription LayerTest::random_layer(const LayerShape& shape, DType stored, bool bias) {
  LayerDescription layer;
  layer.mixer.shape = shape;
  layer.mixer.epsilon = layer.mixer.conv_epsilon = 1e-6F;
  layer.hash.vocab_size = kVocabulary;
  layer.hash.eos = layer.hash.fill = 3;
  for (int32_t k = 0; k < shape.order; ++k) layer.hash.multipliers.push_back(between(1, 1LL << 40));
  for (int32_t j = 0; j < shape.heads(); ++j) {
    layer.hash.sizes.push_back(kHeadRows);
    layer.hash.offsets.push_back(j * kHeadRows);
  }
  const auto matrix = [&](DType dtype, int64_t rows, int64_t width, const Guarded& values) {
    StoredMatrix made{{plain_encoding(dtype), static_cast<int32_t>(width)}, rows, rows};
    made.shards = {{keep(values)}};
    return made;
  };
  const int64_t table_rows = shape.heads() * kHeadRows;
  layer.table = matrix(DType::kF32, table_rows, shape.row_width,
                       normal_array(DType::kF32, table_rows * shape.row_width));
  for (const int64_t rows : {shape.channels(), int64_t{shape.width}}) {
    const Guarded weights(bytes_of(stored, rows * shape.embed_width()));
    for (int64_t i = 0; i < rows * shape.embed_width(); ++i) {
      store_float(stored, weights.data(), i, static_cast<float>(between(-255, 255)) / 1024);
    }
    layer.mixer.projection.push_back(matrix(stored, rows, shape.embed_width(), weights));
  }
  if (bias) layer.mixer.bias = normal(shape.projected_width());
  layer.mixer.key_norm = normal(shape.channels());
  layer.mixer.query_norm = normal(shape.channels());
  if (shape.conv_kernel > 0) layer.mixer.conv_norm = normal(shape.channels());
  layer.mixer.conv = normal(shape.channels() * shape.conv_kernel);
  return layer;
}

void LayerTest::store_as_fp8_blocks(LayerDescription& description) {
  for (StoredMatrix& part : description.mixer.projection) {
    part.format = {Encoding::kFp8Blocks, part.format.width, 32, 0, DType::kE8M0};
    part.rows_per_scale = 32;
    const Guarded codes = random_bytes(part.rows * part.format.width);
    std::replace_if(
        codes.data(), codes.data() + codes.size(), [](uint8_t c) { return (c & 0x7F) == 0x7F; }, 0);
    const Guarded scales(ceil_div(part.rows, 32) * plane_bytes(part.format, kScales));
    std::generate_n(scales.data(), scales.size(), [&] { return between(115, 119); });
    part.shards = {{keep(codes), keep(scales)}};
  }
}

TestCall LayerTest::random_call(const LayerShape& shape, DType dtype,
                                const std::vector<int64_t>& lengths, int64_t filler) {
  TestCall call;
  call.offsets = {0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(call.offsets));
  call.ids.resize(call.offsets.back() + filler);
  for (int64_t& id : call.ids) id = between(0, kVocabulary - 1);
  // Small, so that it does not drown the memory term.
  call.hidden = normal_array(dtype, std::ssize(call.ids) * shape.channels(), 0.05F);
  return call;
}

}  // namespace engram::cpu
