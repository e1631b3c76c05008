#include "backends/reference/mixer.hpp"

#include <algorithm>
#include <vector>

#include "backends/host/mixer.hpp"
#include "backends/reference/sum.hpp"
#include "backends/reference/table.hpp"
#include "base/error.hpp"
#include "base/gate.hpp"
#include "base/threads.hpp"

namespace engram::reference {
namespace {

class ReferenceMixer final : public HostMixerKernels {
 public:
  explicit ReferenceMixer(const MixerSetup& setup)
      : HostMixerKernels(setup), bias(setup.description.bias) {
    const LayerShape& shape = setup.constants.shape;
    bias.resize(shape.projected_width());
    projection.resize(shape.projected_width() * shape.embed_width());
    float* next = projection.data();
    for (const StoredMatrix& part : setup.description.projection) {
      decode_rows(part, 0, part.rows, DType::kF32, next);
      next += part.rows * shape.embed_width();
    }
  }

  void plan(const MixerCall& call, Scratch& scratch) const override;
  void project(const MixerCall& call, const RowSource& source, Queue queue) const override;
  void finish(const MixerCall& call, const Activations& activations, Queue queue) const override;
  void forward(const MixerCall& call, const RowSource& source, const Activations& activations,
               Queue queue) const override {
    project(call, source, queue);
    finish(call, activations, queue);
  }

  std::vector<float> projection;  // [projected_width, embed_width]
  std::vector<float> bias;        // [projected_width]
};

/// One call, with its arrays.
class Run {
 public:
  Run(const ReferenceMixer& mixer, const MixerCall& call, Scratch& scratch)
      : mixer_(mixer),
        shape_(mixer.constants().shape),
        dtype_(mixer.constants().dtype),
        row_ids_(scratch.host_array<int64_t>(call.batch.tokens * shape_.heads())),
        rows_(scratch.host_array<uint8_t>(
            bytes_of(dtype_, call.batch.tokens * shape_.embed_width()))),
        embeddings_(scratch.host_array<double>(call.threads * shape_.embed_width())),
        keys_(scratch.host_array<float>(call.batch.tokens * shape_.channels())),
        values_(scratch.host_array<uint8_t>(bytes_of(dtype_, call.batch.tokens * shape_.width))),
        gates_(scratch.host_array<float>(call.batch.tokens * shape_.streams)),
        scales_(scratch.host_array<float>(call.batch.tokens * shape_.streams)) {}

  void project(const Batch& batch, const RowSource& source, int threads) {
    const void* rows =
        source.kind == RowSource::Kind::kDense ? source.dense.as<void>() : fetch(batch, source);
    parallel_for(threads, batch.tokens,
                 [&](int64_t t, int worker) { project_token(rows, t, worker); });
  }

  void finish(const Batch& batch, const Activations& activations) {
    memmove(activations.out.as<void>(), activations.hidden.as<void>(),
            bytes_of(dtype_, batch.tokens * shape_.channels()));
    std::fill_n(gates_, batch.tokens * shape_.streams, 0.0F);
    std::fill_n(scales_, batch.tokens * shape_.streams, 0.0F);
    for (int64_t b = 0; b < batch.sequences; ++b) {
      const Sequence sequence = sequence_at(batch, b);
      if (!sequence.live) continue;
      for (int64_t t = sequence.begin; t < sequence.end; ++t) {
        // Its gate is zero, which would not cancel a NaN.
        const int64_t value_bytes = bytes_of(dtype_, shape_.width);
        if (is_masked(batch, t)) memset(values_ + t * value_bytes, 0, value_bytes);
        for (int32_t c = 0; c < shape_.streams; ++c) {
          if (!is_masked(batch, t)) gate(activations.out.as<const void>(), t, c);
          add_memory(batch, sequence, activations.out.as<void>(), t, c);
        }
      }
      mixer_.commit(batch, sequence, {scales_, values_, bytes_of(dtype_, shape_.width), 0});
    }
    if (activations.gates)
      std::copy_n(gates_, batch.tokens * shape_.streams, activations.gates.as<float>());
  }

 private:
  const void* fetch(const Batch& batch, RowSource source) const {
    if (source.kind == RowSource::Kind::kHashed) {
      mixer_.hash().hash_tokens(batch, 0, batch.tokens, row_ids_);
      source.kind = RowSource::Kind::kById;
      source.ids = {{row_ids_}, sizeof(int64_t)};
    }
    ReferenceTable().dequantize(source, 0, batch.tokens * shape_.heads(), dtype_, rows_);
    return rows_;
  }

