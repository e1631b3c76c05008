// What Hy4-flash's containers have in common.
#pragma once

#include "checkpoint/families/family.hpp"

namespace engram {

constexpr const char* kHy4Family = "hy_v4_flash";
constexpr float kHy4Epsilon = 0x1p-23F;  // PyTorch's default for a norm in float32
constexpr int64_t kHy4PadId = 120002;
constexpr int64_t kHy4ImageId = 120120;
constexpr int64_t kHy4VideoId = 120124;

}  // namespace engram
