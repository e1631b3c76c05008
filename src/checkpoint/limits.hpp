// What a checkpoint may ask of us. Each is far above any real file's need; docs/checkpoints.md
// lists them.
#pragma once

#include <cstdint>

namespace engram::limits {

constexpr int64_t kJsonBytes = 100'000'000;  // the safetensors format's own limit
constexpr int64_t kJsonValues = 8'000'000;
constexpr int kNesting = 64;
constexpr int64_t kTensors = 1'000'000;
constexpr int64_t kRank = 8;
constexpr int64_t kElements = int64_t{1} << 48;
constexpr int64_t kShards = 65536;
constexpr int64_t kLayers = 4096;
constexpr int64_t kHeadSize = int64_t{1} << 36;  // of a head whose prime size is to be derived
constexpr int64_t kDerivedHeads = 4096;          // of all layers together

}  // namespace engram::limits