  void normalize_rows(double* embedding) const {
    const MixerConstants& layer = mixer_.constants();
    for (int64_t first = 0; first < shape_.embed_width(); first += shape_.row_width) {
      double* row = embedding + first;
      const float squares = sum(shape_.row_width, [&](int64_t i) { return row[i] * row[i]; });
      const double scale =
          inverse_rms(squares, static_cast<float>(shape_.row_width), layer.epsilon);
      for (int64_t i = 0; i < shape_.row_width; ++i) {
        float rounded = 0;  // room for an element of any dtype
        store_float(dtype_, &rounded, 0,
                    static_cast<float>(row[i] * scale * layer.row_norm[first + i]));
        row[i] = load_float(dtype_, &rounded, 0);
      }
    }
  }

  void project_token(const void* rows, int64_t t, int worker) {
    const int64_t inputs = shape_.embed_width();
    double* embedding = &embeddings_[worker * inputs];
    for (int64_t i = 0; i < inputs; ++i) embedding[i] = load_float(dtype_, rows, t * inputs + i);
    if (!mixer_.constants().row_norm.empty()) normalize_rows(embedding);
    for (int64_t o = 0; o < shape_.projected_width(); ++o) {
      const float* weight = &mixer_.projection[o * inputs];
      const float y =
          sum(inputs, [&](int64_t i) { return embedding[i] * weight[i]; }) + mixer_.bias[o];
      if (o < shape_.channels()) {
        keys_[t * shape_.channels() + o] = y;
      } else {
        store_float(dtype_, values_, t * shape_.width + o - shape_.channels(), y);
      }
    }
  }

  double value(int64_t t, int64_t d) const {
    return load_float(dtype_, values_, t * shape_.width + d);
  }

  void gate(const void* hidden, int64_t t, int32_t c) {
    const int64_t width = shape_.width;
    const int64_t stream = t * shape_.streams + c;
    const auto key = [&](int64_t d) -> double { return keys_[stream * width + d]; };
    const auto query = [&](int64_t d) -> double {
      return load_float(dtype_, hidden, stream * width + d);
    };
    const float* weight = &mixer_.constants().gate_weight[c * width];
    const GateSums sums{sum(width, [&](int64_t d) { return key(d) * key(d); }),
                        sum(width, [&](int64_t d) { return query(d) * query(d); }),
                        sum(width, [&](int64_t d) { return key(d) * query(d) * weight[d]; })};
    const float value_squares = sum(width, [&](int64_t d) { return value(t, d) * value(t, d); });
    gates_[stream] = gate_of(sums, static_cast<float>(width), mixer_.constants().epsilon);
    scales_[stream] = mixer_.constants().value_scale(gates_[stream], value_squares);
  }

  double gated_value(int64_t t, int32_t c, int64_t d) const {
    const MixerConstants& layer = mixer_.constants();
    const int64_t stream = t * shape_.streams + c;
    double factor = gates_[stream];
    if (!layer.stream_offsets.empty())
      factor += layer.stream_offsets[int64_t{c} * shape_.width + d];
    if (!layer.value_norm.empty()) factor *= double{scales_[stream]} * layer.value_norm[d];
    return factor * value(t, d);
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
        return mixer_.constants().taps[j * shape_.channels() + channel] *
               conv_input(batch, sequence, t - sequence.begin - back, c, d);
      });
      const double memory = gated_value(t, c, d) + silu(conv);
      const int64_t at = t * shape_.channels() + channel;
      store_float(dtype_, hidden, at, static_cast<float>(load_float(dtype_, hidden, at) + memory));
    }
  }

  const ReferenceMixer& mixer_;
  const LayerShape& shape_;
  DType dtype_;
  int64_t* row_ids_;    // [tokens, heads]
  uint8_t* rows_;       // [tokens, embed_width] of dtype_
  double* embeddings_;  // [threads, embed_width]
  float* keys_;         // [tokens, streams, width]
  uint8_t* values_;     // [tokens, width] of dtype_
  float* gates_;        // [tokens, streams]
  float* scales_;       // [tokens, streams]
};

void ReferenceMixer::plan(const MixerCall& call, Scratch& scratch) const {
  const Run run(*this, call, scratch);
}

void ReferenceMixer::project(const MixerCall& call, const RowSource& source, Queue queue) const {
  Scratch scratch = call.scratch;
  Run(*this, call, scratch).project(call.batch, source, queue.threads);
}

void ReferenceMixer::finish(const MixerCall& call, const Activations& activations,
                            Queue /*queue*/) const {
  Scratch scratch = call.scratch;
  Run(*this, call, scratch).finish(call.batch, activations);
}

}  // namespace

std::unique_ptr<MixerKernels> new_mixer(const MixerSetup& setup) {
  if (setup.fp8_projection) {
    bad_value("projection: 'fp8' is not offered by the reference, which is always exact");
  }
  return std::make_unique<ReferenceMixer>(setup);
}

}  // namespace engram::reference
