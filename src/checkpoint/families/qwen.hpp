// What Qwen3.8-Flash-Next's containers have in common.
#pragma once

#include "checkpoint/families/family.hpp"

namespace engram {

constexpr const char* kQwenFamily = "qwen4_exp";
constexpr int64_t kQwenVocabSize = 248320;
constexpr int64_t kQwenSeed = 1234;
constexpr float kQwenEpsilon = 1e-6F;

/// `position` counts the model's Engram layers from 0.
std::vector<int64_t> qwen_multipliers(int64_t seed, int64_t position, int64_t vocab_size,
                                      int32_t order);

}  // namespace engram
