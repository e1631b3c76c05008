#pragma once

#include "base/progress.hpp"
#include "checkpoint/write/safetensors_writer.hpp"

namespace engram {

/// Values that are roughly normal, in a format that format_named() gives.
struct Distribution {
  RowFormat format;
  float mean = 0;
  float deviation = 1;
};

/// Fills a file's tensors as fast as a disk takes them, with the same bytes on every machine.
///
/// Quantizing a billion values would be slow. So a sample is quantized once, and each plane of a
/// tensor is drawn from the same plane of the sample, two bytes at a time.
class RandomWeights {
 public:
  explicit RandomWeights(uint64_t seed) : seed_(seed) {}

  /// Sets the format's tensor scale to fit the distribution. Throws for a format whose planes are
  /// not plain arrays of codes and of scales.
  static Distribution fitted(const RowFormat& format, float deviation);

  /// Notes tensors, already declared, that hold the planes of one distribution.
  void add(const Distribution& distribution, const std::vector<PlaneNames>& tensors);

  void write(const SafetensorsWriter& writer, Progress progress) const;

 private:
  struct Plane {
    std::vector<uint16_t> sample;  // its size is a power of two
    std::vector<std::string> tensors;
  };

  uint64_t seed_;
  std::vector<Plane> planes_;
};

}  // namespace engram
