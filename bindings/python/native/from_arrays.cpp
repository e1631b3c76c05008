#include <deque>

#include "engram/checkpoint.h"
#include "handles.hpp"
#include "module.hpp"
#include "options.hpp"
#include "source.hpp"

namespace engram::python {
namespace {

/// Owns what an engram_layer_arrays points to. Deques never move their elements.
class Arguments {
 public:
  Arguments(nb::dict given, Stream stream) : given_(std::move(given)), stream_(stream) {}

  const Loan& loan() const { return arrays_; }

  template <class T>
  T value(const char* name) const {
    return nb::cast<T>(given_[name]);
  }

  const engram_tensor* array(const char* name) { return array(name, given_[name]); }

  /// From None, or the tuple of an engram_matrix's fields.
  const engram_matrix* matrix(const char* name) {
    if (given_[name].is_none()) return nullptr;
    const auto fields = value<nb::tuple>(name);
    return &matrices_.emplace_back(engram_matrix{
        sizeof(engram_matrix), array(name, fields[0]), array(name, fields[1]),
        array(name, fields[2]), text_or_null(texts_.emplace_back(nb::cast<Text>(fields[3]))),
        pointer_to(scales_.emplace_back(nb::cast<std::optional<float>>(fields[4])))});
  }

 private:
  const engram_tensor* array(const char* name, const nb::object& object) {
    return arrays_->add(name, object, stream_, Use::kRead);
  }

  nb::dict given_;
  Stream stream_;
  Loan arrays_ = std::make_shared<Borrowed>();
  std::deque<Text> texts_;
  std::deque<std::optional<float>> scales_;
  std::deque<engram_matrix> matrices_;
};

Layer from_arrays(const nb::dict& table, const nb::dict& others, const LoadOptions& options,
                  nb::object on_progress, Stream stream) {
  // Only the table outlives this call: the layer has its own copy of all else.
  Arguments borrowed(table, stream);
  Arguments in(others, stream);
  const auto eos_id = in.value<std::optional<int64_t>>("eos_id");
  const auto conv_epsilon = in.value<std::optional<float>>("conv_epsilon");
  engram_layer_arrays arrays{
      .struct_size = sizeof(engram_layer_arrays),
      .multipliers = in.array("multipliers"),
      .head_sizes = in.array("head_sizes"),
      .head_offsets = in.array("head_offsets"),
      .token_map = in.array("token_map"),
      .vocab_size = in.value<int64_t>("vocab_size"),
      .pad_id = in.value<int64_t>("pad_id"),
      .eos_id = pointer_to(eos_id),
      .mask_cuts_own_history = in.value<bool>("mask_cuts_own_history") ? 1 : 0,
      .row_width = in.value<int32_t>("row_width"),
      .table = borrowed.matrix("table"),
      .key_projection = in.matrix("key_projection"),
      .value_projection = in.matrix("value_projection"),
      .bias = in.array("bias"),
      .key_norm = in.array("key_norm"),
      .query_norm = in.array("query_norm"),
      .conv_norm = in.array("conv_norm"),
      .conv = in.array("conv"),
      .dilation = in.value<int32_t>("dilation"),
      .epsilon = in.value<float>("epsilon"),
      .conv_epsilon = pointer_to(conv_epsilon),
      .row_norm = in.array("row_norm"),
      .value_norm = in.array("value_norm"),
      .stream_offsets = in.array("stream_offsets"),
      .skipped_ids = in.array("skipped_ids")};
  Progress progress(std::move(on_progress));
  const engram_layer_options chosen = options.for_layer(progress);
  arrays.table_owner = borrowed.loan()->owner();
  engram_layer* layer = nullptr;
  progress.run([&] { return engram_layer_from_arrays(&arrays, &chosen, &layer); });
  return {borrowed.loan(), {layer, {}}};
}

}  // namespace

void bind_from_arrays(nb::module_& module) {
  const auto one = nb::arg();
  module.def("from_arrays", &from_arrays, one, one, one, nb::arg().none(), one);
}

}  // namespace engram::python
