#include "checkpoint/write/random_weights.hpp"

#include "base/error.hpp"
#include "checkpoint/hash_constants.hpp"
#include "checkpoint/write/pieces.hpp"
#include "formats/registry.hpp"

namespace engram {
namespace {

constexpr int kSampleSize = 1 << 14;  // small enough for the first-level cache
constexpr int64_t kPieceBytes = 1 << 19;

/// The sum of four uniform numbers: within 3.5 deviations, and free of the C library's rounding.
float bell(uint64_t bits) {
  int sum = -2 * 65535;
  for (int i = 0; i < 4; ++i) sum += static_cast<uint16_t>(bits >> (16 * i));
  return static_cast<float>(sum) / 37837.0F;
}

/// A generator of its own for each pair of numbers.
SplitMix64 stream(uint64_t seed, uint64_t index) {
  return {SplitMix64{SplitMix64{seed}() + index}()};
}

}  // namespace

Distribution RandomWeights::fitted(const RowFormat& format, float deviation) {
  const FormatEntry& entry = entry_of(format.encoding);
  if (entry.planes > kBiases || entry.gguf.name != nullptr || entry.has_own_names()) {
    bad_value("table_type: synth does not write {}; convert its result", name_of(format));
  }
  Distribution distribution{format, 0, deviation};
  fit_tensor_scale(distribution.format, 3.5F * deviation);
  return distribution;
}

void RandomWeights::add(const Distribution& distribution, const std::vector<PlaneNames>& tensors) {
  RowFormat format = distribution.format;
  format.width = kSampleSize;
  SplitMix64 random = stream(~seed_, planes_.size());
  std::vector<float> values(kSampleSize);
  for (float& value : values)
    value = fmaf(bell(random()), distribution.deviation, distribution.mean);
  std::array<Plane, 2> planes;
  for (const int p : {kCodes, kScales}) planes[p].sample.resize(plane_bytes(format, p) / 2);
  const WritableRow row{{reinterpret_cast<uint8_t*>(planes[kCodes].sample.data()),
                         reinterpret_cast<uint8_t*>(planes[kScales].sample.data())}};
  entry_of(format.encoding).encode(format, values.data(), row);
  for (const int p : {kCodes, kScales}) {
    if (planes[p].sample.empty()) continue;
    for (const PlaneNames& names : tensors) planes[p].tensors.push_back(names[p]);
    planes_.push_back(std::move(planes[p]));
  }
}

void RandomWeights::write(const SafetensorsWriter& writer, Progress progress) const {
  int64_t total = 0;
  for (const Plane& plane : planes_) {
    for (const std::string& name : plane.tensors) total += writer.bytes_of(name);
  }
  Pieces pieces(progress, 1, 0, total);
  std::vector<std::vector<uint16_t>> buffers(Pieces::kMaxWorkers);
  uint64_t position = 0;
  for (const Plane& plane : planes_) {
    const uint16_t* sample = plane.sample.data();
    const uint64_t mask = plane.sample.size() - 1;
    for (const std::string& name : plane.tensors) {
      pieces.run(writer.bytes_of(name), kPieceBytes, [&](int64_t first, int64_t bytes, int worker) {
        buffers[worker].resize(kPieceBytes / 2);
        uint16_t* out = buffers[worker].data();
        SplitMix64 random = stream(seed_, position + first);
        for (int64_t i = 0; 2 * i < bytes; i += 4) {
          const uint64_t bits = random();
          for (int k = 0; k < 4; ++k) out[i + k] = sample[(bits >> (16 * k)) & mask];
        }
        writer.write(name, first, out, bytes);
      });
      position += writer.bytes_of(name);
    }
  }
}

}  // namespace engram
