// A lookup in two halves, between which the rows can travel. See engram/stored_rows.h.
#pragma once

#include "runtime/layer.hpp"

namespace engram {

void lookup_stored(Layer& layer, const Tensor& row_ids, const Tensor& out, engram_stream stream);
void dequantize(Layer& layer, const Tensor& stored, const Tensor& out, engram_stream stream);

}  // namespace engram
