// Each function takes a call as ops.py builds it, the operator's arrays in ONNX's order, and its
// attributes.
#include "engram/ops.h"

#include <optional>

#include "array.hpp"
#include "module.hpp"

namespace engram::python {
namespace {

template <class Args>
struct Operator {
  engram_status (*run)(const Args*, const engram_op_call*, engram_stream);
  engram_status (*plan)(const Args*, engram_op_plan*);
};

/// Borrows the arrays of one call.
class Inputs {
 public:
  Inputs(const nb::tuple& arrays, const nb::tuple& call)
      : objects_(arrays), stream_(nb::cast<Stream>(call[2])) {}

  /// The next array.
  const engram_tensor* next(const char* name) {
    const size_t index = used_++;
    return arrays_[index].emplace(name, nb::object(objects_[index]), stream_).get();
  }

  /// The one whose kind the results have.
  nb::object first() const { return objects_[0]; }
  Stream stream() const { return stream_; }

 private:
  const nb::tuple& objects_;
  Stream stream_;
  std::array<std::optional<Array>, 10> arrays_;
  size_t used_ = 0;
};

/// What the caller gave for one output: an array, None for a new one, or False to leave it out.
nb::object output_for(nb::object given, const engram_op_output& planned, nb::handle like) {
  if (given.is(nb::handle(Py_False))) return nb::none();
  if (!given.is_none() || planned.dtype == ENGRAM_DTYPE_NONE) return given;
  static const nb::handle empty = from_package("flash_engram._arrays", "empty");
  nb::list shape;
  for (int axis = 0; axis < planned.rank; ++axis) shape.append(planned.shape[axis]);
  return empty(like, nb::tuple(shape), engram_dtype_name(planned.dtype));
}

/// `call` is (outputs, device or None, stream).
template <class Args>
nb::tuple invoke(Operator<Args> op, const Args& args, const Inputs& inputs, const nb::tuple& call) {
  engram_op_plan plan{sizeof plan};
  check(op.plan(&args, &plan));
  const nb::object device = call[1];
  engram_op_call where{
      sizeof where, {}, device.is_none() ? nullptr : nb::cast<const char*>(device)};
  std::array<std::optional<Array>, ENGRAM_OP_MAX_OUTPUTS> outputs;
  const nb::tuple given = call[0];
  nb::list results;
  for (size_t i = 0; i < given.size(); ++i) {
    const engram_op_output& planned = plan.outputs[i];
    const nb::object result = output_for(given[i], planned, inputs.first());
    where.outputs[i] = outputs[i].emplace(planned.name, result, inputs.stream(), Use::kWrite).get();
    results.append(result);
  }
  run([&] { return op.run(&args, &where, handle_of(inputs.stream())); });
  return nb::tuple(results);
}

nb::tuple hash(const nb::tuple& call, const nb::tuple& arrays, bool packed, int64_t max_ngram_size,
               int64_t n_head_per_ngram, int64_t pad_id, int64_t reset_on_eos, int64_t capacity) {
  Inputs in(arrays, call);
  const engram_hash_args args{sizeof args,
                              in.next("input_ids"),
                              in.next("multipliers"),
                              in.next("vocab_sizes"),
                              in.next("cumulative_sequence_length"),
                              in.next("past_ids"),
                              in.next("head_offsets"),
                              in.next("eos_token_id"),
                              in.next("segment_ids"),
                              in.next("past_segment_ids"),
                              in.next("capture_count"),
                              max_ngram_size,
                              n_head_per_ngram,
                              pad_id,
                              reset_on_eos,
                              capacity};
  if (packed) {
    return invoke({engram_ops_varlen_ngram_hash_mapping, engram_ops_varlen_ngram_hash_mapping_plan},
                  args, in, call);
  }
  return invoke({engram_ops_ngram_hash_mapping, engram_ops_ngram_hash_mapping_plan}, args, in,
                call);
}

nb::tuple gate(const nb::tuple& call, const nb::tuple& arrays, float epsilon) {
  Inputs in(arrays, call);
  const engram_gate_args args{sizeof args,
                              in.next("key"),
                              in.next("query"),
                              in.next("value"),
                              in.next("key_norm_scale"),
                              in.next("query_norm_scale"),
                              in.next("conv_norm_scale"),
                              epsilon};
  return invoke({engram_ops_engram_gate, engram_ops_engram_gate_plan}, args, in, call);
}

nb::tuple gather(const nb::tuple& call, const nb::tuple& arrays, int64_t gather_axis,
                 int64_t quantize_axis, int64_t block_size, int64_t bits,
                 const char* out_of_range) {
  Inputs in(arrays, call);
  const engram_gather_args args{sizeof args,
                                in.next("data"),
                                in.next("indices"),
                                in.next("scales"),
                                in.next("zero_points"),
                                gather_axis,
                                quantize_axis,
                                block_size,
                                bits,
                                out_of_range};
  return invoke({engram_ops_gather_block_quantized, engram_ops_gather_block_quantized_plan}, args,
                in, call);
}

nb::tuple conv(const nb::tuple& call, const nb::tuple& arrays, bool packed, const char* activation,
               int64_t dilation, int64_t channels_last, int64_t capacity) {
  Inputs in(arrays, call);
  const engram_conv_args args{sizeof args,
                              in.next("input"),
                              in.next("weight"),
                              in.next("cumulative_sequence_length"),
                              in.next("bias"),
                              in.next(packed ? "initial_state" : "past_state"),
                              in.next("capture_count"),
                              activation,
                              dilation,
                              channels_last,
                              capacity};
  if (packed) {
    return invoke(
        {engram_ops_varlen_causal_conv_with_state, engram_ops_varlen_causal_conv_with_state_plan},
        args, in, call);
  }
  return invoke({engram_ops_causal_conv_with_state, engram_ops_causal_conv_with_state_plan}, args,
                in, call);
}

}  // namespace

void bind_ops(nb::module_& module) {
  module.def("hash", &hash);
  module.def("gate", &gate);
  module.def("gather", &gather);
  module.def("conv", &conv);
}

}  // namespace engram::python
