#include "backends/reference/mixer.hpp"

#include <algorithm>
#include <vector>

#include "backends/host/host_pass.hpp"
#include "backends/reference/sum.hpp"
#include "base/error.hpp"
#include "base/gate.hpp"
#include "base/threads.hpp"

namespace engram::reference {
namespace {

struct Weights {
  const LayerConstants& layer;
  std::vector<float> projection;  // [projected_width, embed_width]
  std::vector<float> bias;        // [projected_width]
};

class ReferencePass final : public HostPass {
 public:
  explicit ReferencePass(const Weights& weights)
      : HostPass(weights.layer),
        weights_(weights),
        shape_(weights.layer.shape),
        dtype_(weights.layer.dtype) {}

  void reserve(int64_t tokens, int64_t /*sequences*/, Queue queue) override {
    embeddings_.resize(queue.threads * shape_.embed_width());
    row_ids_.resize(tokens * shape_.heads());
    rows_.resize(bytes_of(dtype_, tokens * shape_.embed_width()));
    keys_.resize(tokens * shape_.channels());
    values_.resize(bytes_of(dtype_, tokens * shape_.width));
    gates_.resize(tokens * shape_.streams);
    scales_.resize(tokens * shape_.streams);
  }

  void lookup(const RowRequest& request, int64_t count, Address out, Queue /*queue*/) override {
    const RowView& view = *request.view;
    const int64_t bytes = bytes_of(dtype_, shape_.row_width);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t id = request.gathered ? i : request.ids[i];
      uint8_t* row = out.as<uint8_t>() + i * bytes;
      if (view.holds(id)) {
        decode_row(view.format, view.row(id), dtype_, row);
      } else {
        memset(row, 0, bytes);
      }
    }
  }

  void project(const Batch& batch, const RowSource& source, Queue queue) override {
    reserve(batch.tokens, batch.sequences, queue);
    const Address rows = source.rows ? source.rows : fetch(batch, source.request, queue);
    parallel_for(queue.threads, batch.tokens,
                 [&](int64_t t, int worker) { project_token(rows.as<const void>(), t, worker); });
  }

  void finish(const Batch& batch, const Activations& activations, Queue /*queue*/) override {
    memmove(activations.out.as<void>(), activations.hidden.as<void>(),
            bytes_of(dtype_, batch.tokens * shape_.channels()));
    std::fill(gates_.begin(), gates_.end(), 0.0F);
    std::fill(scales_.begin(), scales_.end(), 0.0F);
    for (int64_t b = 0; b < batch.sequences; ++b) {
      const Sequence sequence = sequence_at(batch, b);
      if (!sequence.live) continue;
      for (int64_t t = sequence.begin; t < sequence.end; ++t) {
        for (int32_t c = 0; c < shape_.streams; ++c) {
          if (!is_masked(batch, t)) gate(activations.out.as<const void>(), t, c);
          add_memory(batch, sequence, activations.out.as<void>(), t, c);
        }
      }
      commit(batch, sequence, {scales_.data(), values_.data(), bytes_of(dtype_, shape_.width), 0});
    }
    if (activations.gates) std::copy(gates_.begin(), gates_.end(), activations.gates.as<float>());
  }

 private:
  Address fetch(const Batch& batch, RowRequest request, Queue queue) {
    if (!request.ids && !request.gathered) {
      request.ids = {{row_ids_.data()}, sizeof(int64_t)};
      hash(batch, request.ids.data, queue);
    }
    lookup(request, batch.tokens * shape_.heads(), {rows_.data()}, queue);
    return {rows_.data()};
  }

  void project_token(const void* rows, int64_t t, int worker) {
    const int64_t inputs = shape_.embed_width();
    double* embedding = &embeddings_[worker * inputs];
    for (int64_t i = 0; i < inputs; ++i) embedding[i] = load_float(dtype_, rows, t * inputs + i);
    for (int64_t o = 0; o < shape_.projected_width(); ++o) {
      const float* weight = &weights_.projection[o * inputs];
      const float y =
          sum(inputs, [&](int64_t i) { return embedding[i] * weight[i]; }) + weights_.bias[o];
      if (o < shape_.channels()) {
        keys_[t * shape_.channels() + o] = y;
      } else {
        store_float(dtype_, values_.data(), t * shape_.width + o - shape_.channels(), y);
      }
    }
  }

