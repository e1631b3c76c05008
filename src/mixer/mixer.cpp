#include "mixer/mixer.hpp"

namespace engram {

Mixer::Mixer(std::shared_ptr<Hasher> hasher, const MixerDescription& description,
             const MixerOptions& options)
    : hasher_(std::move(hasher)), constants_(description, options.dtype) {
  const int threads = context().queue(nullptr).threads;
  kernels_ = context().backend().new_mixer_kernels(
      {description, constants_, options.fp8_projection, threads, &hasher_->kernels()});
  fingerprints_ =
      fingerprints_of(hasher_->description(), description, options.decoder_for, threads);
}

SlotLayout Mixer::slot_layout(int32_t max_rollback) const {
  SlotLayout layout = constants_.slot_layout(max_rollback);
  // The layouts of one layer differ in the low bits, so no two of them ever share a tag.
  const auto low =
      static_cast<uint32_t>(max_rollback) << 2 | static_cast<uint32_t>(constants_.dtype);
  layout.tag = (static_cast<uint32_t>(fingerprints_.version2) ^ low) | uint32_t{1} << 31;
  return layout;
}

}  // namespace engram
