// What DeepSeek V4.1-Flash's containers have in common.
#pragma once

#include "checkpoint/families/family.hpp"

namespace engram {

constexpr const char* kDeepSeekFamily = "deepseek_v41";
constexpr float kDeepSeekEpsilon = 1e-20F;

}  // namespace engram
