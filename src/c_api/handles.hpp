// The insides of the C interface's opaque handles, and the options that make them.
#pragma once

#include "c_api/boundary.hpp"
#include "c_api/source.hpp"
#include "engram/engram.h"
#include "runtime/layer.hpp"

struct engram_layer {
  std::shared_ptr<engram::Layer> layer;
};

struct engram_state {
  std::shared_ptr<engram::State> state;
};

namespace engram {

inline Layer& layer_of(const engram_layer* handle) { return *required("layer", handle).layer; }

/// NULL gives the defaults. Starts the device, so that a missing one is found before any file is
/// read.
LayerOptions to_layer_options(const engram_layer_options* given);

}  // namespace engram
