// A mixer's constants on the device, in the layouts that its kernels read.
#pragma once

#include "backends/webgpu/constant.hpp"
#include "mixer/kernels.hpp"

namespace engram::webgpu {

/// The projection in blocks of 4 by 4, as shaders/weights describes. Each stream's key and the
/// value are padded with zeros to whole quads, so all that follows reads aligned vectors.
class Projection {
 public:
  Projection(Device& device, Memory& memory, const MixerSetup& setup);

  /// Of one token's float32 outputs.
  int64_t token_bytes() const { return all_quads_ * 16; }

  /// rows: [tokens, embed_width] in the layer's dtype. Both arrays fit a window.
  void run(Commands& commands, Address rows, int64_t tokens, Address projected) const;

 private:
  struct Part {
    Window quads;  // of outputs
    Constant blocks;
  };

  DType dtype_;
  int64_t inputs_;
  int64_t all_quads_;
  DType stored_ = DType::kNone;
  int64_t group_quads_ = 0;
  std::vector<Part> parts_;
  Constant bias_;
};

struct Weights {
  Weights(Device& on, Memory& memory, const MixerSetup& setup);

  Device& device;
  const MixerConstants& layer;
  Projection projection;
  Constant gate_weight;
  Constant taps;
  Constant row_norm;
  Constant value_weights;  // see shaders/mixer/tail.wgsl
};

/// Rows of `width` floats, each padded with zeros to whole quads.
Constant upload_padded(Memory& memory, const std::vector<float>& values, int64_t width);

}  // namespace engram::webgpu
