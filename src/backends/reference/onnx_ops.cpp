#include "backends/reference/onnx_ops.hpp"

#include "backends/reference/sum.hpp"

namespace engram::reference {
namespace {

void gate_stream(const GateOp& op, int64_t token, int64_t stream) {
  const auto row = [&](Address array, int64_t index) {
    return [&op, array, index](int64_t d) -> double {
      return load_float(op.dtype, array.as<const void>(), index * op.width + d);
    };
  };
  const int64_t index = token * op.streams + stream;
  const auto key = row(op.key, index);
  const auto query = row(op.query, index);
  const auto value = row(op.value, token);
  const auto key_scale = row(op.key_scale, stream);
  const auto query_scale = row(op.query_scale, stream);
  const auto conv_scale = row(op.conv_scale, stream);
  const auto squares = [&](const auto& x) {
    return sum(op.width, [&](int64_t d) { return x(d) * x(d); });
  };

  const float products =
      sum(op.width, [&](int64_t d) { return key(d) * key_scale(d) * query(d) * query_scale(d); });
  const auto width = static_cast<float>(op.width);
  const float gate = gate_of({squares(key), squares(query), products}, width, op.epsilon);
  const float scale = norm_scale_of(gate, squares(value), width, op.epsilon);
  for (int64_t d = 0; d < op.width; ++d) {
    const int64_t at = index * op.width + d;
    store_float(op.dtype, op.output.as<void>(), at, static_cast<float>(gate * value(d)));
    if (op.normed) {
      store_float(op.dtype, op.normed.as<void>(), at,
                  static_cast<float>(scale * value(d) * conv_scale(d)));
    }
  }
}

template <class T>
void convolve_channel(const ConvOp& op, const Span& s, int64_t c) {
  for (int64_t position = 0; position < s.length; ++position) {
    op.output.as<T>()[op.output_index(s, position, c)] =
        from_float<T>(convolve_at<T>(op, s, position, c));
  }
  write_conv_state<T>(op, s, c);
}

class ReferenceOperators final : public OperatorKernels {
 public:
  void hash(const HashOp& op, const OperatorRun& /*run*/) const override {
    for (int64_t token = 0; token < op.spans.tokens; ++token) {
      const Span s = op.spans.holding(token);
      for (int32_t j = 0; j < op.heads(); ++j) {
        op.store_id(op.hash_ids, token * op.heads() + j,
                    op.head(j).row(mix_of_head(op, s, token - s.begin, j)));
      }
    }
    for (int64_t b = 0; b < op.spans.sequences; ++b) write_hash_state(op, op.spans.at(b));
  }

  void gate(const GateOp& op, const OperatorRun& /*run*/) const override {
    for (int64_t token = 0; token < op.tokens; ++token) {
      for (int64_t stream = 0; stream < op.streams; ++stream) gate_stream(op, token, stream);
    }
  }

  void gather(const GatherOp& op, const OperatorRun& /*run*/) const override {
    for (int64_t at = 0; at < op.outer * op.count * op.inner; ++at) {
      store_float(op.dtype, op.output.as<void>(), at, gathered_at(op, at));
    }
  }

  void conv(const ConvOp& op, const OperatorRun& /*run*/) const override {
    with_activation(op.dtype, [&]<class T>(T) {
      for (int64_t b = 0; b < op.spans.sequences; ++b) {
        for (int64_t c = 0; c < op.channels; ++c) convolve_channel<T>(op, op.spans.at(b), c);
      }
    });
  }
};

}  // namespace

const OperatorKernels& operator_kernels() {
  static const ReferenceOperators kernels;
  return kernels;
}

}  // namespace engram::reference