  double value(int64_t t, int64_t d) const {
    return load_float(dtype_, values_.data(), t * shape_.width + d);
  }

  void gate(const void* hidden, int64_t t, int32_t c) {
    const int64_t width = shape_.width;
    const int64_t stream = t * shape_.streams + c;
    const auto key = [&](int64_t d) -> double { return keys_[stream * width + d]; };
    const auto query = [&](int64_t d) -> double {
      return load_float(dtype_, hidden, stream * width + d);
    };
    const float* weight = &layer().gate_weight[c * width];
    const GateSums sums{sum(width, [&](int64_t d) { return key(d) * key(d); }),
                        sum(width, [&](int64_t d) { return query(d) * query(d); }),
                        sum(width, [&](int64_t d) { return key(d) * query(d) * weight[d]; })};
    const float value_squares = sum(width, [&](int64_t d) { return value(t, d) * value(t, d); });
    gates_[stream] = gate_of(sums, static_cast<float>(width), layer().epsilon);
    scales_[stream] = norm_scale_of(gates_[stream], value_squares, static_cast<float>(width),
                                    layer().conv_epsilon);
  }

  /// norm(gate * value) without its weight, at a position that may lie in the slot.
  double conv_input(const Batch& batch, const Sequence& sequence, int64_t position, int32_t c,
                    int64_t d) const {
    if (position >= 0) {
      const int64_t t = sequence.begin + position;
      return scales_[t * shape_.streams + c] * value(t, d);
    }
    if (sequence.history == nullptr) return 0;
    const SlotLayout& layout = batch.state.layout;
    const int32_t index = layout.index(sequence.header.head, position);
    return double{load_element<float>(sequence.history + layout.scales_at(index), c)} *
           load_float(dtype_, sequence.history + layout.value_at(index), d);
  }

  void add_memory(const Batch& batch, const Sequence& sequence, void* hidden, int64_t t,
                  int32_t c) const {
    for (int64_t d = 0; d < shape_.width; ++d) {
      const int64_t channel = int64_t{c} * shape_.width + d;
      const float conv = sum(shape_.conv_kernel, [&](int64_t j) {
        const int64_t back = (shape_.conv_kernel - 1 - j) * shape_.dilation;
        return layer().taps[j * shape_.channels() + channel] *
               conv_input(batch, sequence, t - sequence.begin - back, c, d);
      });
      const double memory = gates_[t * shape_.streams + c] * value(t, d) + silu(conv);
      const int64_t at = t * shape_.channels() + channel;
      store_float(dtype_, hidden, at, static_cast<float>(load_float(dtype_, hidden, at) + memory));
    }
  }

  const Weights& weights_;
  LayerShape shape_;
  DType dtype_;
  std::vector<int64_t> row_ids_;    // [tokens, heads]
  std::vector<uint8_t> rows_;       // [tokens, embed_width] of dtype_
  std::vector<double> embeddings_;  // [threads, embed_width]
  std::vector<float> keys_;         // [tokens, streams, width]
  std::vector<uint8_t> values_;     // [tokens, width] of dtype_
  std::vector<float> gates_;        // [tokens, streams]
  std::vector<float> scales_;       // [tokens, streams]
};

class ReferenceLayer final : public DeviceLayer {
 public:
  explicit ReferenceLayer(const MixerSetup& setup)
      : weights_{setup.constants, {}, setup.description.bias} {
    const LayerShape& shape = setup.constants.shape;
    weights_.bias.resize(shape.projected_width());
    weights_.projection.resize(shape.projected_width() * shape.embed_width());
    float* next = weights_.projection.data();
    for (const StoredMatrix& part : setup.description.projection) {
      decode_rows(part, 0, part.rows, DType::kF32, next);
      next += part.rows * shape.embed_width();
    }
  }

  std::unique_ptr<Pass> new_pass() override { return std::make_unique<ReferencePass>(weights_); }

 private:
  Weights weights_;
};

}  // namespace

std::unique_ptr<DeviceLayer> new_layer(const MixerSetup& setup) {
  if (setup.fp8_projection) {
    bad_value("projection: 'fp8' is not offered by the reference, which is always exact");
  }
  return std::make_unique<ReferenceLayer>(setup);
}

}  // namespace engram::reference
