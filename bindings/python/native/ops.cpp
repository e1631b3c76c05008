// Each function takes a call as _op_call.py builds it, the operator's arrays in ONNX's order, and
// its attributes. A small operator takes less time than a few Python calls, so usual values are
// read here, and only the others go back to Python.
#include "engram/ops.h"

#include <algorithm>
#include <optional>
#include <string_view>

#include "array.hpp"
#include "module.hpp"

namespace engram::python {
namespace {

template <class Args>
struct Operator {
  engram_status (*run)(const Args*, const engram_op_call*, engram_stream);
  engram_status (*plan)(const Args*, engram_op_plan*);
};

int64_t integer(const char* name, nb::handle value) {
  int64_t number = 0;
  if (nb::try_cast(value, number, false)) return number;
  static const nb::handle checked = from_package("flash_engram._op_call", "attribute");
  return nb::cast<int64_t>(checked(name, value));
}

bool is_sequence(nb::handle value) {
  return PyTuple_Check(value.ptr()) || PyList_Check(value.ptr());
}

/// Borrows the arrays of one call.
class Inputs {
 public:
  Inputs(const nb::tuple& arrays, const nb::tuple& call)
      : objects_(arrays), stream_(nb::cast<Stream>(call[2])) {}

  /// The next array. Python's integers have no width, so they take that of `dtype`.
  const engram_tensor* next(const char* name, int32_t dtype = ENGRAM_DTYPE_NONE) {
    nb::object value = objects_[used_];
    if (dtype == ENGRAM_INT32 &&
        (is_sequence(value) || PyLong_Check(value.ptr()) || PyRange_Check(value.ptr()))) {
      static const nb::handle narrowed = from_package("flash_engram._op_call", "narrowed");
      value = narrowed(name, value);
    }
    return arrays_[used_++].emplace(name, value, stream_).get();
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

/// The entry of `out` for one of `count` outputs.
nb::object entry_of(nb::handle out, size_t index, size_t count) {
  if (!is_sequence(out)) return index == 0 ? nb::borrow(out) : nb::none();
  if (nb::len(out) != count) {
    PyErr_Format(PyExc_ValueError, "out: it has %zu entries, but this call has %zu results",
                 nb::len(out), count);
    throw nb::python_error();
  }
  return out[index];
}

/// What the caller gave for one output: an array, None for a new one, or False to leave it out.
nb::object output_for(nb::object given, const engram_op_output& planned, nb::handle like) {
  if (given.is(nb::handle(Py_False))) return nb::none();
  if (!given.is_none() || planned.dtype == ENGRAM_DTYPE_NONE) return given;
  // Without a capacity, ONNX has an empty array here.
  if (planned.name == std::string_view("state_update") && planned.shape[1] == 0) return given;
  static const nb::handle empty = from_package("flash_engram._arrays", "empty");
  nb::list shape;
  for (int axis = 0; axis < planned.rank; ++axis) shape.append(planned.shape[axis]);
  return empty(like, nb::tuple(shape), engram_dtype_name(planned.dtype));
}

/// `call` is (out, device or None, stream).
template <class Args>
nb::tuple invoke(Operator<Args> op, const Args& args, const Inputs& inputs, const nb::tuple& call) {
  engram_op_plan plan{sizeof plan};
  check(op.plan(&args, &plan));
  const nb::object device = call[1];
  engram_op_call where{
      sizeof where, {}, device.is_none() ? nullptr : nb::cast<const char*>(device)};
  std::array<std::optional<Array>, ENGRAM_OP_MAX_OUTPUTS> outputs;
  const nb::object out = call[0];
  const size_t count =
      std::ranges::count_if(plan.outputs, [](auto& o) { return o.name != nullptr; });
  nb::list results;
  for (size_t i = 0; i < count; ++i) {
    const engram_op_output& planned = plan.outputs[i];
    const nb::object result = output_for(entry_of(out, i, count), planned, inputs.first());
    where.outputs[i] = outputs[i].emplace(planned.name, result, inputs.stream(), Use::kWrite).get();
    results.append(result);
  }
  run([&] { return op.run(&args, &where, handle_of(inputs.stream())); });
  return nb::tuple(results);
}

nb::tuple hash(const nb::tuple& call, const nb::tuple& arrays, bool packed,
               nb::handle max_ngram_size, nb::handle n_head_per_ngram, nb::handle pad_id,
               nb::handle reset_on_eos, nb::handle capacity) {
  Inputs in(arrays, call);
  const engram_tensor* ids = in.next("input_ids");
  const int32_t id = ids == nullptr ? ENGRAM_DTYPE_NONE : ids->dtype;
  const engram_hash_args args{sizeof args,
                              ids,
                              in.next("multipliers", id),
                              in.next("vocab_sizes", id),
                              in.next("cumulative_sequence_length", ENGRAM_INT32),
                              in.next("past_ids", id),
                              in.next("head_offsets", id),
                              in.next("eos_token_id", id),
                              in.next("segment_ids", ENGRAM_INT32),
                              in.next("past_segment_ids", ENGRAM_INT32),
                              in.next("capture_count", ENGRAM_INT32),
                              integer("max_ngram_size", max_ngram_size),
                              integer("n_head_per_ngram", n_head_per_ngram),
                              integer("pad_id", pad_id),
                              integer("reset_on_eos", reset_on_eos),
                              integer("state_update_capacity", capacity)};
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

nb::tuple gather(const nb::tuple& call, const nb::tuple& arrays, nb::handle gather_axis,
                 nb::handle quantize_axis, nb::handle block_size, nb::handle bits,
                 const char* out_of_range) {
  Inputs in(arrays, call);
  const engram_gather_args args{sizeof args,
                                in.next("data"),
                                in.next("indices"),
                                in.next("scales"),
                                in.next("zero_points"),
                                integer("gather_axis", gather_axis),
                                integer("quantize_axis", quantize_axis),
                                integer("block_size", block_size),
                                integer("bits", bits),
                                out_of_range};
  return invoke({engram_ops_gather_block_quantized, engram_ops_gather_block_quantized_plan}, args,
                in, call);
}

nb::tuple conv(const nb::tuple& call, const nb::tuple& arrays, bool packed, const char* activation,
               nb::handle dilation, nb::handle channels_last, nb::handle capacity,
               nb::handle state_window, nb::handle state_channels_last, nb::handle state_length,
               nb::handle input_channels, nb::handle input_channel_offset) {
  Inputs in(arrays, call);
  const int64_t state_layout = integer("state_channels_last", state_channels_last);
  const engram_conv_args args{sizeof args,
                              in.next("input"),
                              in.next("weight"),
                              in.next("cumulative_sequence_length", ENGRAM_INT32),
                              in.next("bias"),
                              in.next(packed ? "initial_state" : "past_state"),
                              in.next("capture_count", ENGRAM_INT32),
                              activation,
                              integer("dilation", dilation),
                              integer("channels_last", channels_last),
                              integer("state_update_capacity", capacity),
                              integer("state_window", state_window),
                              &state_layout,
                              integer("state_length", state_length),
                              integer("input_channels", input_channels),
                              integer("input_channel_offset", input_channel_offset)};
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
  const auto one = nb::arg();
  const auto any = nb::arg().none();
  module.def("hash", &hash, one, one, one, any, any, any, any, any);
  module.def("gate", &gate);
  module.def("gather", &gather, one, one, any, any, any, any, one);
  module.def("conv", &conv, one, one, one, one, any, any, any, any, any, any, any, any);
}

}  // namespace engram::python
