#include "runtime/stored_rows.hpp"

#include "c_api/handles.hpp"

using engram::guarded;
using engram::layer_of;
using engram::to_tensor;

engram_status engram_layer_lookup_stored(engram_layer* layer, const engram_tensor* row_ids,
                                         const engram_tensor* out, engram_stream stream) {
  return guarded([&] {
    lookup_stored(layer_of(layer), to_tensor("row_ids", row_ids), to_tensor("out", out), stream);
  });
}

engram_status engram_layer_dequantize(engram_layer* layer, const engram_tensor* stored,
                                      const engram_tensor* out, engram_stream stream) {
  return guarded([&] {
    dequantize(layer_of(layer), to_tensor("stored", stored), to_tensor("out", out), stream);
  });
}
