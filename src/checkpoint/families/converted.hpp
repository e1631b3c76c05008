// The file that `engram convert` writes. Every later release must open it: add to it only what an
// older reader may ignore, or raise the version. docs/checkpoints.md defines it.
#pragma once

#include <cstdint>

namespace engram {

constexpr const char* kConvertedKey = "flash_engram";  // in the safetensors metadata
constexpr int64_t kConvertedVersion = 1;
constexpr const char* kConvertedPlanes[] = {".codes", ".scales", ".biases"};

}  // namespace engram
