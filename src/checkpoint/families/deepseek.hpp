// What DeepSeek V4.1-Flash's containers have in common.
#pragma once

#include "checkpoint/families/family.hpp"

namespace engram {

constexpr const char* kDeepSeekFamily = "deepseek_v41";
constexpr float kDeepSeekEpsilon = 1e-20F;

/// `layer` is as the config counts it.
std::vector<int64_t> deepseek_multipliers(int64_t seed, int32_t layer, int64_t compressed_size,
                                          int32_t order);

}  // namespace engram
