#pragma once

#include "backends/cuda/device.hpp"

namespace engram::cuda {

/// A projection on the device, as WeightMatrix describes it.
struct Uploaded {
  Buffer data;
  Buffer scales;           // null unless the data are FP8 codes
  float tensor_scale = 0;  // if the caller chose FP8, and all scales are this one
};

/// FP8 weights stay FP8 where their shape and scales allow, and others become FP8 if the caller
/// chose that. All else is rounded to the layer's dtype.
Uploaded upload_weights(Device& device, const MixerSetup& setup);

}  // namespace engram::cuda
