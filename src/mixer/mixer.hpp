#pragma once

#include "hash/hasher.hpp"
#include "mixer/fingerprint.hpp"
#include "mixer/kernels.hpp"

namespace engram {

struct MixerOptions {
  DType dtype = DType::kNone;
  bool fp8_projection = false;
  RowDecoder (*decoder_for)(Encoding) = nullptr;  // the CPU's fastest
};

/// All of a layer that follows the lookup: the projection, the gate and the convolution, on the
/// hasher's device. A Layer calls its kernels, and a State holds its history. Any thread may use
/// it.
class Mixer {
 public:
  /// `description` is valid.
  Mixer(std::shared_ptr<Hasher> hasher, const MixerDescription& description,
        const MixerOptions& options);
  ~Mixer() { context().wait_idle(); }
  Mixer(const Mixer&) = delete;
  Mixer& operator=(const Mixer&) = delete;

  Context& context() const { return hasher_->context(); }
  const MixerConstants& constants() const { return constants_; }
  const Fingerprints& fingerprints() const { return fingerprints_; }
  const MixerKernels& kernels() const { return *kernels_; }

  SlotLayout slot_layout(int32_t max_rollback) const;

 private:
  // Each member may refer to those above it.
  std::shared_ptr<Hasher> hasher_;
  MixerConstants constants_;
  std::unique_ptr<MixerKernels> kernels_;
  Fingerprints fingerprints_;
};

}  // namespace engram
