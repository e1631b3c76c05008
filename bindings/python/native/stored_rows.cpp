#include "engram/stored_rows.h"

#include "handles.hpp"
#include "module.hpp"

namespace engram::python {
namespace {

void lookup_stored(const Layer& layer, nb::handle given, nb::handle out, Stream stream) {
  const Array ids("row_ids", given, stream);
  const Array rows("out", out, stream, Use::kWrite);
  run([&] {
    return engram_layer_lookup_stored(layer.handle.get(), ids.get(), rows.get(), handle_of(stream));
  });
}

void dequantize(const Layer& layer, nb::handle given, nb::handle out, Stream stream) {
  const Array stored("stored", given, stream);
  const Array rows("out", out, stream, Use::kWrite);
  run([&] {
    return engram_layer_dequantize(layer.handle.get(), stored.get(), rows.get(), handle_of(stream));
  });
}

}  // namespace

void bind_stored_rows(nb::module_& module) {
  const auto one = nb::arg();
  module.def("lookup_stored", &lookup_stored, one, nb::arg().none(), one, one);
  module.def("dequantize", &dequantize, one, nb::arg().none(), one, one);
}

}  // namespace engram::python
