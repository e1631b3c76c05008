#pragma once

#include "backends/cuda/device.hpp"
#include "mixer/kernels.hpp"

namespace engram::cuda {

/// A projection on the device, as WeightMatrix describes it.
struct Uploaded {
  Buffer data;
  Buffer scales;           // null unless the data are FP8 codes
  float tensor_scale = 0;  // if the caller chose FP8, and all scales are this one
  bool folded = false;     // the scales do not change along a row
};

/// As FP8 where description/projection_weights.hpp says so, and else in the layer's dtype. If it
/// `may_fold`, then as description/folded_weights.hpp says.
Uploaded upload_weights(Device& device, const MixerSetup& setup, bool may_fold);

}  // namespace engram::cuda
